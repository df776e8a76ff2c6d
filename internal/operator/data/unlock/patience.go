package unlock

import (
	"context"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

const (
	attemptTimeout = 5 * time.Second
	callLimit      = 3 * attemptTimeout
	// A throttled call waits ever longer, and gives up after throttleLimit.
	throttleLimit = 10 * time.Minute
)

// ask makes a call with the patience of a batch job: no API server waits for
// it, and a failure is an object that is reported as lost.
func ask[T any](ctx context.Context, b *Backend, call func(context.Context) (T, error)) (value T, err error) {
	throttled := func(err error) bool { return b.down.Load() == nil && backends.AsError(err).Throttled }
	value, err = pause.Retry(ctx, throttleLimit, throttled, func() (none T, err error) {
		if down := b.down.Load(); down != nil {
			return none, *down
		}
		ctx, cancel := context.WithTimeout(ctx, callLimit)
		defer cancel()
		return call(ctx)
	})
	switch {
	case !isOutage(err), ctx.Err() != nil, b.down.Load() != nil:
	case throttled(err):
		b.down.Store(new(err))
	default:
		b.checkStillUp(ctx, err)
	}
	return value, err
}

// askFor is ask for one operation of the backend, through its breaker.
func askFor[T any](
	ctx context.Context, b *Backend, op string, run func(context.Context, backends.Backend) (T, error),
) (T, error) {
	call := breaker.Call[T]{Backend: b.calls, Run: run}
	return ask(ctx, b, func(ctx context.Context) (T, error) { return breaker.Do(ctx, op, call) })
}

// checkStillUp gives a backend up if no location answers, or each further object
// would wait for it. The failed call does not tell: an unknown error about one
// damaged value also looks like an outage.
func (b *Backend) checkStillUp(ctx context.Context, failure error) {
	for _, l := range b.calls.Locations() {
		_, err := breaker.Probe(ctx, l, "wrap", wrapSpecimen)
		if !isOutage(err) || backends.AsError(err).Throttled {
			l.SetHealth(policy.Health{}.After(nil, time.Now()))
			return
		}
	}
	b.down.Store(&failure)
}

func wrapSpecimen(ctx context.Context, at backends.Backend) (backends.Wrapped, error) {
	return at.Wrap(ctx, []byte{0})
}

func isOutage(err error) bool { return err != nil && backends.AsError(err).Kind == backends.Outage }
