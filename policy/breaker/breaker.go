// Package breaker calls backends: with retries, a circuit breaker for each
// location, and failover among them. It knows error kinds and no vendor.
package breaker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/sony/gobreaker/v2"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	// maxInFlight is for each location. Further calls wait their turn.
	maxInFlight = 192
	// tripAfter outages in a row open the breaker.
	tripAfter = 5
	// An open breaker lets one call through after trialAfter. Where probes run,
	// they close it, and callers rarely need to take that risk.
	trialAfter       = 3 * time.Second
	trialAfterProbed = 30 * time.Second
)

// errNotCounted tells gobreaker that an attempt says nothing about the backend.
var errNotCounted = errors.New("not counted")

// Options configure a Backend. All are optional.
type Options struct {
	policy.Settings
	// Name labels errors and spans.
	Name string
	// Probed says that the caller probes each location, and gives the verdicts
	// to [Location.SetHealth].
	Probed bool
	Tracer trace.Tracer
	// OnAttempt is told of each call to the backend.
	OnAttempt func(context.Context, Attempt)
	// NeedsProbe is told when a call's result contradicts a location's health.
	NeedsProbe func(*Location)
}

// Backend is a backend with a breaker for itself and for each of its replicas.
type Backend struct {
	options   atomic.Pointer[Options]
	locations []*Location
}

// New returns b behind closed breakers.
func New(b backends.Backend, options Options) *Backend {
	all := []backends.Backend{b}
	if replicated, ok := b.(backends.Replicated); ok {
		all = append(all, replicated.Replicas()...)
	}
	guarded := new(Backend)
	for _, at := range all {
		guarded.locations = append(guarded.locations, &Location{
			owner: guarded, backend: at, name: at.Info().Location, turns: make(chan struct{}, maxInFlight),
			pacer: newPacer(),
		})
	}
	guarded.Configure(options)
	return guarded
}

// Configure replaces the options. Health and breakers stay as they are, unless
// probing ends: nothing would then correct them.
func (b *Backend) Configure(options Options) {
	options.Settings = options.WithDefaults()
	options.Tracer = cmp.Or[trace.Tracer](options.Tracer, noop.Tracer{})
	previous := b.options.Swap(&options)
	if previous == nil || (previous.Probed && !options.Probed) {
		for _, l := range b.locations {
			l.health.Store(new(policy.Health))
			l.closeBreaker()
		}
	}
}

// Locations returns the backend itself and then its replicas.
func (b *Backend) Locations() []*Location { return b.locations }

// Location is one place where a backend's key is served.
type Location struct {
	owner   *Backend
	backend backends.Backend
	name    string

	health  atomic.Pointer[policy.Health]
	breaker atomic.Pointer[gobreaker.TwoStepCircuitBreaker[struct{}]]
	// turns holds a value for each call in flight.
	turns   chan struct{}
	pacer   *pacer
	retries retryBudget
	// lagging is set when it fails or another answers first, until it answers.
	lagging atomic.Bool

	lastSuccess, lastFailure atomic.Pointer[ending]
	// lastOutage explains an open breaker.
	lastOutage atomic.Pointer[backends.Error]
}

// ending is how and when an attempt ended.
type ending struct {
	at   time.Time
	took time.Duration
	err  error
}

// Backend returns the location's own backend, with no breaker before it.
func (l *Location) Backend() backends.Backend { return l.backend }

// Health returns what SetHealth was last given.
func (l *Location) Health() policy.Health { return *l.health.Load() }

// SetHealth records what a probe has found. One that finds the key readable closes
// the breaker.
func (l *Location) SetHealth(h policy.Health) {
	l.health.Store(&h)
	if h.Suspicion != nil {
		return
	}
	if h.Err != nil {
		l.lastFailure.Store(&ending{at: time.Now(), err: h.Err})
	}
	if h.Reads() {
		l.lagging.Store(false)
		l.closeBreaker()
	}
}

// State returns the breaker's: "closed", "half-open" or "open".
func (l *Location) State() string { return l.breaker.Load().State().String() }

// LastFailure returns the latest failure of a call or a probe, even if it has
// since passed.
func (l *Location) LastFailure() (time.Time, error) {
	if last := l.lastFailure.Load(); last != nil {
		return last.at, last.err
	}
	return time.Time{}, nil
}

func (l *Location) options() *Options { return l.owner.options.Load() }

// closeBreaker replaces the breaker, since gobreaker cannot be reset.
func (l *Location) closeBreaker() {
	settings := gobreaker.Settings{
		Timeout:     trialAfter,
		ReadyToTrip: func(c gobreaker.Counts) bool { return c.ConsecutiveFailures >= tripAfter },
		IsExcluded:  func(err error) bool { return errors.Is(err, errNotCounted) },
	}
	if l.options().Probed {
		settings.Timeout = trialAfterProbed
	}
	l.breaker.Store(gobreaker.NewTwoStepCircuitBreaker[struct{}](settings))
}

// rank orders locations for a call, the lowest first.
func (l *Location) rank() int {
	switch health := l.health.Load(); {
	case health.Refusal != nil:
		return 3
	case health.Err != nil, l.breaker.Load().State() == gobreaker.StateOpen:
		return 2
	case l.lagging.Load(), l.options().Probed && !health.Probed():
		return 1
	default:
		return 0
	}
}

func (l *Location) requestProbe() {
	if options := l.options(); options.Probed && options.NeedsProbe != nil {
		options.NeedsProbe(l)
	}
}

// named says whose error err is.
func (l *Location) named(err error) error {
	if len(l.owner.locations) > 1 && l.name != "" {
		return fmt.Errorf("backend %s in %s: %w", l.options().Name, l.name, err)
	}
	return fmt.Errorf("backend %s: %w", l.options().Name, err)
}

func isOutage(err error) bool { return err != nil && backends.AsError(err).Kind == backends.Outage }

func isThrottled(err error) bool { return err != nil && backends.AsError(err).Throttled }
