package audit

import (
	"context"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// judge gives the evidence on a removal that the stored objects cannot: whether the keys are known, and idle.
func (r *removal) judge(ctx context.Context, keys *unlock.Keys) (v verdict.Verdict) {
	for _, m := range r.matches() {
		if len(m.Matches) == 0 {
			v.Doubt(fmt.Sprintf("%q matches no stored or configured key, so it may be misspelt or an alias; "+
				"give a --config that lists it (decryptOnly will do), or an --encryption-config", m.Key))
		}
	}
	r.judgeStatic(keys, &v)
	r.judgeBackends(ctx, keys, &v)
	return v
}

func (r *removal) judgeStatic(keys *unlock.Keys, v *verdict.Verdict) {
	if keys.Encryption == nil && slices.ContainsFunc(r.seenSlots(), isStatic) {
		v.Doubt("the API server may still write with that key; give --encryption-config")
	}
	for _, key := range keys.Static {
		if key.Writes && r.named(staticSlot(key.Provider, key.Name)) {
			v.Refute(fmt.Sprintf("%s key %q still writes; put another key first, restart the API servers, and rewrap",
				key.Provider, key.Name))
		}
	}
}

func (r *removal) judgeBackends(ctx context.Context, keys *unlock.Keys, v *verdict.Verdict) {
	seen := slices.DeleteFunc(r.seenSlots(), isStatic)
	for _, b := range r.gone {
		seen = append(seen, slotOf(b.Type, b.Key))
	}
	switch {
	case len(seen) == 0:
	case !r.configured():
		v.Doubt("no other slot was opened, and the key may still write; give --config")
	case keys.Encryption == nil && keys.Keyrings() > 1:
		v.Doubt("a slot saves an object only in the keyring that the API server asks; give --encryption-config")
	}
	var writers, writersLeft int
	for _, b := range keys.Backends {
		if !b.Writes {
			continue
		}
		r.judgeWriter(ctx, b, seen, v)
		if !b.WrapOnly {
			writers, writersLeft = writers+1, writersLeft+len(r.left[b])
		}
	}
	if len(r.gone) == 0 && writers > 0 && writersLeft == 0 {
		v.Refute("no backend that writes is outside that region; add one, or a replica")
	}
}

// judgeWriter asks a backend for its key, since its settings may hide one that goes: behind an alias, or in a copy
// of a file. One that cannot answer is in doubt only if it may hold such a key.
func (r *removal) judgeWriter(ctx context.Context, b *unlock.Backend, going []envelope.Slot, v *verdict.Verdict) {
	writes := slices.Contains(r.gone, b)
	sameType := func(slot envelope.Slot) bool { return slot.Type == b.Type || b.Type == pluginType }
	mayHold := func(slot envelope.Slot) bool { return b.Holds(slot) || b.Type == pluginType }
	if !writes && slices.ContainsFunc(going, sameType) {
		slot, err := b.Specimen(ctx)
		if err == nil {
			writes = r.takesSlot(slot, func(gone *unlock.Backend) error { return gone.TryUnwrap(ctx, slot.Wrapped) })
		} else if r.spares(b) && slices.ContainsFunc(going, mayHold) {
			v.Doubt(fmt.Sprintf("backend %s may write with that key, and cannot be asked: %v", b.Name, err))
		}
	}
	if writes {
		v.Refute(fmt.Sprintf("backend %s still writes with that key; "+
			"make it decryptOnly on every node, and rewrap", b.Name))
	}
}
