package breaker

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	// Work in the background makes at most this many calls a second. Each time that a call is
	// throttled it stops, and it goes on at a quarter of its rate, which a success raises a little.
	mostInBackground  = 100
	leastInBackground = 1
	backgroundGain    = 0.05
)

type backgroundKey struct{}

// InBackground marks calls that no caller waits for. They take only what callers leave of a quota.
func InBackground(ctx context.Context) context.Context {
	return context.WithValue(ctx, backgroundKey{}, true)
}

func inBackground(ctx context.Context) bool { return ctx.Value(backgroundKey{}) != nil }

// pacer holds one location's calls to its [policy.Pace].
type pacer struct {
	// line lets one caller at a time wait for limiter, so that a new rate applies at once.
	line                chan struct{}
	limiter, background *rate.Limiter

	mu   sync.Mutex
	pace policy.Pace
	// backgroundFrom is when work in the background may go on.
	backgroundFrom time.Time
}

func newPacer() *pacer {
	return &pacer{
		line:       make(chan struct{}, 1),
		limiter:    rate.NewLimiter(rate.Inf, 1),
		background: rate.NewLimiter(mostInBackground, 1),
	}
}

func noTurn(cause string) error {
	return &backends.Error{Throttled: true, Err: errors.New("the key service is throttling, and " + cause)}
}

// turn waits until a call may be sent, and returns its window. A caller keeps time for
// the answer, but may always wait a little. A probe does not stand in line.
func (p *pacer) turn(ctx context.Context, probe bool, latency time.Duration) (window int, err error) {
	if inBackground(ctx) && (p.backgroundHasStopped() || p.background.Wait(ctx) != nil || p.backgroundHasStopped()) {
		return 0, noTurn("work in the background has given way")
	}
	if pace := p.current(); math.IsInf(pace.Rate(time.Now()), 1) {
		return pace.Window, nil
	}
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(2*latency, time.Until(deadline)*3/4)))
		defer cancel()
	}
	if !probe {
		select {
		case p.line <- struct{}{}:
			defer func() { <-p.line }()
		case <-ctx.Done():
		}
	}
	if p.limiter.Wait(ctx) != nil {
		return 0, noTurn("the call got no turn within its deadline")
	}
	return p.current().Window, nil
}

func (p *pacer) current() policy.Pace {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pace
}

func (p *pacer) backgroundHasStopped() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Now().Before(p.backgroundFrom)
}

// answered takes the answer to a call that was sent in window.
func (p *pacer) answered(window int, throttled bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	p.pace = p.pace.After(window, throttled, now)
	if limit := rate.Limit(min(p.pace.Rate(now), float64(rate.Inf))); limit != p.limiter.Limit() {
		p.limiter.SetLimit(limit)
	}
	switch limit := p.background.Limit(); {
	case throttled && now.After(p.backgroundFrom):
		p.background.SetLimit(max(limit/4, leastInBackground))
	case !throttled && limit < mostInBackground:
		p.background.SetLimit(min(limit+backgroundGain, mostInBackground))
	}
	if throttled {
		p.backgroundFrom = now.Add(policy.Calm + pause.UpTo(policy.Calm))
	}
}
