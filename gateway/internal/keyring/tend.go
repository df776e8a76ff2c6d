package keyring

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// asksAtOnce is for work in the background, whose rate each backend sets.
const asksAtOnce = 8

// tendRows gives each row its Tick, and carries out the effects that need a backend.
func (k *Keyring) tendRows(ctx context.Context) {
	for ctx.Err() == nil {
		due, next := k.dueRows()
		var errands errgroup.Group
		errands.SetLimit(asksAtOnce)
		for _, e := range due {
			k.mu.Lock()
			effects := k.tell(e, table.Event{Kind: table.Tick})
			k.mu.Unlock()
			if effects.Has(table.Ask|table.Rewrap) && ctx.Err() == nil {
				errands.Go(func() error {
					k.runErrand(ctx, e, effects)
					return nil
				})
			}
		}
		_ = errands.Wait() // None returns an error.
		if len(due) == 0 {
			// Each look reads the whole table, so rows that are due within a second share one.
			k.rowsWake.Wait(ctx, max(time.Until(next), time.Second))
		}
	}
}

// dueRows returns the rows to tend now, the most recently used first, and when the next of the others is due.
func (k *Keyring) dueRows() (due []*entry, next time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	k.nextDue = now.Add(idle)
	due = k.byRecentUse(func(e *entry) bool {
		at := e.row.Load().Due
		if at.After(now) && at.Before(k.nextDue) {
			k.nextDue = at
		}
		return !at.IsZero() && !at.After(now)
	})
	return due, k.nextDue
}

func (k *Keyring) runErrand(ctx context.Context, e *entry, effects table.Effects) {
	s := k.snapshot.Load()
	callCtx, cancel := context.WithTimeout(ctx, 5*s.AttemptTimeout)
	defer cancel()
	if effects.Has(table.Rewrap) {
		k.rescue(callCtx, s, e)
		return
	}
	k.mu.Lock()
	q := e.question()
	k.mu.Unlock()
	a := q.ask(breaker.InBackground(callCtx), s.live)
	clear(a.Plaintext)
	if ctx.Err() != nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.hear(e, a).Has(table.List) {
		k.unreadable.note(q.item(), keyName(q.slots()), a.err)
	}
}

// rescue wraps a KEK that its backends disown under today's writers.
func (k *Keyring) rescue(ctx context.Context, s *snapshot, e *entry) {
	secret := e.row.Load().Secret
	if secret == nil {
		return
	}
	header, openers, err := s.wrapAnew(ctx, envelope.KEKOf(*secret), e.header())
	if err != nil {
		k.Log.Error("cannot yet rescue a KEK that no backend recognises", "error", err)
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	// It may have been revoked meanwhile.
	if e.group == nil || e.row.Load().Secret == nil {
		return
	}
	k.tell(e, table.Event{Kind: table.Rescued})
	e.rescue = header
	k.join(e, header.Slots)
	maps.Copy(e.group.openers, openers)
	k.unreadable.opened(headerItem(e.id))
}

// wrapAnew returns another header for kek. It fails unless each writer that may hold a slot of the
// disowned one works, since only then is its word on that slot worth anything.
func (l lineup) wrapAnew(
	ctx context.Context, kek envelope.KEK, disowned *envelope.Header,
) (_ *envelope.Header, openers map[string]bool, _ error) {
	openers = map[string]bool{}
	var slots []envelope.Slot
	var failures []error
	for _, t := range tryAll(ctx, l.those(member.writes), kek.Payload) {
		switch {
		case t.err == nil && t.backend.escrow:
			slots = append(slots, t.slot)
		case t.err == nil:
			slots, openers[t.id()] = append(slots, t.slot), true
		case slices.ContainsFunc(disowned.Slots, t.reader().Holds):
			return nil, nil, fmt.Errorf("backend %s: %w", t.Name, t.err)
		default:
			failures = append(failures, fmt.Errorf("backend %s: %w", t.Name, t.err))
		}
	}
	if len(openers) == 0 {
		return nil, nil, errors.Join(failures...)
	}
	key, err := kek.Bind(disowned.KeyID, slots)
	if err != nil {
		return nil, nil, err
	}
	return key.Header, openers, nil
}
