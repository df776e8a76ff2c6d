// Package readpath opens stored data through backends. The daemon and
// kms-gatewayctl both read this way, so what one opens, the other does.
package readpath

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// ErrSlotReplay stops the direct and legacy paths from extracting or planting a KEK.
var ErrSlotReplay = errors.New("the data is an envelope's slot, which the direct and legacy paths never handle")

// Reader is a backend's part in reading.
type Reader struct {
	*breaker.Backend
	// ID tells the readers of a Path apart.
	ID       string
	Type     string
	WrapOnly bool
	// Legacy offers it what is not an envelope.
	Legacy bool
	// Key is what it wraps with at present, if that is known.
	Key backends.Key
	// Bar, if set, says why a [backends.Wide] must leave a key that it does not name alone, or is nil.
	Bar func(key string) error
}

func (r Reader) home() backends.Backend { return r.Locations()[0].Backend() }

// Names reports whether the reader's settings name a key, as [Opened.Key] spells it.
func (r Reader) Names(key string) bool {
	if wide, ok := r.home().(backends.Wide); ok {
		return wide.Names(key)
	}
	return r.home().Info().Key == key
}

func (r Reader) barred(key string) error {
	if _, wide := r.home().(backends.Wide); !wide || r.Bar == nil || r.Names(key) {
		return nil
	}
	return r.Bar(key)
}

func (r Reader) reaches(slot envelope.Slot) bool {
	return !r.WrapOnly && slot.Type == r.Type && r.home().Holds(slot.Key)
}

// Holds reports, without a call, whether the reader may be able to open slot.
func (r Reader) Holds(slot envelope.Slot) bool {
	return r.reaches(slot) && r.barred(slot.Key.Name) == nil
}

// OpenSlot returns header's KEK through the slot at index.
func (r Reader) OpenSlot(ctx context.Context, header *envelope.Header, index int) (*envelope.Key, error) {
	return breaker.Do(ctx, "unwrap", breaker.Call[*envelope.Key]{Backend: r.Backend, Run: SlotOpener(header, index)})
}

// SlotOpener returns one attempt to open a slot. The header's MAC judges the answer.
func SlotOpener(header *envelope.Header, index int) func(context.Context, backends.Backend) (*envelope.Key, error) {
	slot := header.Slots[index]
	return func(ctx context.Context, at backends.Backend) (*envelope.Key, error) {
		out, err := at.Unwrap(ctx, slot.Wrapped)
		if err != nil {
			return nil, err
		}
		defer clear(out.Plaintext)
		key, err := header.Unlock(slot.Type, out.Plaintext)
		if err != nil {
			return nil, badRequest(err)
		}
		return key, nil
	}
}

// Opened is what a Path has opened, and how.
type Opened struct {
	By Reader
	// KEK is that of a header.
	KEK *envelope.Key
	// Plaintext and Key, the name of its key, are those of data that is no envelope.
	Plaintext []byte
	Key       string
}

// Path is the readers of a keyring, in order of preference.
type Path []Reader

// Has reports whether some reader has the ID of r.
func (p Path) Has(r Reader) bool {
	return slices.ContainsFunc(p, func(other Reader) bool { return other.ID == r.ID })
}

// Holders returns the readers that may be able to open one of slots.
func (p Path) Holders(slots []envelope.Slot) Path {
	return slices.DeleteFunc(slices.Clone(p), func(r Reader) bool { return !slices.ContainsFunc(slots, r.Holds) })
}

// OpenHeader opens header through the first slot that opens.
func (p Path) OpenHeader(ctx context.Context, header *envelope.Header) (Opened, error) {
	// A reader may hold several slots, as an alias or a namesake does. Those
	// that its present key wrapped come before all others.
	var likely, others []breaker.Call[Opened]
	for _, r := range p {
		for i, slot := range header.Slots {
			rotated := r.Key.Name == slot.Key.Name && r.Key.Version != slot.Key.Version
			switch {
			case !r.Holds(slot):
			case r.Key.Name == "", r.Key == slot.Key, rotated:
				likely = append(likely, r.slotCall(header, i))
			default:
				others = append(others, r.slotCall(header, i))
			}
		}
	}
	if len(likely)+len(others) == 0 {
		return Opened{}, badRequest(p.noHolder(header))
	}
	return breaker.Do(ctx, "unwrap", append(likely, others...)...)
}

