package unlock

import (
	"context"
	"crypto/sha256"
	"errors"
	"sync/atomic"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow/private"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// Backend is a configured backend, asked once for each wrapped key.
type Backend struct {
	// Name is the label in the config file.
	Name string
	backends.Info
	// Legacy says that the gateway offers it what is not an envelope.
	Legacy bool
	// Writes says that the gateway wraps new keys with it.
	Writes bool
	// Escrow is set if it is the private half of an escrow key.
	Escrow private.Key

	// socket is where its keyring listens, if that is known.
	socket  string
	backend backends.Backend
	calls   *breaker.Backend
	// alone is its keyring's read path, with only this backend offered legacy data.
	alone readpath.Path
	// down is set once it has stopped answering. It is not asked again.
	down atomic.Pointer[error]

	keks     Memo[slotID, *envelope.Key]
	dataKeys Memo[[sha256.Size]byte, []byte]
	owners   Memo[[sha256.Size]byte, backends.Key]
	specimen Memo[struct{}, envelope.Slot]
}

type slotID struct {
	header [sha256.Size]byte
	index  int
}

// newRing returns the backends of one keyring.
func newRing(configured ...policy.Member) []*Backend {
	var ring []*Backend
	var nobodyLegacy readpath.Path
	for _, cfg := range configured {
		info := cfg.Backend.Info()
		calls := breaker.New(cfg.Backend, breaker.Options{
			Name: cfg.Name, Probed: true, Settings: policy.Settings{AttemptTimeout: attemptTimeout},
		})
		nobodyLegacy = append(nobodyLegacy, readpath.Reader{Backend: calls, Type: info.Type, WrapOnly: info.WrapOnly})
		ring = append(ring, &Backend{
			Name: cfg.Name, Info: info, Legacy: cfg.Legacy, Writes: !cfg.DecryptOnly,
			backend: cfg.Backend, calls: calls,
			keks: NewMemo[slotID, *envelope.Key](), dataKeys: NewMemo[[sha256.Size]byte, []byte](),
			owners: NewMemo[[sha256.Size]byte, backends.Key](), specimen: NewMemo[struct{}, envelope.Slot](),
		})
	}
	for i, b := range ring {
		b.alone = append(b.alone, nobodyLegacy...)
		b.alone[i].Legacy = true
	}
	return ring
}

// Holds reports, without a call, whether the slot may be under the backend's key.
func (b *Backend) Holds(slot envelope.Slot) bool {
	return slot.Type == b.Type && b.backend.Holds(slot.Key)
}

// Claims is Holds for the slot at index, except that it asks an escrow key, since a plugin can tell in no other way.
func (b *Backend) Claims(ctx context.Context, v stored.Value, index int) bool {
	if holds := b.Holds(v.Header.Slots[index]); !holds || b.Escrow == nil {
		return holds
	}
	_, err := b.OpenSlot(ctx, v, index)
	return !errors.Is(err, private.ErrOtherKey)
}

// OpenSlot returns the KEK of an envelope, through the slot at index.
func (b *Backend) OpenSlot(ctx context.Context, v stored.Value, index int) (*envelope.Key, error) {
	return b.keks.Get(slotID{v.WrappedID(), index}, func() (*envelope.Key, error) {
		if b.Escrow != nil { // A person may have to type a PIN, so there is no time limit and no second attempt.
			return readpath.SlotOpener(v.Header, index)(ctx, b.Escrow)
		}
		return askFor(ctx, b, "unwrap", readpath.SlotOpener(v.Header, index))
	})
}

// OpenLegacy returns the data key of a value that is not an envelope.
func (b *Backend) OpenLegacy(ctx context.Context, v stored.Value) ([]byte, error) {
	return b.dataKeys.Get(v.WrappedID(), func() ([]byte, error) {
		return ask(ctx, b, func(ctx context.Context) ([]byte, error) {
			opened, err := b.alone.OpenLegacy(ctx, v.Wrapped)
			return opened.Plaintext, err
		})
	})
}

// Owns proves that a direct value is under the very key that the backend wraps
// with, and returns that key. OpenLegacy cannot: it opens data of any key that
// the backend's role may use.
func (b *Backend) Owns(ctx context.Context, v stored.Value) (backends.Key, error) {
	return b.owners.Get(v.WrappedID(), func() (backends.Key, error) {
		own, err := b.Specimen(ctx)
		if err != nil {
			// This serves if Encrypt is denied, unless it is an alias or has a context.
			own.Key = backends.Key{Name: b.Key}
		}
		blob, _ := v.Direct()
		return own.Key, b.TryUnwrap(ctx, backends.Wrapped{Key: own.Key, Ciphertext: blob})
	})
}
