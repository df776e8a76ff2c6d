package unlock

import (
	"context"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Keyrings counts the keyrings of the config.
func (k *Keys) Keyrings() int { return len(k.rings) }

// Specimen returns a slot such as the backend would write now. It wraps one zero byte.
func (b *Backend) Specimen(ctx context.Context) (envelope.Slot, error) {
	return b.specimen.Get(struct{}{}, func() (envelope.Slot, error) {
		wrapped, err := askFor(ctx, b, "wrap", wrapSpecimen)
		return envelope.Slot{Type: b.Type, Wrapped: wrapped}, err
	})
}

// TryUnwrap returns nil if the backend opens wrapped.
func (b *Backend) TryUnwrap(ctx context.Context, wrapped backends.Wrapped) error {
	unwrap := func(ctx context.Context, at backends.Backend) (backends.Unwrapped, error) {
		return at.Unwrap(ctx, wrapped)
	}
	out, err := askFor(ctx, b, "unwrap", unwrap)
	clear(out.Plaintext)
	return err
}

// withoutReplicas hides a backend's replicas, so that no call fails over to them.
type withoutReplicas struct {
	backends.Backend
	backends.LegacyReader
}

// Places returns a Backend for each location of the key, which asks only there. They stay b's to close.
func (b *Backend) Places() (places []*Backend) {
	locations := b.calls.Locations()
	if len(locations) == 1 {
		return []*Backend{b}
	}
	for _, l := range locations {
		var only backends.Backend = struct{ backends.Backend }{l.Backend()}
		if legacy, ok := l.Backend().(backends.LegacyReader); ok {
			only = withoutReplicas{l.Backend(), legacy}
		}
		member := policy.Member{Name: b.Name, Backend: only, Legacy: b.Legacy, DecryptOnly: !b.Writes}
		places = append(places, newRing(member)...)
	}
	return places
}
