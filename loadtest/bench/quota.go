package bench

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

// These scenarios share one token bucket among several plugins, as an account's quota is shared.
const (
	quotaPerSecond = 50
	sharers        = 3
	quotaTime      = 15 * time.Second
	offeredEach    = 30
	// A neighbour is another client of the quota: the peer, or else the direct format.
	lightNeighbour, heavyNeighbour = 5, 32
	knownKEKs                      = 3000
)

// sharing starts the sharers, of one kind, and last their neighbour, on one stand-in.
// It gives each values that need KMS to open.
func (b *bench) sharing(ctx context.Context, kind rig.Kind, count int, run func([]*rig.Rig, [][]value) error) error {
	neighbour := rig.Peer
	if b.Peer == "" {
		neighbour = rig.Direct
	}
	first, err := rig.New(b.Setup, kind)
	if err != nil {
		return err
	}
	defer first.Close()
	rigs := []*rig.Rig{first}
	for _, other := range append(slices.Repeat([]rig.Kind{kind}, sharers-1), neighbour) {
		r, err := first.Beside(other)
		if err != nil {
			return err
		}
		defer r.Close()
		rigs = append(rigs, r)
	}
	values := make([][]value, len(rigs))
	for i, r := range rigs {
		values[i], err = b.startAndStore(ctx, r, count)
		if err != nil {
			return err
		}
	}
	return run(rigs, values)
}

// offerReads opens one value after another at a fixed rate, whatever becomes of them.
func (b *bench) offerReads(ctx context.Context, r *rig.Rig, values []value, perSecond int) drive.Result {
	tallies := make([]drive.Tally, perSecond*int(quotaTime.Seconds()))
	var reads sync.WaitGroup
	start := time.Now()
	for i := range tallies {
		due := start.Add(time.Duration(i) * time.Second / time.Duration(perSecond))
		pause.For(ctx, time.Until(due))
		reads.Go(func() {
			err := b.open(ctx, r, values[i])
			tallies[i].Add(time.Since(due), err)
		})
	}
	reads.Wait()
	return drive.Summarize(quotaTime, tallies...)
}

// usage is what three plugins of one kind made of a quota.
type usage struct{ good, sent, neighbours float64 }

// quota offers more reads than the quota allows, beside a neighbour who asks for little.
func (b *bench) quota(ctx context.Context) error {
	all, err := b.overload(ctx, quotaPerSecond)
	peer := all[rig.Peer]
	for _, kind := range formats() {
		b.atMost(string(kind)+" calls for each good read, on a quota", all[kind].sent/all[kind].good, 1.3)
		if b.Peer != "" {
			b.atLeast(string(kind)+" good reads on a quota", all[kind].good, peer.good)
			b.atMost(string(kind)+" calls sent on a quota", all[kind].sent, peer.sent)
			b.atLeast(string(kind)+" neighbour's successes on a quota", all[kind].neighbours, peer.neighbours)
		}
	}
	return err
}

// noQuota is quota, with every call throttled.
func (b *bench) noQuota(ctx context.Context) error {
	all, err := b.overload(ctx, 0)
	for _, kind := range formats() {
		if b.Peer != "" {
			b.atMost(string(kind)+" calls sent while all are throttled", all[kind].sent, all[rig.Peer].sent)
		}
	}
	return err
}

func (b *bench) overload(ctx context.Context, quota int) (map[rig.Kind]usage, error) {
	all := map[rig.Kind]usage{}
	for _, kind := range b.plugins() {
		fmt.Fprintf(b.progress, "%s: %s\n", b.scenario, kind)
		measure := func(rigs []*rig.Rig, values [][]value) error {
			all[kind] = b.share(ctx, rigs, values, quota)
			return nil
		}
		if err := b.sharing(ctx, kind, offeredEach*int(quotaTime.Seconds()), measure); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (b *bench) share(ctx context.Context, rigs []*rig.Rig, values [][]value, quota int) (u usage) {
	aws := rigs[0].AWS
	aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().PastQuota(quota))
	results := make([]drive.Result, len(rigs))
	var clients sync.WaitGroup
	for i, r := range rigs {
		perSecond, before := offeredEach, r.Calls()
		if i == sharers {
			perSecond = lightNeighbour
		} else {
			defer func() { u.sent += float64(r.Calls() - before) }()
		}
		clients.Go(func() { results[i] = b.offerReads(ctx, r, values[i], perSecond) })
	}
	clients.Wait()
	together, neighbour := drive.Combine(results[:sharers]), results[sharers]
	together.PerSecond = float64(together.Pairs-together.Failed) / quotaTime.Seconds()
	b.record(rigs[0], "reads only", together,
		fmt.Sprintf("the neighbour read %d of %d", neighbour.Pairs-neighbour.Failed, neighbour.Pairs))
	return usage{
		good:       float64(together.Pairs - together.Failed),
		neighbours: float64(neighbour.Pairs - neighbour.Failed),
	}
}

// quotaRestart restarts idle gateways that know many KEKs, beside a neighbour who uses most of the quota.
func (b *bench) quotaRestart(ctx context.Context) error {
	return b.sharing(ctx, rig.Envelope, knownKEKs, func(rigs []*rig.Rig, values [][]value) error {
		gateways := rigs[:sharers]
		for i, r := range gateways {
			result, _ := b.read(ctx, r, values[i])
			if err := flawless(r.Kind, result); err != nil {
				return err
			}
			r.Stop()
		}
		rigs[0].AWS.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().PastQuota(quotaPerSecond))
		before := rigs[0].Calls()
		for _, r := range gateways {
			if err := r.Start(); err != nil {
				return err
			}
		}
		result := b.offerReads(ctx, rigs[sharers], values[sharers], heavyNeighbour)
		b.record(rigs[sharers], "reads only", result, fmt.Sprintf("one gateway made %d calls", rigs[0].Calls()-before))
		served := float64(result.Pairs-result.Failed) / float64(result.Pairs)
		b.atLeast("neighbour's share of successes while gateways restart", served, 0.99)
		return nil
	})
}
