package bench

import (
	"context"
	"fmt"

	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

type rows map[rig.Kind]report.Row

func (r rows) p50(of, to rig.Kind) float64  { return float64(r[of].P50) / float64(r[to].P50) }
func (r rows) rate(of, to rig.Kind) float64 { return r[of].PerSecond / r[to].PerSecond }

func (b *bench) steady(ctx context.Context) error {
	kinds := append([]rig.Kind{rig.Floor}, b.plugins()...)
	if b.Last != "" {
		kinds = append(kinds, rig.Last)
	}
	all, err := b.alternate(ctx, kinds, b.load(1, 0), b.load(manyCallers, 0), b.load(manyCallers, 500))
	if err != nil {
		return err
	}
	one, many, last := all[0], all[1], all[2]
	b.atMost("envelope p50, 1 caller, x floor", one.p50(rig.Envelope, rig.Floor), 1.05)
	b.atLeast("envelope throughput, 64 callers, x floor", many.rate(rig.Envelope, rig.Floor), 1.05)
	if b.Last != "" {
		b.atLeast("envelope throughput, 64 callers, x last release", many.rate(rig.Envelope, rig.Last), 1)
	}
	if b.Peer != "" {
		b.atMost("direct p50, 1 caller, x peer", one.p50(rig.Direct, rig.Peer), 1)
		b.atLeast("direct throughput, 64 callers, x peer", many.rate(rig.Direct, rig.Peer), 3)
		b.memoryBesidePeer(many)
	}
	b.atMost("direct TLS connections", float64(last[rig.Direct].Connections), 128)
	b.memoryLimit(max(last[rig.Envelope].PeakMiB, last[rig.Direct].PeakMiB))
	return nil
}

func (b *bench) memoryBesidePeer(r rows) {
	if r[rig.Peer].PeakMiB == 0 {
		return
	}
	b.atMost("envelope peak memory, 64 callers, x peer", r[rig.Envelope].PeakMiB/r[rig.Peer].PeakMiB, 1)
	b.atMost("direct peak memory, 64 callers, x peer", r[rig.Direct].PeakMiB/r[rig.Peer].PeakMiB, 1.2)
}

func (b *bench) tracing(ctx context.Context) error {
	kinds := []rig.Kind{rig.Envelope, rig.Traced1, rig.Traced100}
	all, err := b.alternate(ctx, kinds, b.load(1, 0), b.load(manyCallers, 0))
	if err != nil {
		return err
	}
	for _, kind := range []rig.Kind{rig.Traced1, rig.Traced100} {
		p50, rate := all[0].p50(kind, rig.Envelope), all[1].rate(kind, rig.Envelope)
		b.Checks = append(b.Checks,
			report.Check{Measure: string(kind) + " p50, 1 caller, x untraced", Value: p50},
			report.Check{Measure: string(kind) + " throughput, 64 callers, x untraced", Value: rate})
	}
	return nil
}

// alternate keeps all the kinds running, and gives them turns under each load.
func (b *bench) alternate(ctx context.Context, kinds []rig.Kind, loads ...drive.Load) ([]rows, error) {
	var rigs []*rig.Rig
	for _, kind := range kinds {
		r, err := rig.New(b.Setup, kind)
		if err != nil {
			return nil, err
		}
		defer r.Close()
		if err := b.start(ctx, r); err != nil {
			return nil, err
		}
		rigs = append(rigs, r)
	}
	var all []rows
	for _, load := range loads {
		measured, err := b.rounds(ctx, rigs, load)
		if err != nil {
			return nil, err
		}
		all = append(all, measured)
	}
	for _, r := range rigs {
		r.Stop() // This flushes its spans.
		if (r.Kind == rig.Traced1 || r.Kind == rig.Traced100) && r.Exports() == 0 {
			return nil, fmt.Errorf("%s exported no span, so its figures do not show the cost of tracing", r.Kind)
		}
	}
	return all, nil
}

// rounds begins each round with another rig. Round 0 warms up and is not counted.
func (b *bench) rounds(ctx context.Context, rigs []*rig.Rig, load drive.Load) (rows, error) {
	results := map[rig.Kind][]drive.Result{}
	for round := range b.Rounds + 1 {
		fmt.Fprintf(b.progress, "%s, %v: round %d of %d\n", b.scenario, load, round, b.Rounds)
		for i := range rigs {
			r := rigs[(i+round)%len(rigs)]
			result := drive.Run(ctx, r.Client, load)
			if err := flawless(r.Kind, result); err != nil {
				return nil, err
			}
			results[r.Kind] = append(results[r.Kind], result)
		}
	}
	measured := rows{}
	for _, r := range rigs {
		measured[r.Kind] = b.record(r, load.String(), drive.Combine(results[r.Kind][1:]), "")
	}
	return measured, nil
}
