package table

import "time"

const (
	// RetryAfter follows an outage.
	RetryAfter = time.Minute
	// MaxJitter is the most that a row's Jitter may be.
	MaxJitter = 5 * time.Minute
	// confirmAfter follows a first refusal, which may be a permission in flux.
	confirmAfter = 10 * time.Second
	// rescueLinger is how long a fresh API server must do without a rescued KEK.
	rescueLinger = 24 * time.Hour
)

// RenewAfter returns how often a lease of that length is renewed.
func RenewAfter(lease time.Duration) time.Duration { return min(time.Hour, lease/3) }

// Next returns the row that follows an event, and what must happen.
func Next(row Row, event Event, now time.Time) (Row, Effects) {
	s := step{Row: row, now: now}
	switch event.Kind {
	case Reached:
		s.reached(event.Reach)
	case Recalled:
		s.Secret, s.Recalled, s.Opened = event.Secret, true, event.At
		s.reached(s.Reach)
	case FellBack:
		s.Recalled = false
	case Opened, OpenedByRetired, OpenedByRescue:
		s.opened(event)
	case Unanswered:
		s.postpone()
	case Revoked, Disowned, Refused:
		s.refused(event.Kind)
	case Rescued:
		s.rescued()
	case Used:
		s.used()
	case Doubted:
		s.Due = now
	case ServerStarted:
		s.serverStarted(event.At)
	case Tick:
		s.tick()
	}
	return s.Row, s.effects
}

// step is a row on its way through one event.
type step struct {
	Row
	now     time.Time
	effects Effects
}

// drop is the one way in which a KEK leaves memory.
func (s *step) drop(report Effects) {
	if s.Secret != nil {
		s.Secret, s.Recalled, s.Rescue.Wanted = nil, false, false
		s.effects |= Uncache | report
	}
}

func (s *step) forget() {
	s.drop(0)
	s.effects |= Forget | Store
}

func (s *step) retire() {
	s.drop(0)
	s.RetiredAt, s.RefusedSince, s.Due = s.now, time.Time{}, time.Time{}
	s.effects |= Store
}

func (s *step) unretire() {
	if s.Retired() {
		s.RetiredAt, s.Due = time.Time{}, s.now
		s.effects |= Store
	}
}

// dueIn never waits so long that a short lease could end unnoticed.
func (s *step) dueIn(wait time.Duration) {
	s.Due = s.now.Add(s.jittered(min(wait, RenewAfter(s.Reach.Lease)/2)))
}

// jittered takes as much off each hour of a wait as Jitter says.
func (s *step) jittered(wait time.Duration) time.Duration {
	return wait - time.Duration(float64(wait)*s.Jitter.Hours())
}

func (s *step) revoked() bool { return s.Reach.Locked || s.Reach.Live == Refusing }

func (s *step) reached(reach Reach) {
	was := s.Reach
	s.Reach = reach
	if !reach.Retired {
		s.unretire()
	}
	switch {
	case s.revoked():
		s.drop(ReportRevoked)
	case s.Stranded():
		s.drop(ReportStranded)
	case reach.Live == NoBackend && (!s.Retired() || s.Recalled):
		s.retire()
	}
	returned := reach.Live == Up && (was.Live != Up || was.Locked) && !s.Serves(s.now)
	if returned || reach.Lease != was.Lease {
		s.Due = s.now
	}
}

func (s *step) opened(event Event) {
	switch {
	case event.Kind == OpenedByRetired:
		s.RetiredAt = s.now
		s.effects |= Store
	case s.Reach.Live != NoBackend:
		s.unretire()
	}
	if event.Kind == Opened && s.Rescued() {
		s.Rescue = Rescue{}
		s.effects |= Store
	}
	s.RefusedSince, s.Rescue.Wanted = time.Time{}, false
	switch {
	case s.Specimen:
		s.Due = time.Time{}
	case s.revoked(), s.Stranded():
		// That happened while the backend was being asked.
		s.dueIn(RetryAfter)
	default:
		s.Secret, s.Recalled = event.Secret, false
		s.Opened, s.Due = s.now, s.now.Add(s.jittered(RenewAfter(s.Reach.Lease)))
		s.effects |= Cache
	}
}

