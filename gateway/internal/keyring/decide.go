package keyring

import (
	"fmt"
	"time"
)

// Phase is a keyring's state in one word. docs/start.md has the same table.
type Phase string

const (
	// Starting has no verdict yet.
	Starting Phase = "starting"
	// Serving has a slot from every writing backend, and at least one answers.
	Serving Phase = "serving"
	// Degraded writes, but a writing backend holds no slot.
	Degraded Phase = "degraded"
	// Cached has no backend that answers. Known KEKs serve until the lease ends.
	Cached Phase = "cached"
	// Unavailable has nothing to write under.
	Unavailable Phase = "unavailable"
	// Locked has met a refusal by a backend whose policy is exit or wait.
	Locked Phase = "locked"
)

// Phases lists every Phase.
func Phases() []Phase { return []Phase{Starting, Serving, Degraded, Cached, Unavailable, Locked} }

func (p Phase) writes() bool { return p == Serving || p == Degraded || p == Cached }

const (
	kekLifetime = 90 * 24 * time.Hour
	// maxMessages is GCM's limit under random nonces.
	maxMessages = 1 << 32
	// A KEK is replaced after wornMessages, and after wornOutMessages even if
	// that costs a slot.
	wornMessages    = maxMessages / 16
	wornOutMessages = maxMessages / 2
)

// action is what to do about a new KEK.
type action string

const (
	// noDraft gives up the draft, if there is one.
	noDraft action = "none"
	// beginDraft asks every writing backend to wrap a new KEK.
	beginDraft action = "begin"
	awaitDraft action = "await"
	// installDraft makes it the current KEK, with the slots that it has.
	installDraft action = "install"
)

// decision is a keyring's phase and next action.
type decision struct {
	phase  Phase
	action action
	// problem says why the phase is Unavailable.
	problem string
	// reason says why the KEK is to be replaced, if it is.
	reason string
	// waitsFor names the backends that the replacement waits for.
	waitsFor []string
	// admits is false while every call must wait for a backend's answer.
	admits bool
	// drafting says that a new KEK can be expected soon.
	drafting bool
	// recheck is when time alone will change the decision, if ever.
	recheck time.Time
}

// decide holds a keyring's rules. It is pure: see the table in its test.
func decide(s situation) decision {
	if _, locked := s.lockedBy(); locked {
		return decision{phase: Locked, action: noDraft, admits: true}
	}
	d := decision{action: noDraft, admits: true}
	if !s.admitting {
		d.awaitFirstVerdicts(s)
	}
	if s.direct {
		d.phase, d.problem = directPhase(s)
		return d
	}
	d.drafting = d.replaceKEK(s)
	d.phase, d.problem = envelopePhase(s)
	if d.drafting && !s.admitting && (s.kek == nil || !s.kek.fresh) {
		d.admits = false
	}
	if !d.admits || (d.drafting && d.phase == Unavailable) {
		d.phase, d.problem = Starting, ""
	}
	if s.kek != nil {
		d.waitsUntil(s, s.kek.leaseEnds)
		d.waitsUntil(s, s.kek.turnsAt)
		d.waitsUntil(s, s.kek.created.Add(kekLifetime))
	}
	return d
}

// waitsUntil reports whether t is still to come, and then has it looked at.
func (d *decision) waitsUntil(s situation, t time.Time) bool {
	if !t.After(s.now) {
		return false
	}
	if d.recheck.IsZero() || t.Before(d.recheck) {
		d.recheck = t
	}
	return true
}

// awaitFirstVerdicts keeps calls out while a backend that can lock the keyring
// may be about to.
func (d *decision) awaitFirstVerdicts(s situation) {
	for _, w := range s.writers {
		var until time.Time
		switch {
		case s.direct:
			// Each call goes to this backend anyway, so holding it longer gains little.
			until = s.began.Add(s.settings.AttemptTimeout)
		case w.locking():
			until = s.waitUntil(w, s.began)
		default:
			continue
		}
		if w.health.Suspicion != nil || (!w.health.Probed() && d.waitsUntil(s, until)) {
			d.admits = false
		}
	}
}

