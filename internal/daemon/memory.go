package daemon

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// leastSoftLimit is far above ordinary use. Under a flood it keeps garbage from
// doubling what the calls in flight hold.
const leastSoftLimit = 80 << 20

// limitMemory has the collector work harder near a limit. That stays a quarter above what is really in
// use, or the collector would run all the time in a large gateway. An operator's own GOMEMLIMIT stands.
func limitMemory(ctx context.Context) {
	if os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	for ctx.Err() == nil {
		debug.SetMemoryLimit(max(leastSoftLimit, memoryInUse()*5/4))
		pause.For(ctx, 2*time.Second)
	}
}

// memoryInUse is what the limit counts, less free pages and garbage.
func memoryInUse() int64 {
	samples := []metrics.Sample{
		{Name: "/memory/classes/total:bytes"}, {Name: "/gc/heap/live:bytes"},
		{Name: "/memory/classes/heap/released:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"},
	}
	metrics.Read(samples)
	used := samples[0].Value.Uint64() + samples[1].Value.Uint64()
	for _, unused := range samples[2:] {
		used -= unused.Value.Uint64()
	}
	return int64(used) //nolint:gosec // It is far below the limit of the type.
}
