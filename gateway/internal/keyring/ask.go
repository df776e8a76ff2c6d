package keyring

import (
	"cmp"
	"context"
	"slices"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// question is something that backends can be asked to open: a header, or data that is no envelope.
type question struct {
	header *envelope.Header
	// rescue is the gateway's own copy of header's KEK, if it has one.
	rescue *envelope.Header
	stored backends.Stored
	// specimen is set if stored is from the table.
	specimen *store.Specimen
}

// answer is what came of a question. event is what that means for its row.
type answer struct {
	readpath.Opened
	err   error
	event table.Kind
}

// question needs Keyring.mu.
func (e *entry) question() question {
	if e.specimen != nil {
		return specimenQuestion(e.specimen)
	}
	return question{header: e.header(), rescue: e.rescue}
}

func specimenQuestion(s *store.Specimen) question {
	stored := backends.Stored{V1: s.V1, Ciphertext: s.Ciphertext, KeyID: s.KeyID, Annotations: s.Annotations}
	return question{stored: stored, specimen: s}
}

// slots names the keys of q, as well as that can be done without an answer.
func (q question) slots() []envelope.Slot {
	switch {
	case q.header != nil:
		return q.header.Slots
	case q.specimen != nil:
		return specimenSlots(*q.specimen)
	}
	return specimenSlots(store.Specimen{Type: "legacy", Key: cmp.Or(q.stored.KeyID, "(KMS v1 names no key)")})
}

func (q question) item() item {
	if q.header != nil {
		return headerItem(string(q.header.Bytes()))
	}
	return storedItem(q.stored)
}

// ask puts q to the backends of one path.
func (q question) ask(ctx context.Context, path readpath.Path) answer {
	a := answer{event: table.Opened}
	if q.header == nil {
		a.Opened, a.err = path.OpenLegacy(ctx, q.stored)
	} else {
		a.Opened, a.err = path.OpenHeader(ctx, q.header)
	}
	if a.err != nil && q.rescue != nil {
		a.event = table.OpenedByRescue
		a.Opened, a.err = path.OpenHeader(ctx, q.rescue)
		if a.err == nil {
			a.KEK, a.err = q.header.Restore(a.KEK.Secret())
		}
	}
	switch {
	case a.err == nil:
	case backends.AsError(a.err).Kind == backends.Outage:
		a.event = table.Unanswered
	case readpath.Revoked(a.err):
		a.event = table.Revoked
	case readpath.Disowned(a.err):
		a.event = table.Disowned
	default:
		a.event = table.Refused
	}
	return a
}

// askForCaller is ask for data that a caller needs, which a retired backend may still open.
func (q question) askForCaller(ctx context.Context, p paths) answer {
	live := q.ask(ctx, p.live)
	if live.err == nil || len(p.retired) == 0 {
		return live
	}
	retired := q.ask(ctx, p.retired)
	switch {
	case retired.err == nil:
		retired.event = table.OpenedByRetired
		return retired
	case live.event == table.Disowned && retired.event != table.Disowned:
		return retired
	}
	return live
}

// hear tells e's row of an answer. k.mu is held.
func (k *Keyring) hear(e *entry, a answer) table.Effects {
	event := table.Event{Kind: a.event}
	if a.KEK != nil {
		event.Secret = new(a.KEK.Secret())
	}
	if a.event == table.Opened && e != nil && e.rescue != nil && e.group != nil {
		e.rescue = nil
		k.join(e, e.header().Slots)
	}
	effects := k.tell(e, event)
	if a.err != nil || e.group == nil {
		return effects
	}
	e.group.openers[a.By.ID] = true
	if e.specimen != nil {
		k.unreadable.opened(specimenQuestion(e.specimen).item())
	} else {
		k.unreadable.opened(headerItem(e.id))
	}
	if a.event == table.OpenedByRetired {
		k.noteNeeded(a.By)
	}
	return effects
}

// noteNeeded raises the alarm for a retired backend that has opened data. k.mu is held.
func (k *Keyring) noteNeeded(by readpath.Reader) {
	for _, m := range k.members {
		if m.Retired && m.id() == by.ID && !slices.Contains(k.record.Needed, m.keyLabel()) {
			k.record.Needed = append(slices.Clip(k.record.Needed), m.keyLabel())
			k.disk.recordChanged()
			k.Log.Error(neededMessage(m), "backend", m.Name)
		}
	}
}
