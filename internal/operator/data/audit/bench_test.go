package audit_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// BenchmarkAudit runs --without-key with --config on Secrets of two slots. In
// the rewritten store each also has an old revision, as just after a rewrap.
// The x- metrics compare 100,000 objects with 10,000.
func BenchmarkAudit(b *testing.B) {
	for _, state := range []string{"compacted", "rewritten"} {
		var firstTime, firstHeap float64
		for _, objects := range []int{10_000, 100_000} {
			b.Run(fmt.Sprint(state, "/", objects), func(b *testing.B) {
				old, next := newBackend("old"), newBackend("next")
				store := fake.New(b)
				for pass := range 2 {
					p := envelopeOf(b, old, next)
					for i := range objects {
						store.Secret(fmt.Sprint("secret-", i), p)
					}
					if pass == 0 || state == "compacted" {
						store.Compact()
					}
				}
				path := store.Save()
				once := func(watch func(etcdread.Source) etcdread.Source) {
					snapshot, err := etcdread.OpenSnapshot(path, func(int64, int64) {})
					testbed.Must(b, err)
					defer snapshot.Close()
					r, err := audit.Run(b.Context(), options("old", old, next), watch(snapshot))
					if err != nil || !r.OK || r.Sources[0].Opened != objects {
						b.Fatalf("got %+v, %v", r, err)
					}
				}
				heap := &heapWatch{}
				once(func(s etcdread.Source) etcdread.Source { heap.Source = s; return heap })
				for b.Loop() {
					once(func(s etcdread.Source) etcdread.Source { return s })
				}
				seconds, mib := b.Elapsed().Seconds()/float64(b.N), float64(heap.peak)/(1<<20)
				b.ReportMetric(mib, "peak-heap-MiB")
				if firstTime == 0 {
					firstTime, firstHeap = seconds, mib
					return
				}
				b.ReportMetric(seconds/firstTime, "x-time")
				b.ReportMetric(mib/firstHeap, "x-heap")
			})
		}
	}
}

// heapWatch samples the whole process's live heap while a source is read.
type heapWatch struct {
	etcdread.Source
	peak uint64
}

func (h *heapWatch) Each(ctx context.Context, visit func(etcdread.Record) error) error {
	runtime.GC() // A pool of bbolt keeps what wrote the snapshot for one more cycle.
	seen := 0
	return h.Source.Each(ctx, func(record etcdread.Record) error {
		seen++
		if seen%2000 == 0 {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			h.peak = max(h.peak, stats.HeapAlloc)
		}
		return visit(record)
	})
}
