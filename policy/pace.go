package policy

import (
	"math"
	"time"
)

const (
	// leastRate is the slowest pace, in calls a second.
	leastRate = 10
	// A window of answers ends with fullWindow of them, or with leastWindow if they come slowly.
	// It lasts burstTime more, so that a burst is judged as a whole.
	fullWindow, burstTime        = 20, 100 * time.Millisecond
	leastWindow, leastWindowTime = 5, time.Second
	// fairLoss is the share of throttled calls with which a client finds the edge of a quota.
	fairLoss = 0.2
	// A loss of stubbornLoss over enoughAnswers, each after a cut, is not ours to cure. If it then
	// rises by ownLoss, it was ours after all.
	stubbornLoss, ownLoss, enoughAnswers = 0.35, 0.15, 60
	// Calm is how long a service is remembered to have throttled.
	Calm = 10 * time.Second
)

// Pace is the rate at which a key service is called. It falls when calls are throttled, and
// climbs when they succeed. The zero value sets no limit.
//
// A quota that others have used up throttles a share of calls however few they are. Slowing down
// would then only starve the control plane, so a loss that does not answer to cuts is put up with.
type Pace struct {
	// Window changes with the rate. Only a call that was sent in it says anything about that rate.
	Window int
	// ThrottledAt is when the latest call was throttled.
	ThrottledAt time.Time

	rate float64
	// window has the answers from began to ends, and trial those that show whether the loss is ours.
	window, trial tally
	began, ends   time.Time
	// shut says that the latest window had no success, and cut that it had a loss which lowered the rate.
	shut, cut bool
	// endured is the loss that is put up with, until heldUntil. Until then no new trial begins.
	endured   float64
	heldUntil time.Time
}

type tally struct{ answers, throttled int }

func (t tally) loss() float64 { return float64(t.throttled) / float64(t.answers) }

func (t tally) plus(o tally) tally { return tally{t.answers + o.answers, t.throttled + o.throttled} }

// Rate returns the calls a second that may be sent. It is infinite while there is no limit.
func (p Pace) Rate(now time.Time) float64 {
	if p.rate == 0 || now.Sub(p.ThrottledAt) >= Calm {
		return math.Inf(1)
	}
	return p.rate
}

// After returns the pace that follows the answer to a call that was sent in window.
func (p Pace) After(window int, throttled bool, now time.Time) Pace {
	calm := now.Sub(p.ThrottledAt) >= Calm
	switch {
	case calm && !throttled:
		return p
	case calm, p.shut && !throttled && window == p.Window:
		p = Pace{Window: p.Window, ThrottledAt: p.ThrottledAt, began: now}
	}
	if throttled {
		p.ThrottledAt = now
	}
	if window != p.Window {
		return p
	}
	p.window.answers++
	if throttled {
		p.window.throttled++
	}
	answers, lasted := p.window.answers, now.Sub(p.began)
	if p.ends.IsZero() && (answers >= fullWindow || (answers >= leastWindow && lasted >= leastWindowTime)) {
		p.ends = now.Add(burstTime)
	}
	if !p.ends.IsZero() && !now.Before(p.ends) {
		p.judgeLoss(now)
		p.adjust(float64(answers)/lasted.Seconds(), p.Endured(now))
		p.Window, p.began, p.ends, p.window = p.Window+1, now, time.Time{}, tally{}
	}
	return p
}

// Endured returns the share of throttled calls that no lower rate has cured, or 0.
func (p Pace) Endured(now time.Time) float64 {
	if now.Before(p.heldUntil) {
		return p.endured
	}
	return 0
}

// judgeLoss decides, at the end of a window, whether the loss is put up with.
func (p *Pace) judgeLoss(now time.Time) {
	held := now.Before(p.heldUntil)
	if !held && p.endured > 0 {
		p.endured, p.trial = 0, tally{}
	}
	if p.endured == 0 && (held || !p.cut || p.window.loss() == 1) {
		p.trial = tally{}
		return
	}
	p.trial = p.trial.plus(p.window)
	switch {
	case p.trial.answers < enoughAnswers:
	case p.endured == 0 && p.trial.loss() >= stubbornLoss:
		p.rate, p.endured, p.heldUntil, p.trial = 0, p.trial.loss(), now.Add(Calm), tally{}
	case p.endured > 0 && p.trial.loss() > p.endured+ownLoss:
		p.endured, p.heldUntil = 0, now.Add(Calm/4)
	}
}

// adjust sets the rate from what was sent in a window, in calls a second.
func (p *Pace) adjust(sent, endured float64) {
	loss := p.window.loss()
	p.shut, p.cut = loss == 1, loss == 1 || loss > fairLoss+endured
	switch {
	case p.rate == 0 && sent < leastRate && !p.shut:
		// So few calls are not the cause, and a limit would only hold up the next burst.
	case p.cut && (endured == 0 || p.shut):
		p.rate = max(leastRate, sent*(1-loss)*(1+fairLoss/2))
	case loss > 0:
		p.rate *= 1 + max(fairLoss-loss, 0)/2
	default:
		p.rate *= 1.5
	}
}
