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
	Type     string
	WrapOnly bool
	// Legacy offers it what is not an envelope.
	Legacy bool
	// Key is what it wraps with at present, if that is known.
	Key backends.Key
}

// Holds reports, without a call, whether the reader may be able to open slot.
func (r Reader) Holds(slot envelope.Slot) bool {
	return !r.WrapOnly && slot.Type == r.Type && r.Locations()[0].Backend().Holds(slot.Key)
}

// OpenSlot returns header's KEK through the slot at index.
func (r Reader) OpenSlot(ctx context.Context, header *envelope.Header, index int) (*envelope.Key, error) {
	return breaker.Do(ctx, "unwrap", r.slotCall(header, index))
}

func (r Reader) slotCall(header *envelope.Header, index int) breaker.Call[*envelope.Key] {
	return breaker.Call[*envelope.Key]{Backend: r.Backend, Run: SlotOpener(header, index)}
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

// Path is the readers of a keyring, in order of preference.
type Path []Reader

// Holders returns the readers that may be able to open header.
func (p Path) Holders(header *envelope.Header) Path {
	return slices.DeleteFunc(slices.Clone(p), func(r Reader) bool {
		return !slices.ContainsFunc(header.Slots, r.Holds)
	})
}

// OpenHeader returns header's KEK through the first slot that opens.
func (p Path) OpenHeader(ctx context.Context, header *envelope.Header) (*envelope.Key, error) {
	// A reader may hold several slots, as an alias or a namesake does. Those
	// that its present key wrapped come before all others.
	var likely, others []breaker.Call[*envelope.Key]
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
		return nil, noHolder(header)
	}
	return breaker.Do(ctx, "unwrap", append(likely, others...)...)
}

func noHolder(header *envelope.Header) error {
	var keys []string
	for _, slot := range header.Slots {
		keys = append(keys, fmt.Sprintf("%.20q key %.200q", slot.Type, slot.Key.Name))
	}
	return badRequest(fmt.Errorf("no configured backend holds the data's key; add one of these as decryptOnly: %s",
		strings.Join(keys, ", ")))
}

// OpenLegacy returns the plaintext of data in the direct format, or of another plugin's.
func (p Path) OpenLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	open := func(ctx context.Context, at backends.Backend) ([]byte, error) {
		reader, ok := at.(backends.LegacyReader)
		if !ok {
			return nil, badRequest(errors.New("it reads no other plugin's data"))
		}
		plaintext, err := reader.UnwrapLegacy(ctx, stored)
		if p.IsSlot(plaintext) {
			clear(plaintext)
			return nil, badRequest(ErrSlotReplay)
		}
		return plaintext, err
	}
	var calls []breaker.Call[[]byte]
	for _, r := range p {
		if r.Legacy {
			calls = append(calls, breaker.Call[[]byte]{Backend: r.Backend, Run: open})
		}
	}
	if len(calls) == 0 {
		return nil, badRequest(errors.New("the ciphertext is not an envelope and no backend has legacy: true; " +
			"add the key that wrote it as a decryptOnly backend"))
	}
	return breaker.Do(ctx, "unwrap", calls...)
}

// IsSlot reports whether plaintext is what some reader wraps into a slot. It
// need not be the reader at hand: a plugin may front another one's key.
func (p Path) IsSlot(plaintext []byte) bool {
	return slices.ContainsFunc(p, func(r Reader) bool { return envelope.IsPayload(r.Type, plaintext) })
}

// Revoked reports whether each backend that was asked denied access, has
// disabled the key, or has retired its version.
func Revoked(err error) bool {
	if several, ok := err.(interface{ Unwrap() []error }); ok {
		return !slices.ContainsFunc(several.Unwrap(), func(err error) bool { return !Revoked(err) })
	}
	return policy.IsRefusal(err) || (err != nil && backends.AsError(err).Retired)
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
