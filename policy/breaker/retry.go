package breaker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	maxTries = 3
	// A throttled call stands in line again, since the pace and not its tries set the load.
	// Where most calls are throttled at any pace, it has no more tries than any other.
	mostlyThrottled   = 0.7
	maxThrottledTries = 20
	// A location is getting calls through if one succeeded this recently.
	recentSuccess = 3 * time.Second
)

// call makes attempts until one succeeds, fails for good, or time or budget
// run out. onFailure is told as soon as the first has failed.
func (r request[T]) call(ctx context.Context, onFailure func()) (value T, err error) {
	select {
	case r.turns <- struct{}{}:
		defer func() { <-r.turns }()
	case <-ctx.Done():
		return value, r.named(&backends.Error{Err: fmt.Errorf("no answer to earlier calls: %w", ctx.Err())})
	}
	loan := loan{budget: &r.retries, settings: r.options().Settings}
	whenOverdue := func() bool {
		r.requestProbe()
		return r.couldAnswerInTime(ctx) && loan.extend()
	}
	for try := 1; ; try++ {
		sent := r
		sent.window, err = r.pacer.turn(ctx, false, r.latency())
		if err != nil {
			return value, r.named(err)
		}
		value, err = outwait(ctx, loan.settings.AttemptTimeout, whenOverdue, sent.attemptPastBreaker)
		if err == nil {
			loan.repay()
			return value, nil
		}
		if try == 1 {
			onFailure()
		}
		var again bool
		switch {
		case isThrottled(err):
			again = try < r.throttledTries(ctx) && backOff(ctx, try)
		case isOutage(err) && !errors.As(err, new(breakerOpenError)):
			again = try < maxTries && ctx.Err() == nil && loan.extend() && backOff(ctx, try)
		}
		if !again {
			return value, r.named(err)
		}
	}
}

func (l *Location) throttledTries(ctx context.Context) int {
	switch settings := l.options().Settings; {
	case inBackground(ctx), settings.RetryTokens < settings.RetryCost:
		return 1
	case l.pacer.current().Endured(time.Now()) > mostlyThrottled:
		return maxTries
	}
	return maxThrottledTries
}

// Probe makes one of a probe's calls, which neither the breaker nor the retry
// budget holds back. operation is "wrap" or "unwrap".
func Probe[T any](
	ctx context.Context, l *Location, operation string, run func(context.Context, backends.Backend) (T, error),
) (T, error) {
	failing := l.health.Load().Err != nil
	ctx, cancel := context.WithTimeout(ctx, l.probeLimit(failing))
	defer cancel()
	whenOverdue := func() bool { return l.couldAnswerInTime(ctx) }
	for try := 1; ; try++ {
		window, err := l.pacer.turn(ctx, true, 0)
		if err != nil {
			var none T
			return none, err
		}
		sent := request[T]{Location: l, operation: operation, probe: true, run: run, window: window}
		value, err := outwait(ctx, l.options().AttemptTimeout, whenOverdue, sent.attempt)
		// One lost packet must not turn a healthy backend unhealthy.
		again := isOutage(err) && !failing && try < maxTries
		if isThrottled(err) && try < maxThrottledTries {
			again = !failing || l.getsCallsThrough()
		}
		if !again || !backOff(ctx, try) {
			return value, err
		}
	}
}

// probeLimit is short at first, so that a hang is soon known. After a failure
// it is long, so that a backend which is only slow passes.
func (l *Location) probeLimit(failing bool) time.Duration {
	limit := l.options().AttemptTimeout * 3 / 2
	if failing {
		limit = l.options().AttemptTimeout * 5
	}
	return max(limit, 2*l.latency())
}

// latency is that of the latest success.
func (l *Location) latency() time.Duration {
	if last := l.lastSuccess.Load(); last != nil {
		return last.took
	}
	return 0
}

// couldAnswerInTime keeps a slow backend from getting each call twice for nothing.
func (l *Location) couldAnswerInTime(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() == nil && (!ok || l.latency() < time.Until(deadline))
}

func (l *Location) getsCallsThrough() bool {
	last := l.lastSuccess.Load()
	return last != nil && time.Since(last.at) < recentSuccess
}

// backOff pauses for up to 50, 100 and from then on 150 ms, with jitter. It
// returns false if that would leave too little time for another try.
func backOff(ctx context.Context, try int) bool {
	limit := time.Duration(min(try, 3)) * 50 * time.Millisecond
	d := limit/2 + pause.UpTo(limit/2)
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < 2*d {
		return false
	}
	return pause.For(ctx, d)
}
