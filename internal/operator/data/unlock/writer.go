package unlock

import (
	"context"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// Writes reports whether the gateway wraps new keys with the backend.
func (b *Backend) Writes() bool { return !b.decryptOnly }

// Keyrings counts the keyrings of the config.
func (k *Keys) Keyrings() int { return len(k.rings) }

// Specimen returns a slot such as the backend would write now. It wraps one zero byte.
func (b *Backend) Specimen(ctx context.Context) (envelope.Slot, error) {
	return b.specimen.get(struct{}{}, func() (envelope.Slot, error) {
		call := breaker.Call[backends.Wrapped]{Backend: b.reader.Backend, Run: wrapSpecimen}
		wrapped, err := ask(ctx, b, func(ctx context.Context) (backends.Wrapped, error) {
			return breaker.Do(ctx, "wrap", call)
		})
		return envelope.Slot{Type: b.Type, Wrapped: wrapped}, err
	})
}

// TryUnwrap returns nil if the backend opens wrapped.
func (b *Backend) TryUnwrap(ctx context.Context, wrapped backends.Wrapped) error {
	unwrap := func(ctx context.Context, at backends.Backend) (backends.Unwrapped, error) {
		return at.Unwrap(ctx, wrapped)
	}
	out, err := ask(ctx, b, func(ctx context.Context) (backends.Unwrapped, error) {
		return breaker.Do(ctx, "unwrap", breaker.Call[backends.Unwrapped]{Backend: b.reader.Backend, Run: unwrap})
	})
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
	locations := b.reader.Locations()
	if len(locations) == 1 {
		return []*Backend{b}
	}
	for _, l := range locations {
		var only backends.Backend = struct{ backends.Backend }{l.Backend()}
		if legacy, ok := l.Backend().(backends.LegacyReader); ok {
			only = withoutReplicas{l.Backend(), legacy}
		}
		member := policy.Member{Name: b.Name, Backend: only, Legacy: b.Legacy, DecryptOnly: b.decryptOnly}
		places = append(places, newRing(member)...)
	}
	return places
}

// StaticWriters returns the keys of aescbc, aesgcm and secretbox that come first in an entry, and so encrypt.
func (k *Keys) StaticWriters() (writers []StaticKey) {
	if k.Encryption == nil {
		return nil
	}
	for _, r := range k.Encryption.Resources {
		provider, keys := staticKeys(r.Providers[0])
		if len(keys) > 0 {
			writers = append(writers, StaticKey{Provider: provider, Name: keys[0].Name})
		}
	}
	return writers
}
