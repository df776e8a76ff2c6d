package keyring

import (
	"context"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// recordAnswer notes that a probe's first call has succeeded.
func (k *Keyring) recordAnswer(p *probe) {
	k.mu.Lock()
	defer k.mu.Unlock()
	p.location.answeredAt = time.Now()
	if p.draft != nil || !k.active.admitting {
		k.advance()
	}
}

// record acts on a probe's findings, so that a denial takes effect at once. It
// reports whether they are a refusal that has yet to be confirmed.
func (k *Keyring) record(ctx context.Context, p *probe, found findings) (suspected bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	b, l := p.backend, p.location
	s, m, inUse := k.partOf(b)
	if ctx.Err() != nil || !inUse || !m.writes() {
		return false
	}
	defer k.advance()

	before := l.Health()
	health := before.After(found.err, time.Now())
	l.SetHealth(health)
	if health.Suspicion != nil {
		return true
	}
	l.askedAt = p.began
	if !b.escrow {
		s.Observer.Probe(m.Name, l.Backend().Info().Location, found.err)
		k.logHealth(m.Name, l, found.err)
	}
	if found.slotKey != nil && p.slot == b.slot {
		k.recordOpenSlot(b.slot, found.slotKey)
	}
	if !health.Reads() {
		b.forgetDisowning()
		return false
	}

	if found.err == nil {
		p.recordWrapped(found.wrapped)
	}
	if found.slotErr != nil && p.slot == b.slot && l == b.spokesman() {
		k.recordFailedSlot(m, found.slotErr)
	}
	if !before.Reads() {
		k.failures.backendReturned()
		k.cache.hurryClosed()
		k.reopenWake.Raise()
	}
	return false
}

// recordWrapped keeps the result of a good round trip, as a slot if it is of a draft.
func (p *probe) recordWrapped(wrapped backends.Wrapped) {
	p.location.recordKey(wrapped)
	slot := envelope.Slot{Type: p.backend.backendType, Wrapped: wrapped}
	if p.draft != nil && identityOf(slot) == p.backend.key() {
		p.draft.slots[p.backend] = slot
	}
}

func (l *location) recordKey(wrapped backends.Wrapped) {
	first := l.specimen.Ciphertext == nil
	confirmed := l.nextKey != nil && wrapped.Key == *l.nextKey
	if first || confirmed || wrapped.Key == l.specimen.Key {
		l.specimen, l.nextKey = wrapped, nil
	} else {
		l.nextKey = &wrapped.Key
	}
}

// recordOpenSlot renews the current KEK's lease, and brings back its key. If it
// is still revoked, the next step drops that again before any call can see it.
func (k *Keyring) recordOpenSlot(slot *ownSlot, key *envelope.Key) {
	if slot.failure != nil {
		k.failures.succeeded(slotItem(slot))
	}
	// The current KEK's header is reopened only this way.
	k.failures.succeeded(headerItem(slot.kek.header.Bytes()))
	slot.proven, slot.failure, slot.disowned = true, nil, 0
	slot.kek.lease.renew(time.Now())
	if k.active.key == nil {
		k.active.key = key
	}
}

// recordFailedSlot notes that m works and did not open its slot. A denial or an
// outage is never a loss.
func (k *Keyring) recordFailedSlot(m member, err error) {
	slot := m.backend.slot
	slot.failure = err
	if cause := backends.AsError(err); cause.Kind == backends.BadRequest && !cause.Retired {
		slot.disowned++
	} else {
		m.backend.forgetDisowning()
	}
	// A backend that a reload has given another key was never meant to open it.
	if !slot.proven && m.backend.key() != identityOf(slot.stored()) {
		return
	}
	k.failures.failed(slotItem(slot), []envelope.Slot{slot.stored()}, err)
	if slot.disowned == lostAfter {
		k.active.Observer.SlotLost(m.Name)
		k.Log.Error("a slot no longer opens: data written so far cannot be read through this backend; "+
			"restore the key, or rewrap the data now, before restarting the gateway or the API server",
			"backend", m.Name, "error", err)
	}
}

// forgetDisowning makes sure that only probes in a row can call a slot lost.
func (b *backend) forgetDisowning() {
	if b.slot != nil && b.slot.disowned < lostAfter {
		b.slot.disowned = 0
	}
}

// logHealth logs a location's state when it changes, and once a minute while it
// is bad, so that a probe a second does not flood the log.
func (k *Keyring) logHealth(backend string, l *location, err error) {
	state := "healthy"
	if err != nil {
		// Not the whole message, which may name a new port each time.
		cause := backends.AsError(err)
		state = cause.Kind.String() + cause.Code + cause.Cure
	}
	_, due := k.repeats.Due(backend + l.Backend().Info().Location + state)
	if state == l.logged && (err == nil || !due) {
		return
	}
	l.logged = state
	log := k.Log.With("backend", backend, "location", l.Backend().Info().Location)
	if err == nil {
		log.Info("backend is healthy")
	} else {
		log.Warn("backend is failing", "kind", backends.AsError(err).Kind.String(), "error", err)
	}
}