func (r Reader) slotCall(header *envelope.Header, index int) breaker.Call[Opened] {
	open := func(ctx context.Context, at backends.Backend) (Opened, error) {
		key, err := SlotOpener(header, index)(ctx, at)
		return Opened{By: r, KEK: key}, err
	}
	return breaker.Call[Opened]{Backend: r.Backend, Run: open}
}

func (p Path) noHolder(header *envelope.Header) error {
	var keys []string
	for _, slot := range header.Slots {
		for _, r := range p {
			if err := r.barred(slot.Key.Name); err != nil && r.reaches(slot) {
				return err
			}
		}
		keys = append(keys, fmt.Sprintf("%.20q key %.200q", slot.Type, slot.Key.Name))
	}
	return errors.New("no configured backend holds the data's key; add one of these as decryptOnly: " +
		strings.Join(keys, ", "))
}

// OpenLegacy opens data in the direct format, or another plugin's.
func (p Path) OpenLegacy(ctx context.Context, stored backends.Stored) (Opened, error) {
	var calls []breaker.Call[Opened]
	for _, r := range p {
		if r.Legacy {
			calls = append(calls, p.legacyCall(r, stored))
		}
	}
	if len(calls) == 0 {
		return Opened{}, badRequest(errors.New("the ciphertext is not an envelope and no backend has legacy: true; " +
			"add the key that wrote it as a decryptOnly backend"))
	}
	return breaker.Do(ctx, "unwrap", calls...)
}

func (p Path) legacyCall(r Reader, stored backends.Stored) breaker.Call[Opened] {
	open := func(ctx context.Context, at backends.Backend) (Opened, error) {
		plaintext, key, err := unwrapLegacy(ctx, at, stored)
		if err != nil {
			return Opened{}, err
		}
		err = r.barred(key)
		if p.IsSlot(plaintext) {
			err = ErrSlotReplay
		}
		if err != nil {
			clear(plaintext)
			return Opened{}, badRequest(err)
		}
		return Opened{By: r, Plaintext: plaintext, Key: key}, nil
	}
	return breaker.Call[Opened]{Backend: r.Backend, Run: open}
}

func unwrapLegacy(ctx context.Context, at backends.Backend, stored backends.Stored) ([]byte, string, error) {
	switch reader := at.(type) {
	case backends.Wide:
		return reader.UnwrapAny(ctx, stored)
	case backends.LegacyReader:
		plaintext, err := reader.UnwrapLegacy(ctx, stored)
		return plaintext, at.Info().Key, err
	}
	return nil, "", badRequest(errors.New("it reads no other plugin's data"))
}

// IsSlot reports whether plaintext is what some reader wraps into a slot. It
// need not be the reader at hand: a plugin may front another one's key.
func (p Path) IsSlot(plaintext []byte) bool {
	return slices.ContainsFunc(p, func(r Reader) bool { return envelope.IsPayload(r.Type, plaintext) })
}

// Revoked reports whether each backend that was asked denied access, has
// disabled the key, or has retired its version.
func Revoked(err error) bool {
	return each(err, func(err error) bool { return policy.IsRefusal(err) || backends.AsError(err).Retired })
}

// Disowned reports whether each backend that was asked said that the data is not its own.
func Disowned(err error) bool {
	return each(err, func(err error) bool {
		return backends.AsError(err).Kind == backends.BadRequest && !backends.AsError(err).Retired
	})
}

func each(err error, match func(error) bool) bool {
	if several, ok := err.(interface{ Unwrap() []error }); ok {
		return !slices.ContainsFunc(several.Unwrap(), func(err error) bool { return !each(err, match) })
	}
	return err != nil && match(err)
}

// Label names a slot's key as TYPE:NAME. A fingerprint is added only if the key
// has no versions, since it may change with each.
func Label(slot envelope.Slot) string {
	label := slot.Type + ":" + slot.Key.Name
	if slot.Key.Fingerprint != "" && slot.Key.Version == "" {
		label += "@" + slot.Key.Fingerprint
	}
	return label
}

func badRequest(err error) error { return &backends.Error{Kind: backends.BadRequest, Err: err} }

// Names reports whether the settings of some reader name a key.
func (p Path) Names(key string) bool {
	return slices.ContainsFunc(p, func(r Reader) bool { return r.Names(key) })
}