func directPhase(s situation) (Phase, string) {
	switch health := s.writers[0].health; {
	case !health.Probed():
		return Starting, ""
	case health.Err != nil:
		return Unavailable, "the direct format needs its backend for each call"
	default:
		return Serving, ""
	}
}

func envelopePhase(s situation) (Phase, string) {
	switch {
	case s.kek != nil && !s.kek.leaseEnds.IsZero() && !s.now.Before(s.kek.leaseEnds):
		return Unavailable, leaseEnded
	case s.kek == nil, !s.kek.open:
		return Unavailable, "there is no KEK to write under"
	case s.protection() < s.minBackends:
		return Unavailable, fmt.Sprintf("%d of the %d backends that minBackends demands protect the KEK",
			s.protection(), s.minBackends)
	case s.working() == 0:
		return Cached, ""
	case s.slotHolders() < len(s.writers):
		return Degraded, ""
	default:
		return Serving, ""
	}
}

const leaseEnded = "the outage lease has ended: no backend has opened the KEK in time"

// replaceKEK sets the action. It reports whether a new KEK can be expected soon.
func (d *decision) replaceKEK(s situation) (soon bool) {
	for _, w := range s.writers {
		if w.health.Refusal != nil {
			d.waitsUntil(s, s.refusalStandsFrom(w))
		}
	}
	d.reason = urgentReason(s)
	urgent := d.reason != ""
	if !urgent {
		d.reason = routineReason(s)
	}
	if d.reason == "" {
		return false
	}
	// A routine change must not cost the slot of a backend that is only down.
	indispensable := func(w writer) bool { return !urgent && w.slot != nil }
	tooFew := s.working() < s.minBackends
	for _, w := range s.writers {
		if w.failing() && (tooFew || indispensable(w)) {
			d.waitsFor = append(d.waitsFor, w.name)
		}
	}
	switch {
	case len(d.waitsFor) > 0:
		return false
	case s.draftBegan.IsZero():
		d.action = beginDraft
		return true
	}
	for _, w := range s.writers {
		if w.drafted {
			continue
		}
		expected := d.waitsUntil(s, s.waitUntil(w, s.draftBegan))
		soon = soon || expected
		if expected || s.draftedKeys() < s.minBackends || (!urgent && !w.failing()) {
			d.waitsFor = append(d.waitsFor, w.name)
		}
	}
	d.action = installDraft
	if len(d.waitsFor) > 0 || s.draftedKeys() < s.minBackends {
		d.action = awaitDraft
	}
	return soon || d.action == installDraft
}

// urgentReason returns a reason for a new KEK that does not wait for a backend
// in an outage, or "".
func urgentReason(s situation) string {
	if s.kek == nil || !s.kek.open {
		return "there is no KEK"
	}
	for _, w := range s.writers {
		switch {
		case w.slot == nil:
		case s.refusalStands(w):
			return "backend " + w.name + " refuses the gateway"
		case w.slotIsDead():
			return "the slot of backend " + w.name + " no longer opens"
		}
	}
	switch {
	case s.protection() < s.minBackends:
		return "too few backends protect the KEK"
	case !s.now.Before(s.kek.leaseEnds):
		return "the outage lease ended"
	case s.kek.messages > wornOutMessages:
		return "the KEK is near its limit of messages"
	}
	return ""
}

// routineReason returns any other reason for a new KEK, or "".
func routineReason(s situation) string {
	for _, w := range s.writers {
		switch {
		case w.slot == nil && !w.failing():
			return "backend " + w.name + " has no slot"
		case w.slot != nil && w.keyChanged():
			return "the key of backend " + w.name + " changed"
		}
	}
	switch {
	case s.slotHolders() != s.kek.slots:
		return "a backend no longer writes"
	case s.kek.generation != s.generation:
		return "the generation changed"
	case s.kek.turnDue:
		return "a new rotationPeriod has begun"
	case s.kek.miscounted:
		return "stateDir cannot count the KEK's messages"
	case s.kek.messages > wornMessages, s.now.Sub(s.kek.created) >= kekLifetime:
		return "the KEK has served its time"
	}
	return ""
}
