package keyring

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// backend is a backend with all that is known of it: its health, its breakers
// and its slot. It outlives a reload that keeps it. Keyring.mu guards it.
type backend struct {
	backends.Backend
	calls       *breaker.Backend
	backendType string
	escrow      bool
	// locations holds its home, and then its replicas.
	locations  []*location
	stopProbes context.CancelFunc
	slot       *ownSlot
	// unwrapAnswer is what a backend that only decrypts last said when it was asked whether it may.
	unwrapAnswer atomic.Pointer[error]
	// lastWrap is the key of its latest Wrap, which no second probe has to confirm.
	lastWrap atomic.Pointer[backends.Key]
	// present is what key returns. Those who ask backends read it with no lock.
	present atomic.Pointer[keyIdentity]
}

// ownSlot is a backend's slot of the current KEK, which each probe reopens. A
// round trip alone passes on a re-created key, while no data opens.
type ownSlot struct {
	kek   *kek
	index int
	// proven says that this backend has opened it.
	proven bool
	// failure is why the latest good probe could not open it, if it could not.
	failure error
	// disowned counts the probes in a row in which the backend said that the
	// ciphertext is not its own.
	disowned int
}

// lostAfter is the count of disowned at which a slot is lost.
const lostAfter = 2

func (s *ownSlot) stored() envelope.Slot { return s.kek.header.Slots[s.index] }

// location is what the probes of one location have found beside its health.
type location struct {
	*breaker.Location
	wake pause.Signal
	// requested asks for a probe before its time. It needs no lock.
	requested atomic.Bool
	// abortProbe ends the probe that is under way, if any.
	abortProbe context.CancelFunc

	// probeBegan is of the latest probe, and askedAt of the latest to end.
	probeBegan, askedAt time.Time
	answeredAt          time.Time
	// key is what its probes wrap with, and nextKey a change that a second probe must confirm.
	// Both are replaced and never changed.
	key, nextKey *backends.Key

	// early brings the next routine probe forward, once, so that keyrings which start together drift apart.
	early time.Duration
	// slotsTurn says that the next routine probe unwraps the slot, and not what it wraps.
	slotsTurn bool

	// logged is the state that was last logged.
	logged string
}

func newBackend(b backends.Backend) *backend {
	info := b.Info()
	made := &backend{
		Backend:     b,
		calls:       breaker.New(b, breaker.Options{}),
		backendType: info.Type,
		escrow:      info.WrapOnly,
	}
	for _, l := range made.calls.Locations() {
		made.locations = append(made.locations, &location{Location: l, wake: pause.NewSignal(), abortProbe: func() {}})
	}
	return made
}

// spokesman returns the location whose health is the backend's. A refusal at
// home is the backend's; in an outage at home, a replica stands in.
func (b *backend) spokesman() *location {
	home := b.locations[0]
	if health := home.Health(); health.Err == nil || health.Refusal != nil || health.Suspicion != nil {
		return home
	}
	spokesman := home
	for _, replica := range slices.Backward(b.locations[1:]) {
		health := replica.Health()
		if health.Err == nil && (health.Probed() || spokesman == home) {
			spokesman = replica
		}
	}
	return spokesman
}

// key returns what b wraps with, or the zero value if no probe has told.
func (b *backend) key() keyIdentity {
	if key := b.present.Load(); key != nil {
		return *key
	}
	return keyIdentity{}
}

// followKey brings key up to date after a probe.
func (b *backend) followKey() {
	for _, l := range append([]*location{b.spokesman()}, b.locations...) {
		if l.key != nil {
			b.present.Store(&keyIdentity{b.backendType, *l.key})
			return
		}
	}
}

func (b *backend) requestProbes() {
	for _, l := range b.locations {
		l.requestProbe()
	}
}

func (l *location) requestProbe() {
	if l.requested.CompareAndSwap(false, true) {
		l.wake.Raise()
	}
}
