package keyring

import (
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// writing gathers the situation for decide, and carries its decisions out. Keyring.mu guards it.
type writing struct {
	// own is nil before the first KEK, and in the direct format.
	own   *kek
	draft *draft

	// These are as in a situation.
	began                               time.Time
	afterRevocation, admitting, revoked bool

	// The rest is from the latest step. key is nil unless own may be written under,
	// and slots holds the index of each writing backend's slot in it.
	key      *envelope.Key
	slots    map[*backend]int
	facts    situation
	decision decision
}

// kek is a KEK that this node made, and so may write under. One that came from
// a Decrypt never becomes a kek: whoever may encrypt with one key could have
// planted it. Its secret and its lease are in the table, as any other's.
type kek struct {
	id         string
	header     *envelope.Header
	generation uint64
	// losses counts slots that stopped opening although their key kept its
	// identity. It is part of key_id, which would otherwise not change.
	losses  uint64
	created time.Time
	period  envelope.Period
	// annotations is what KMS v2 stores with the data.
	annotations map[string][]byte
	messages    messageCount

	// Keyring.mu guards the rest. fresh is as in kekFacts.
	fresh bool
	// proven says that a writer has opened it since the start or the latest revocation.
	proven bool
	// writers identifies the settings under which it is known to be good.
	writers []string
}

func newKEK(header *envelope.Header, generation, losses uint64, created time.Time) *kek {
	return &kek{
		id: string(header.Bytes()), header: header, generation: generation, losses: losses, created: created,
		annotations: map[string][]byte{envelope.Annotation: header.Bytes()},
	}
}

// draft is a KEK in the making. Each writing backend's probe wraps it in place
// of random bytes, so one round trip gives both a verdict and a slot.
type draft struct {
	secret envelope.KEK
	began  time.Time
	slots  map[*backend]envelope.Slot
	// asked holds the locations whose probe has taken it up.
	asked map[*location]bool
}

// hasSlotOf reports whether b has wrapped the draft under its present key, and
// has not refused since.
func (d *draft) hasSlotOf(b *backend) bool {
	slot, ok := d.slots[b]
	return ok && identityOf(slot) == b.key() && b.spokesman().Health().Refusal == nil
}

func identityOf(slot envelope.Slot) keyIdentity { return keyIdentity{slot.Type, slot.Key} }

// step decides and acts, until there is nothing left to do at this time.
func (k *Keyring) step(now time.Time) {
	k.observe(now)
	k.followRevocation(now)
	k.openOwnFromKeyCache()
	for settled := false; !settled; {
		k.observe(now)
		k.decision = decide(k.facts)
		switch k.decision.action {
		case beginDraft:
			k.beginDraft(now)
		case installDraft:
			settled = !k.installDraft(now)
		case noDraft:
			k.discardDraft()
			settled = true
		case awaitDraft:
			settled = true
		}
	}
	k.admitting = k.decision.admits
	// New settings count once each backend has been heard, and nothing is due.
	allWork := k.facts.verdictsAreIn() && k.facts.count(writer.failing) == 0
	if k.key != nil && (k.own.fresh || (allWork && k.decision.reason == "")) {
		k.own.writers = k.writerIDs()
	}
}

// followRevocation stops the writing under a revoked KEK, and starts afresh when that ends.
func (k *Keyring) followRevocation(now time.Time) {
	revoked := k.facts.revoked()
	if revoked && k.own != nil {
		k.own.proven, k.own.fresh = false, false
	}
	if k.revoked && !revoked {
		k.began, k.afterRevocation, k.admitting = now, true, false
	}
	k.revoked = revoked
}

// openOwnFromKeyCache opens the node's own KEK when no backend can. Nothing has
// then checked its slots, so the settings must be those that it was stored with.
func (k *Keyring) openOwnFromKeyCache() {
	if k.own == nil || k.own.proven || k.revoked || !k.facts.verdictsAreIn() {
		return
	}
	mayOpenIt := func(w writer) bool { return w.readsSlot() && !w.failing() }
	if k.facts.count(mayOpenIt) == 0 && slices.Equal(k.own.writers, k.writerIDs()) {
		k.fallBack(k.index.find(k.own.id))
		k.own.proven = k.rowOf(k.own.id).Secret != nil
	}
}

// observe brings key, slots and facts up to date.
func (k *Keyring) observe(now time.Time) {
	k.key, k.slots = nil, nil
	k.facts = situation{
		now: now, direct: k.direct(), minBackends: k.MinBackends, generation: k.Generation, settings: k.Settings,
		began: k.began, afterRevocation: k.afterRevocation, admitting: k.admitting,
	}
	if own := k.own; own != nil {
		if own.proven {
			k.key = k.index.find(own.id).openKey()
		}
		k.slots = k.assignSlots(own.header)
		k.facts.kek = &kekFacts{
			open: k.key != nil, fresh: own.fresh, slots: len(own.header.Slots), generation: own.generation,
			created: own.created, leaseEnds: k.rowOf(own.id).LeaseEnds(),
			messages: own.messages.sealed.Load(), miscounted: own.messages.miscounted(),
			turnDue: k.periodFor(now, own.header.Slots) != own.period, turnsAt: own.period.End(),
		}
	}
	if k.draft != nil {
		k.facts.draftBegan = k.draft.began
	}
	for _, m := range k.those(member.writes) {
		k.facts.writers = append(k.facts.writers, k.describe(m))
	}
}

func (k *Keyring) describe(m member) writer {
	b, spokesman := m.backend, m.backend.spokesman()
	w := writer{
		name: m.Name, onDenied: m.OnAccessDenied, escrow: b.escrow, key: b.key(),
		health: spokesman.Health(), askedAt: spokesman.askedAt, answeredAt: spokesman.answeredAt,
		drafted: k.draft != nil && k.draft.hasSlotOf(b),
	}
	index, holdsSlot := k.slots[b]
	if !holdsSlot {
		return w
	}
	w.slot = &slotFacts{key: identityOf(k.own.header.Slots[index])}
	if slot := b.slot; slot != nil && slot.kek == k.own && slot.index == index {
		w.slot.lost, w.slot.refused = slot.disowned >= lostAfter, readpath.Revoked(slot.failure)
	}
	return w
}

func (k *Keyring) beginDraft(now time.Time) {
	k.draft = &draft{
		secret: envelope.NewKEK(), began: now, slots: map[*backend]envelope.Slot{}, asked: map[*location]bool{},
	}
	for _, m := range k.members {
		for _, l := range m.backend.locations {
			// The probe of a backend in an outage may hang for seconds.
			if health := l.Health(); health.Err != nil && health.Refusal == nil && health.Suspicion == nil {
				l.abortProbe()
			}
			l.wake.Raise()
		}
	}
}

func (k *Keyring) discardDraft() {
	if k.draft != nil {
		k.draft.secret.Wipe()
		k.draft = nil
	}
}

// installDraft reports whether it could. If not, the draft stays, and the next probe brings another try.
func (k *Keyring) installDraft(now time.Time) bool {
	var slots []envelope.Slot
	makers := k.those(func(m member) bool { return m.writes() && k.draft.hasSlotOf(m.backend) })
	for _, m := range makers {
		slots = append(slots, k.draft.slots[m.backend])
	}
	losses, period := k.losses(), k.periodFor(now, slots)
	key, err := k.draft.secret.Bind(period.KeyID(k.Generation, losses, slots), slots)
	if err != nil {
		k.Log.Error("cannot make a KEK", "error", err)
		k.decision.action = awaitDraft
		return false
	}
	k.discardDraft()
	k.own = newKEK(key.Header, k.Generation, losses, now)
	k.own.period, k.own.fresh, k.own.proven = period, true, true
	e := k.addHeader(key.Header, table.Row{})
	for _, m := range makers {
		if m.probed() {
			k.hear(e, answer{Opened: readpath.Opened{By: m.reader(), KEK: key}, event: table.Opened})
		}
	}
	k.Log.Info("new KEK", "reason", k.decision.reason, "key_id", key.Header.KeyID, "slots", len(slots))
	if len(slots) < len(k.facts.writers) {
		k.Log.Warn("writing with fewer slots than there are backends", "key_id", key.Header.KeyID)
	}
	// A draft whose KEK the table does not keep must not be followed by another at once.
	return e.openKey() != nil
}

// periodFor returns the period of a KEK that is made now, with these slots.
func (k *Keyring) periodFor(now time.Time, slots []envelope.Slot) envelope.Period {
	period := envelope.PeriodAt(now, k.RotationPeriod, slots)
	if k.own == nil || k.own.generation != k.Generation {
		return period
	}
	return period.Or(k.own.period)
}

// losses returns the next KEK's count. A new generation starts from zero, so
// that raising it always brings the nodes to one key_id.
func (k *Keyring) losses() uint64 {
	if k.own == nil || k.own.generation != k.Generation {
		return 0
	}
	unnoticed := func(w writer) bool { return w.slot != nil && w.slot.lost && !w.keyChanged() }
	if k.facts.count(unnoticed) > 0 {
		return k.own.losses + 1
	}
	return k.own.losses
}

// followSlots has each backend's probe reopen its slot of the current KEK.
func (k *Keyring) followSlots() {
	for _, m := range k.members {
		b := m.backend
		index, holdsSlot := k.slots[b]
		holdsSlot = holdsSlot && !b.escrow
		if old := b.slot; old != nil && (!holdsSlot || old.kek != k.own || old.index != index) {
			if old.disowned < lostAfter {
				// From now on, reopening its header says whether it can be read.
				k.unreadable.opened(slotItem(old))
			}
			b.slot = nil
		}
		if holdsSlot && b.slot == nil {
			// The round trip that made a slot has opened it.
			made := k.own.fresh && b.key() == identityOf(k.own.header.Slots[index])
			b.slot = &ownSlot{kek: k.own, index: index, proven: made}
		}
	}
}
