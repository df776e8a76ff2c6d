// Package pause is how goroutines of this module sleep and wake each other.
package pause

import (
	"context"
	"math/rand/v2"
	"time"
)

// For sleeps for d. It returns false if ctx is done first.
func For(ctx context.Context, d time.Duration) bool { return Signal(nil).Wait(ctx, d) }

// Signal wakes one goroutine. Raising it twice before a Wait counts once.
type Signal chan struct{}

// NewSignal returns a Signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait sleeps until s is raised, for limit at most. It returns false if ctx is done.
func (s Signal) Wait(ctx context.Context, limit time.Duration) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-s:
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// UpTo returns a random time above 0 and up to limit, so that timers which began together drift apart.
func UpTo(limit time.Duration) time.Duration {
	return limit - rand.N(max(limit, 1)) //nolint:gosec // Jitter is no secret.
}
