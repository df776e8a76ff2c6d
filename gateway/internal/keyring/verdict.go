package keyring

import (
	"context"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// noteAnswer notes that a probe's first call has succeeded.
func (k *Keyring) noteAnswer(p *probe) {
	k.mu.Lock()
	defer k.mu.Unlock()
	p.location.answeredAt = time.Now()
	if p.draft != nil || !k.admitting {
		k.advance()
	}
}

// judge acts on a probe's findings, so that a denial takes effect at once. It
// reports whether they are a refusal that has yet to be confirmed.
func (k *Keyring) judge(ctx context.Context, p *probe, found findings) (suspected bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	b, l := p.backend, p.location
	m, inUse := k.memberOf(b)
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
	b.followKey()
	k.followReach()
	if !b.escrow {
		k.Observer.Probe(m.Name, l.Backend().Info().Location, found.err)
		k.logHealth(m.Name, l, found.err)
	}
	if found.slotKey != nil && p.slot == b.slot {
		k.noteOpenSlot(m, found.slotKey)
	}
	if !health.Reads() {
		b.forgetDisowning()
		return false
	}

	if found.err == nil {
		k.noteWrapped(p, found.wrapped)
	}
	if found.slotErr != nil && p.slot == b.slot && l == b.spokesman() {
		k.noteFailedSlot(m, found.slotErr)
	}
	if !before.Reads() {
		// A denial of the whole backend explains these.
		k.unreadable.startAfresh(func(listed *unreadableKey) bool { return listed.kind != backends.BadRequest })
	}
	return false
}

// noteWrapped keeps the result of a good round trip: as a slot if it is of a draft, and
// in the direct format as the specimen of the key that is written under.
func (k *Keyring) noteWrapped(p *probe, wrapped backends.Wrapped) {
	p.location.noteKey(wrapped)
	p.backend.followKey()
	slot := envelope.Slot{Type: p.backend.backendType, Wrapped: wrapped}
	switch {
	case identityOf(slot) != p.backend.key():
	case p.draft != nil:
		p.draft.slots[p.backend] = slot
	case k.direct():
		out := p.directly(wrapped)
		opened := answer{Opened: readpath.Opened{By: p.reader(), Key: wrapped.Key.Name}, event: table.Opened}
		e := k.noteSpecimen(backends.Stored{Ciphertext: out.Ciphertext, KeyID: out.KeyID}, opened)
		k.record.Wrote = &store.Wrote{Known: store.Known{Specimen: e.specimen}, Writers: []string{p.id()}}
	}
}

// noteKey takes a change of key for good when a second probe agrees.
func (l *location) noteKey(wrapped backends.Wrapped) {
	confirmed := l.nextKey != nil && wrapped.Key == *l.nextKey
	if l.key == nil || confirmed || wrapped.Key == *l.key {
		l.key, l.nextKey = &wrapped.Key, nil
	} else {
		l.nextKey = &wrapped.Key
	}
}

// noteOpenSlot renews the current KEK's lease, and brings back its key. If it
// is still revoked, the next step stops the writing again before any call can see it.
func (k *Keyring) noteOpenSlot(m member, key *envelope.Key) {
	slot := m.backend.slot
	k.unreadable.opened(slotItem(slot))
	slot.proven, slot.failure, slot.disowned = true, nil, 0
	slot.kek.proven = true
	e := k.addHeader(key.Header, table.Row{})
	k.index.touch(e)
	k.hear(e, answer{Opened: readpath.Opened{By: m.reader(), KEK: key}, event: table.Opened})
}

// noteFailedSlot notes that m works and did not open its slot. A denial or an
// outage is never a loss.
func (k *Keyring) noteFailedSlot(m member, err error) {
	slot := m.backend.slot
	slot.failure = err
	if readpath.Disowned(err) {
		slot.disowned++
	} else {
		m.backend.forgetDisowning()
	}
	// A backend that a reload has given another key was never meant to open it.
	if !slot.proven && m.backend.key() != identityOf(slot.stored()) {
		return
	}
	k.unreadable.note(slotItem(slot), keyName([]envelope.Slot{slot.stored()}), err)
	if slot.disowned != lostAfter {
		return
	}
	k.Observer.SlotLost(m.Name)
	k.Log.Error("a slot no longer opens: data written so far cannot be read through this backend; "+
		"restore the key, or rewrap the data now", "backend", m.Name, "error", err)
	for e := range k.all() {
		if slices.ContainsFunc(e.group.slots, m.reader().Holds) {
			k.tell(e, table.Event{Kind: table.Doubted})
		}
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
