package keyring

import (
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	// answeringLimit is how long a backend that has begun to answer is waited for.
	answeringLimit = 10 * time.Second
	// liftingLimit is how long a refusal that may be on its way out is put up with.
	liftingLimit = 10 * time.Second
)

// situation is all that decide knows.
type situation struct {
	now time.Time

	direct      bool
	minBackends int
	generation  uint64
	settings    policy.Settings

	// began is the start, or the end of a revocation.
	began time.Time
	// afterRevocation says that it was the latter.
	afterRevocation bool
	// admitting says that calls have been let in since began.
	admitting bool

	// kek is nil before the first one.
	kek *kekFacts
	// draftBegan is zero unless a new KEK is being made.
	draftBegan time.Time
	writers    []writer
}

// kekFacts describes the current KEK.
type kekFacts struct {
	// open says that the key is in memory. Otherwise only its header is.
	open bool
	// fresh says that it was made since began, with every slot to be had.
	fresh      bool
	slots      int
	generation uint64
	created    time.Time
	leaseEnds  time.Time
	messages   uint64
	// miscounted says that stateDir has it, and cannot count its messages.
	miscounted bool
	// turnDue says that it is not of the present period. turnsAt is the end of its own, if it has one.
	turnDue bool
	turnsAt time.Time
}

// writer describes a backend that is not decryptOnly.
type writer struct {
	name     string
	onDenied policy.OnDenied
	escrow   bool

	health policy.Health
	// askedAt is when the probe behind the latest verdict began.
	askedAt time.Time
	// answeredAt is when one of a probe's calls last succeeded.
	answeredAt time.Time
	// key is what it wraps with, once a probe has told.
	key keyIdentity

	// slot is nil unless it holds a slot of the current KEK.
	slot *slotFacts
	// drafted says that it has wrapped the draft under key.
	drafted bool
}

// keyIdentity tells keys apart, among all types of backend.
type keyIdentity struct {
	backendType string
	backends.Key
}

// slotFacts describes a slot of the current KEK.
type slotFacts struct {
	key keyIdentity
	// lost says that its backend works, and has twice said that it is not its own.
	lost bool
	// refused says that its backend works, and refuses this slot.
	refused bool
}

func (w writer) failing() bool { return w.health.Err != nil }

func (w writer) locking() bool { return w.onDenied != policy.Failover && !w.escrow }

func (w writer) readsSlot() bool { return w.slot != nil && !w.escrow }

// keyChanged reports whether w now wraps with another key than its slot has.
func (w writer) keyChanged() bool { return w.key != (keyIdentity{}) && w.key != w.slot.key }

// slotIsDead reports whether w works, and will never again open its slot.
func (w writer) slotIsDead() bool { return w.slot.lost || (w.slot.refused && w.keyChanged()) }

// lockedBy returns the writer whose refusal locks the keyring, if any.
func (s situation) lockedBy() (writer, bool) {
	for _, w := range s.writers {
		if w.locking() && w.health.Locks(w.onDenied) {
			return w, true
		}
	}
	return writer{}, false
}

// revoked reports whether the current KEK must leave memory: the keyring is
// locked, or each backend that holds a slot refuses.
func (s situation) revoked() bool {
	_, locked := s.lockedBy()
	holders := s.count(writer.readsSlot)
	refusing := s.count(func(w writer) bool { return w.readsSlot() && w.health.Refusal != nil })
	return locked || (holders > 0 && refusing == holders)
}

// verdictsAreIn reports whether each writer has had a probe, and none is under suspicion.
func (s situation) verdictsAreIn() bool {
	undecided := func(w writer) bool { return !w.escrow && (!w.health.Probed() || w.health.Suspicion != nil) }
	return s.count(undecided) == 0
}

// refusalStandsFrom returns when w's refusal starts to cost it its slot. That is
// at once, unless it may be the tail of a denial that is being lifted.
func (s situation) refusalStandsFrom(w writer) time.Time {
	var from time.Time
	if since, flapping := w.health.Flapping(); flapping {
		from = since.Add(liftingLimit)
	}
	if afterUnlock := s.began.Add(liftingLimit); s.afterRevocation && afterUnlock.After(from) {
		from = afterUnlock
	}
	return from
}

func (s situation) refusalStands(w writer) bool {
	return w.health.Refusal != nil && !s.now.Before(s.refusalStandsFrom(w))
}

// waitUntil returns how long an answer from w is worth waiting for, given when
// it was asked.
func (s situation) waitUntil(w writer, asked time.Time) time.Time {
	hasVerdict := w.health.Probed() && !w.askedAt.Before(asked)
	hasAnswered := !w.answeredAt.Before(asked) || w.health.Suspicion != nil
	switch {
	case w.health.Refusal != nil && !s.refusalStands(w):
		return s.refusalStandsFrom(w)
	case hasVerdict && w.failing():
		return asked
	case hasAnswered && w.health.Refusal == nil:
		return asked.Add(answeringLimit)
	case w.failing() && w.health.Refusal == nil:
		// It was in an outage. One that has just ended shows at once.
		return asked.Add(s.settings.HedgeAfter)
	default:
		return asked.Add(s.settings.AttemptTimeout)
	}
}

// protection counts the distinct keys that are believed to open the current KEK.
func (s situation) protection() int {
	keys := map[keyIdentity]bool{}
	for _, w := range s.writers {
		if w.readsSlot() && !w.slotIsDead() && !s.refusalStands(w) {
			keys[w.slot.key] = true
		}
	}
	return len(keys)
}

// draftedKeys counts the distinct keys that have wrapped the draft.
func (s situation) draftedKeys() int {
	keys := map[keyIdentity]bool{}
	for _, w := range s.writers {
		if w.drafted && !w.escrow {
			keys[w.key] = true
		}
	}
	return len(keys)
}

// count returns how many writers match.
func (s situation) count(match func(writer) bool) int {
	n := 0
	for _, w := range s.writers {
		if match(w) {
			n++
		}
	}
	return n
}

// working counts the writers that read, and are not known to fail.
func (s situation) working() int {
	return s.count(func(w writer) bool { return !w.escrow && !w.failing() })
}

func (s situation) slotHolders() int { return s.count(func(w writer) bool { return w.slot != nil }) }
