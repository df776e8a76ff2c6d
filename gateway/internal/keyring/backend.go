package keyring

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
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
	// specimen is what the latest good probe wrapped. A change of its key counts
	// only once a second probe agrees; until then it is in nextKey.
	specimen backends.Wrapped
	nextKey  *backends.Key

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

// specimen returns something that b wrapped under its present key, if any.
func (b *backend) specimen() (envelope.Slot, bool) {
	for _, l := range append([]*location{b.spokesman()}, b.locations...) {
		if l.specimen.Ciphertext != nil {
			return envelope.Slot{Type: b.backendType, Wrapped: l.specimen}, true
		}
	}
	return envelope.Slot{}, false
}

// key returns what b wraps with, or the zero value if no probe has told.
func (b *backend) key() keyIdentity {
	specimen, _ := b.specimen()
	return identityOf(specimen)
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

// member is a backend in the part that one config gives it.
type member struct {
	Member
	backend *backend
}

func (m member) writes() bool { return !m.DecryptOnly }

// probed reports whether m writes and can prove that it reads.
func (m member) probed() bool { return m.writes() && !m.backend.escrow }

func (m member) reader() readpath.Reader {
	b := m.backend
	return readpath.Reader{
		Backend:  b.calls,
		Type:     b.backendType,
		WrapOnly: b.escrow,
		Legacy:   m.Legacy,
		Key:      b.key().Key,
	}
}

// assignSlots returns the index of each writing member's slot in header. A
// header names keys and no backends, and an alias or a namesake holds several
// keys, so the closest matches are made first.
func assignSlots(header *envelope.Header, members []member) map[*backend]int {
	holds := func(m member, slot envelope.Slot) bool {
		return slot.Type == m.backend.backendType && m.Backend.Holds(slot.Key)
	}
	sameKey := func(m member, slot envelope.Slot) bool { return m.backend.key() == identityOf(slot) }
	sameName := func(m member, slot envelope.Slot) bool {
		return holds(m, slot) && slices.Contains([]string{m.backend.key().Name, m.Backend.Info().Key}, slot.Key.Name)
	}
	rounds := []struct {
		writers bool
		matches func(member, envelope.Slot) bool
	}{{true, sameKey}, {false, sameKey}, {true, sameName}, {false, sameName}, {true, holds}}

	assigned, taken := map[*backend]int{}, map[int]bool{}
	for _, round := range rounds {
		for _, m := range members {
			if _, done := assigned[m.backend]; done || m.writes() != round.writers {
				continue
			}
			for i, slot := range header.Slots {
				if !taken[i] && round.matches(m, slot) {
					assigned[m.backend], taken[i] = i, true
					break
				}
			}
		}
	}
	for _, m := range members {
		if !m.writes() {
			delete(assigned, m.backend)
		}
	}
	return assigned
}
