package audit

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

const pluginType = "plugin"

var (
	errOnlyKey       = errors.New("no other key protects it")
	errMayBeUnder    = errors.New("it may be under that key; give --encryption-config to settle its name")
	errOnlyEscrow    = errors.New("only its escrow slot would be left, which no gateway opens")
	errNotConfigured = errors.New("no backend that stays holds it")
	errUnattributed  = errors.New("it does not name its key; give --config to prove that another key opens it")
	errUnproven      = errors.New("it does not name its key, and no backend that stays is proven to hold that key")
)

// losesStatic reads a value of aescbc, aesgcm or secretbox with those of the keys that stay.
func (r *removal) losesStatic(ctx context.Context, keys []unlock.StaticKey, etcdKey string, v stored.Value) error {
	kept := slices.DeleteFunc(slices.Clone(keys), func(key unlock.StaticKey) bool {
		return r.named(staticSlot(key.Provider, key.Name))
	})
	if len(kept) == len(keys) {
		return nil
	}
	if _, err := openStatic(ctx, kept, etcdKey, v); err != nil {
		return errOnlyKey
	}
	return nil
}

// losesUnopened sees and judges such a value if no key has settled its key's name, so every reading of that counts.
func (r *removal) losesUnopened(v stored.Value) error {
	var possible []envelope.Slot
	for _, name := range v.KeyNames() {
		possible = append(possible, staticSlot(v.Provider, name))
	}
	r.see(possible...)
	switch {
	case !slices.ContainsFunc(possible, r.named):
		return nil
	case len(possible) > 1:
		return errMayBeUnder
	}
	return errOnlyKey
}

// loses says why a KMS value would be lost, or returns nil. Only the reached backends can save it.
func (r *removal) loses(ctx context.Context, reached []*unlock.Backend, etcdKey string, v stored.Value) error {
	var kept []*unlock.Backend
	for _, b := range reached {
		kept = append(kept, r.left[b]...)
	}
	slots := v.Slots()
	switch {
	case v.Header != nil:
		return r.losesEnvelope(ctx, kept, v)
	case len(slots) > 0 && r.takes(slots[0]):
		return errOnlyKey
	case r.configured():
		return r.losesLegacy(ctx, kept, etcdKey, v)
	case len(slots) == 0:
		return errUnattributed
	}
	return nil
}

func (r *removal) configured() bool { return len(r.left) > 0 }

// takes reports whether the removal may take the slot's key, going by names.
func (r *removal) takes(slot envelope.Slot) bool {
	return r.named(slot) || slices.ContainsFunc(r.gone, func(b *unlock.Backend) bool { return b.Holds(slot) })
}

func foreign(err error) bool { return err != nil && backends.AsError(err).Kind == backends.BadRequest }

func (r *removal) losesEnvelope(ctx context.Context, kept []*unlock.Backend, v stored.Value) error {
	lost, hasEscrow := errOnlyKey, false
	for i, slot := range v.Header.Slots {
		switch {
		case r.takesStored(ctx, v, i):
		case slot.Type == escrow.Type:
			hasEscrow = true
		case !r.configured():
			return nil // It is not known to be lost. The verdict is unknown.
		default:
			_, err := openSlot(ctx, kept, v, i)
			if err == nil {
				return nil
			}
			lost = fmt.Errorf("its slot of %s does not open: %w", readpath.Label(slot), err)
		}
	}
	if hasEscrow && errors.Is(lost, errOnlyKey) {
		return errOnlyEscrow
	}
	return lost
}

// losesLegacy looks for a backend that stays, opens the value, and does not do
// so with a key that goes.
func (r *removal) losesLegacy(ctx context.Context, kept []*unlock.Backend, etcdKey string, v stored.Value) error {
	for _, b := range kept {
		if _, err := b.Open(ctx, etcdKey, v); err != nil {
			continue
		}
		if b.Type != stored.DirectType {
			if !r.goneMayOpen(ctx, b.Type, v) {
				return nil
			}
			continue
		}
		if len(v.Slots()) > 0 {
			return nil // It names a key that stays.
		}
		key, err := b.Owns(ctx, v)
		if err == nil && stored.KeyInARN(key.Name) != "" && !r.takes(slotOf(b.Type, key.Name)) {
			return nil
		}
	}
	return errUnproven
}

// goneMayOpen catches one key that is configured twice, under other spellings.
func (r *removal) goneMayOpen(ctx context.Context, keyType string, v stored.Value) bool {
	return slices.ContainsFunc(r.gone, func(b *unlock.Backend) bool {
		if b.Type != keyType && !b.Legacy {
			return false
		}
		_, err := b.OpenLegacy(ctx, v)
		return err == nil || (b.Type == keyType && !foreign(err))
	})
}

// takesSlot is takes, but tells namesakes apart. A fingerprint says that names
// of this type are not unique, so the slot is another key's if every backend
// that goes finds it foreign. Without one, that proves nothing: the same key
// refuses a slot of another encryption context.
func (r *removal) takesSlot(slot envelope.Slot, open func(*unlock.Backend) error) bool {
	if r.named(slot) || slot.Key.Fingerprint == "" {
		return r.takes(slot)
	}
	return slices.ContainsFunc(r.gone, func(b *unlock.Backend) bool { return b.Holds(slot) && !foreign(open(b)) })
}

// takesStored is takesSlot for the slot of v at index.
func (r *removal) takesStored(ctx context.Context, v stored.Value, index int) bool {
	return r.takesSlot(v.Slots()[index], func(b *unlock.Backend) error {
		_, err := b.OpenSlot(ctx, v, index)
		return err
	})
}

// touches reports whether a KMS value may be under a key that goes.
func (r *removal) touches(ctx context.Context, v stored.Value) bool {
	for i, slot := range v.Slots() {
		if slices.Contains(r.names, regionOf(slot.Key.Name)) || r.takesStored(ctx, v, i) {
			return true
		}
	}
	return len(v.Slots()) == 0
}
