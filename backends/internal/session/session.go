// Package session keeps a backend's credentials fresh: it acquires them on
// first use, renews them ahead of expiry and replaces them when the service
// rejects them, with one acquisition at a time however many calls wait.
package session

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

const (
	acquireTimeout = 15 * time.Second
	// renewAhead is how long before expiry renewal starts, at most.
	renewAhead = 5 * time.Minute
	// renewPause spaces renewals that bring nothing better.
	renewPause = time.Second
)

// Source says how a Keeper gets and gives up credentials of type T.
type Source[T any] struct {
	// Origin says where credentials come from, for a caller that times out.
	Origin string
	// Acquire returns credentials and their expiry, which is zero for none.
	Acquire func(ctx context.Context) (T, time.Time, error)
	// Rejected reports whether err may mean that the credentials went stale.
	Rejected func(err error) bool
	// Retire, if set, is given credentials that have been replaced.
	Retire func(ctx context.Context, old T)
}

// DeniedOrUntrusted is the Rejected of a source whose login also reads the CA file again.
func DeniedOrUntrusted(err error) bool {
	return backends.AsError(err).Kind == backends.Denied || transport.Untrusted(err)
}

// Keeper holds the current credentials.
type Keeper[T any] struct {
	source  Source[T]
	current atomic.Pointer[grant[T]]

	mu     sync.Mutex
	last   *flight
	cancel context.CancelFunc
	closed bool
}

type grant[T any] struct {
	value                      T
	acquired, renewAt, expires time.Time
	// proven is set once a call has succeeded with these credentials.
	proven atomic.Bool
}

// flight is one acquisition. Its fields are guarded by Keeper.mu.
type flight struct {
	done  chan struct{}
	ended time.Time
	err   error
	// unreachable says that the last finished acquisition met an outage.
	unreachable bool
}

// New returns a Keeper that has not yet acquired anything.
func New[T any](source Source[T]) *Keeper[T] { return &Keeper[T]{source: source} }

// Do runs call with credentials. If they are rejected it runs call once more
// with new ones, unless they were new already.
func (k *Keeper[T]) Do(ctx context.Context, call func(T) error) error {
	g, err := k.get(ctx)
	if err != nil {
		return err
	}
	err = call(g.value)
	if err != nil && k.source.Rejected(err) &&
		(g.proven.Load() || time.Since(g.acquired) > renewPause || g != k.current.Load()) {
		if err := k.replace(ctx, g); err != nil {
			return err
		}
		g = k.current.Load()
		err = call(g.value)
	}
	if err == nil {
		g.proven.Store(true)
	}
	return err
}

// Refresh acquires credentials afresh. On failure the old ones stay in use.
func (k *Keeper[T]) Refresh(ctx context.Context) error { return k.replace(ctx, k.current.Load()) }

// Peek returns the current credentials and their expiry without acquiring any.
func (k *Keeper[T]) Peek() (value T, expires time.Time, ok bool) {
	if g := k.current.Load(); g != nil {
		return g.value, g.expires, true
	}
	return value, expires, false
}

// Close cancels any acquisition, present or future.
func (k *Keeper[T]) Close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.closed = true
	if k.cancel != nil {
		k.cancel()
	}
}

func (k *Keeper[T]) get(ctx context.Context) (*grant[T], error) {
	g := k.current.Load()
	if g != nil && (g.expires.IsZero() || time.Now().Before(g.renewAt) || k.renewBehind(ctx, g)) {
		return g, nil
	}
	err := k.replace(ctx, g)
	if err != nil && (g == nil || !k.renewBehind(ctx, g)) {
		return nil, err
	}
	return k.current.Load(), nil
}

// renewBehind renews g in the background and reports whether g may be used
// meanwhile. Expired credentials are still offered while their source is
// unreachable, because EC2 honours them for longer than it says.
func (k *Keeper[T]) renewBehind(ctx context.Context, g *grant[T]) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.last.ended.IsZero() && time.Since(k.last.ended) >= renewPause {
		k.start(ctx)
	}
	return time.Now().Before(g.expires) || k.last.unreachable
}

// replace waits until stale is no longer the current grant, or cannot be replaced.
func (k *Keeper[T]) replace(ctx context.Context, stale *grant[T]) error {
	k.mu.Lock()
	if k.current.Load() != stale {
		k.mu.Unlock()
		return nil
	}
	var earlier error
	if k.last != nil {
		earlier = k.last.err
	}
	if k.last == nil || !k.last.ended.IsZero() {
		k.start(ctx)
	}
	f := k.last
	k.mu.Unlock()

	select {
	case <-f.done:
		return f.err
	case <-ctx.Done():
		// The earlier failure explains the wait better than a bare timeout.
		if earlier != nil && backends.AsError(earlier).Kind == backends.Outage {
			return earlier
		}
		return fail.During("acquire credentials", ctx.Err(),
			"check that "+cmp.Or(k.source.Origin, "their source")+" answers")
	}
}

// start begins an acquisition that outlives its caller. k.mu is held.
func (k *Keeper[T]) start(ctx context.Context) {
	f := &flight{done: make(chan struct{})}
	if k.last != nil {
		f.err, f.unreachable = k.last.err, k.last.unreachable
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), acquireTimeout)
	k.last, k.cancel = f, cancel
	if k.closed {
		cancel()
	}
	go func() {
		defer cancel()
		next, err := k.acquire(ctx)

		k.mu.Lock()
		var old *grant[T]
		if err == nil {
			old = k.current.Swap(next)
		}
		f.ended, f.err = time.Now(), err
		f.unreachable = err != nil && backends.AsError(err).Kind == backends.Outage
		k.mu.Unlock()
		close(f.done)

		if old != nil && k.source.Retire != nil {
			k.source.Retire(ctx, old.value)
		}
	}()
}

func (k *Keeper[T]) acquire(ctx context.Context) (*grant[T], error) {
	ctx, span := trace.SpanFromContext(ctx).TracerProvider().Tracer("kms-gateway").Start(ctx, "credentials.refresh")
	defer span.End()
	value, expires, err := k.source.Acquire(ctx)
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
		return nil, err
	}
	now := time.Now()
	life := expires.Sub(now)
	return &grant[T]{
		value: value, acquired: now, expires: expires,
		renewAt: now.Add(max(life/2, life-renewAhead, renewPause)),
	}, nil
}
