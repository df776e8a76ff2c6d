package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

const (
	// readers is how many Decrypt calls are in flight, all on one connection.
	readers        = 16
	throttledReads = 800
	slowReply      = 2500 * time.Millisecond
	goodReads      = 100
	deadPerGood    = 15
)

// value is a stored plaintext. A dead one is under a key that has been deleted.
type value struct {
	plaintext []byte
	sealed    drive.Sealed
	dead      bool
}

// throttleHalf reads while KMS throttles a random half of all calls.
func (b *bench) throttleHalf(ctx context.Context) error {
	served := map[rig.Kind]float64{}
	err := b.each(b.plugins(), func(r *rig.Rig) error {
		values, err := b.startAndStore(ctx, r, throttledReads+1)
		if err != nil {
			return err
		}
		before := kmsCalls(r)
		r.AWS.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().ForShare(0.5, 1))
		result, _ := b.read(ctx, r, values[1:])
		calls := kmsCalls(r) - before
		r.AWS.ClearFaults()
		note, err := recovery(ctx, r, func(ctx context.Context) error { return b.open(ctx, r, values[0]) })
		b.record(r, "reads only", result, fmt.Sprintf("%d KMS calls; %s", calls, note))
		served[r.Kind] = float64(result.Pairs - result.Failed)
		return err
	})
	if err == nil && served[rig.Peer] > 0 {
		for _, kind := range formats() {
			b.atLeast(string(kind)+" reads while half are throttled, x peer", served[kind]/served[rig.Peer], 1)
		}
	}
	return err
}

// slowReplies reads while KMS takes most of the caller's deadline.
func (b *bench) slowReplies(ctx context.Context) error {
	return b.each(b.plugins(), func(r *rig.Rig) error {
		values, err := b.startAndStore(ctx, r, 2*readers)
		if err != nil {
			return err
		}
		before := kmsCalls(r)
		r.AWS.SetLatency(slowReply)
		result, _ := b.read(ctx, r, values)
		b.requireAll(b.record(r, "reads only", result, fmt.Sprintf("%d KMS calls", kmsCalls(r)-before)))
		return nil
	})
}

// deadData reads good values among many more under a deleted key.
func (b *bench) deadData(ctx context.Context) error {
	return b.each(b.plugins(), func(r *rig.Rig) error {
		dead, err := b.startAndStore(ctx, r, goodReads*deadPerGood)
		if err != nil {
			return err
		}
		if err := r.LoseKey(); err != nil {
			return err
		}
		good, err := b.startAndStore(ctx, r, goodReads)
		if err != nil {
			return err
		}
		for i := range dead {
			dead[i].dead = true
		}
		var mixed []value
		for i, v := range good {
			mixed = append(mixed, dead[i*deadPerGood:(i+1)*deadPerGood]...)
			mixed = append(mixed, v)
		}
		before := kmsCalls(r)
		result, ofDead := b.read(ctx, r, mixed)
		note := fmt.Sprintf("%d KMS calls; %d dead values, p50 %s",
			kmsCalls(r)-before, ofDead.Pairs, report.Short(ofDead.P50))
		b.requireAll(b.record(r, "reads only", result, note))
		if ofDead.Failed < ofDead.Pairs {
			return fmt.Errorf("%s opened data under a deleted key", r.Kind)
		}
		return nil
	})
}

// requireAll requires of the gateway, and not of the peer, that no read failed.
func (b *bench) requireAll(row report.Row) {
	if slices.Contains(formats(), rig.Kind(row.Target)) {
		b.atMost(row.Target+" failed reads, "+row.Scenario, float64(row.Failed), 0)
	}
}

// startAndStore starts the plugin, and returns values that each need KMS to open.
func (b *bench) startAndStore(ctx context.Context, r *rig.Rig, count int) ([]value, error) {
	if err := b.start(ctx, r); err != nil {
		return nil, err
	}
	writer, err := b.uncached(ctx, r)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	values, errs := make([]value, count), make([]error, readers)
	spread(count, func(worker, i int) {
		if errs[worker] == nil {
			values[i].plaintext = fmt.Appendf(nil, "%032d", i)
			values[i].sealed, errs[worker] = writer.Encrypt(ctx, values[i].plaintext)
		}
	})
	return values, errors.Join(errs...)
}

// read opens each value once. The samples of its results are single Decrypt calls.
func (b *bench) read(ctx context.Context, r *rig.Rig, values []value) (good, dead drive.Result) {
	ofGood, ofDead := make([]drive.Tally, readers), make([]drive.Tally, readers)
	start := time.Now()
	spread(len(values), func(worker, i int) {
		tally := &ofGood[worker]
		if values[i].dead {
			tally = &ofDead[worker]
		}
		asked := time.Now()
		err := b.open(ctx, r, values[i])
		tally.Add(time.Since(asked), err)
	})
	elapsed := time.Since(start)
	return drive.Summarize(elapsed, ofGood...), drive.Summarize(elapsed, ofDead...)
}

func (b *bench) open(ctx context.Context, r *rig.Rig, v value) error {
	return b.load(1, 0).Open(ctx, r.Client, v.sealed, v.plaintext)
}

// spread deals the numbers below count, in order, to as many workers as there are readers.
func spread(count int, do func(worker, i int)) {
	var dealt atomic.Int64
	var workers sync.WaitGroup
	for worker := range readers {
		workers.Go(func() {
			for {
				i := int(dealt.Add(1)) - 1
				if i >= count {
					return
				}
				do(worker, i)
			}
		})
	}
	workers.Wait()
}
