package table

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// TestNoOrderOfEventsBreaksARule tells a row of any event at any time, and then lets its faults end.
func TestNoOrderOfEventsBreaksARule(t *testing.T) {
	for seed := range uint64(2000) {
		h := history{t: t, seed: seed, now: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)}
		dice := rand.New(rand.NewPCG(seed, 0))
		h.tell(Event{Kind: Reached, Reach: Reach{Live: Up, Lease: lease}})
		for range 60 {
			h.now = h.now.Add([]time.Duration{0, time.Second, time.Minute, time.Hour, 13 * time.Hour}[dice.IntN(5)])
			event := Event{Kind: Kind(dice.IntN(int(Tick) + 1)), Secret: new(envelope.Secret), At: h.now}
			event.Reach = Reach{
				Live: Access(
					min(dice.IntN(6), int(Up)),
				),
				Retired: dice.IntN(4) == 0,
				Locked:  dice.IntN(8) == 0,
				Lease:   lease,
			}
			if forgotten := h.tell(event).Has(Forget); forgotten {
				h.row, _ = Next(Row{}, Event{Kind: Reached, Reach: h.row.Reach}, h.now)
			}
		}
		h.wantRecovery()
	}
}

type history struct {
	t      *testing.T
	seed   uint64
	now    time.Time
	row    Row
	cached bool
}

func (h *history) tell(event Event) Effects {
	before := h.row
	row, effects := Next(before, event, h.now)
	h.row = row
	h.cached = (h.cached || effects.Has(Cache) || event.Kind == Recalled) && !effects.Has(Uncache)
	unwanted := before.Retired() || !before.RefusedSince.IsZero() || !before.Rescue.IdleSince.IsZero()
	dropped := before.Secret != nil && row.Secret == nil
	mayDrop := row.Reach.Locked || row.Reach.Live <= Refusing || event.Kind == Revoked ||
		!h.now.Before(row.LeaseEnds()) || row.Retired() || effects.Has(Forget)
	for rule, broken := range map[string]bool{
		"no KEK is in memory under a lock":                row.Reach.Locked && row.Secret != nil,
		"the key cache holds no KEK that has been let go": h.cached && row.Secret == nil,
		"a KEK leaves memory only for a cause":            dropped && !mayDrop,
		"a header that may open is not forgotten":         effects.Has(Forget) && !unwanted,
		"a rescue ends only when it is not needed": before.Rescued() && event.Kind != Opened &&
			(!row.Rescued() || (effects.Has(Forget) && before.Rescue.IdleSince.IsZero() && !before.Retired())),
		"no backend is asked under a lock, or for a retired KEK": effects.Has(Ask|Rewrap) &&
			(row.Reach.Locked || row.Retired()),
	} {
		if broken {
			h.t.Fatalf("seed %d: %s\nevent %+v\nbefore %+v\nafter  %+v", h.seed, rule, event, before, row)
		}
	}
	return effects
}

// wantRecovery demands that the KEK is open again within the hour, with no call for it.
func (h *history) wantRecovery() {
	h.tell(Event{Kind: Reached, Reach: Reach{Live: Up, Lease: lease}})
	for end := h.now.Add(time.Hour); !h.row.Due.IsZero() && !h.row.Due.After(end); {
		if h.row.Due.After(h.now) {
			h.now = h.row.Due
		}
		effects := h.tell(Event{Kind: Tick})
		if effects.Has(Ask) {
			h.tell(Event{Kind: Opened, Secret: new(envelope.Secret)})
		}
		if effects.Has(Forget) || (effects.Has(Ask) && h.row.Serves(h.now)) {
			return
		}
	}
	h.t.Fatalf("seed %d: a KEK that a backend opens stays closed: %+v", h.seed, h.row)
}
