package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

const memorySteps = 10

func (b *bench) memoryCalls(ctx context.Context) error {
	return b.memory(ctx, b.Calls/2, func(r *rig.Rig) (drive.Plugin, error) { return r.Client, nil })
}

func (b *bench) memoryHeaders(ctx context.Context) error {
	return b.memory(ctx, b.Headers, func(r *rig.Rig) (drive.Plugin, error) { return b.uncached(ctx, r) })
}

// memory reads the gateway's peak after each tenth of a long run.
func (b *bench) memory(ctx context.Context, pairs int, plugin func(*rig.Rig) (drive.Plugin, error)) error {
	load := b.load(manyCallers, 0)
	load.Pairs = (pairs + memorySteps - 1) / memorySteps
	return b.each([]rig.Kind{rig.Envelope}, func(r *rig.Rig) error {
		if err := b.start(ctx, r); err != nil {
			return err
		}
		p, err := plugin(r)
		if err != nil {
			return err
		}
		var results []drive.Result
		var peaks []float64
		for step := range memorySteps {
			results, peaks = append(results, drive.Run(ctx, p, load)), append(peaks, r.PeakMiB())
			if err := flawless(r.Kind, results[step]); err != nil {
				return err
			}
			if peaks[step] == 0 {
				return errors.New("cannot read the gateway's memory; run this on Linux")
			}
			fmt.Fprintf(b.progress, "%s: %d pairs, peak %.1f MiB\n", b.scenario, (step+1)*load.Pairs, peaks[step])
		}
		b.record(r, load.String(), drive.Combine(results), fmt.Sprintf("peak MiB by tenths: %.1f", peaks))
		b.memoryLimit(peaks[memorySteps-1])
		b.atMost(b.scenario+" peak at the end, x at a fifth", peaks[memorySteps-1]/peaks[memorySteps/5-1], 1.1)
		return nil
	})
}

func (b *bench) memoryLimit(peak float64) {
	if peak > 0 {
		b.atMost(b.scenario+" peak memory, MiB", peak, 64)
	}
}