func (s *step) postpone() {
	s.dueIn(RetryAfter)
	if !s.now.Before(s.LeaseEnds()) {
		s.drop(ReportExpired)
	}
}

// refused takes a refusal for good the second time.
func (s *step) refused(kind Kind) {
	if kind == Disowned && s.Reach.Retired {
		s.retire()
		return
	}
	if kind == Revoked {
		// Until a backend opens it again, a restart must not find it.
		s.effects |= Uncache
	}
	if kind == Revoked && s.Recalled {
		s.drop(0)
	}
	if s.RefusedSince.IsZero() {
		s.RefusedSince, s.Listed = s.now, false
		s.dueIn(confirmAfter)
	} else {
		s.refusedAgain(kind)
	}
	s.Rescue.Wanted = kind == Disowned && s.Secret != nil
	if s.Rescue.Wanted {
		s.Due = s.now
	}
}

func (s *step) refusedAgain(kind Kind) {
	lasted, renewal := s.now.Sub(s.RefusedSince), RenewAfter(s.Reach.Lease)
	s.effects |= List
	// A permission may still be on its way, so the gaps only double.
	s.Due = s.now.Add(min(max(lasted, confirmAfter), renewal))
	switch {
	case s.Secret == nil && kind == Revoked && lasted > s.Reach.Lease && !s.Rescued():
		s.forget()
	case kind == Revoked:
		s.drop(ReportRevoked)
	case !s.now.Before(s.LeaseEnds()):
		s.drop(ReportExpired)
	case s.Secret != nil && !s.Listed:
		// This may be the last copy, so it serves out its lease.
		s.effects |= ReportUnrecognised
	}
	s.Listed = true
}

func (s *step) rescued() {
	s.Rescue = Rescue{NeededAt: s.now}
	s.effects |= Store | ReportUnrecognised
	if s.Secret != nil {
		s.opened(Event{Kind: OpenedByRescue, Secret: s.Secret})
	}
	// A backend that only answered wrongly soon opens the header itself, which ends the rescue.
	s.dueIn(RetryAfter)
}

func (s *step) used() {
	if s.Peer || !s.Rescue.IdleSince.IsZero() {
		s.effects |= Store
	}
	s.Peer = false
	if s.Retired() {
		s.RetiredAt = s.now
	}
	if s.Rescued() {
		s.Rescue.NeededAt, s.Rescue.IdleSince = s.now, time.Time{}
	}
}

// serverStarted forgets what was kept only because a running API server may have had it cached.
// One that is still needed is asked for, and so is known again.
func (s *step) serverStarted(after time.Time) {
	switch {
	case s.Retired() && after.After(s.RetiredAt):
		s.forget()
	case s.Rescued():
		if after.After(s.Rescue.NeededAt) && s.Rescue.IdleSince.IsZero() {
			s.Rescue.IdleSince = s.now
			s.effects |= Store
		}
	case s.Secret == nil && !s.RefusedSince.IsZero() && after.After(s.RefusedSince):
		s.forget()
	}
}

func (s *step) tick() {
	idle := s.Rescue.IdleSince
	switch {
	case !idle.IsZero() && s.now.Sub(idle) >= rescueLinger:
		s.forget()
	case s.Retired():
		// No one watches a retired backend, so its KEK does not stay for a whole lease.
		s.drop(0)
		s.Due = time.Time{}
	case s.Reach.Live != Up || s.Reach.Locked:
		s.postpone()
	case s.Rescue.Wanted:
		s.Rescue.Wanted = false
		s.effects |= Rewrap
		s.dueIn(confirmAfter)
	default:
		s.effects |= Ask
		s.dueIn(RetryAfter)
	}
}
