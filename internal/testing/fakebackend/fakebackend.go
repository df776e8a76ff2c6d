// Package fakebackend is an in-memory backend that fails on cue. It does no
// I/O, so it also works under a simulated clock.
package fakebackend

import (
	"bytes"
	"context"
	"crypto/cipher"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// Key is key material that several Backends, as on several nodes, can share.
type Key struct {
	name     string
	mu       sync.Mutex
	versions []cipher.AEAD
}

// NewKey returns a key at version 1.
func NewKey(name string) *Key {
	k := &Key{name: name}
	k.Rotate()
	return k
}

// Rotate adds a version. Older ones keep opening.
func (k *Key) Rotate() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.versions = append(k.versions, standin.NewAEAD())
}

// Recreate replaces the material while the key's name and version stay.
func (k *Key) Recreate() {
	fresh := standin.NewAEAD()
	k.mu.Lock()
	defer k.mu.Unlock()
	for i := range k.versions {
		k.versions[i] = fresh
	}
}

func (k *Key) snapshot() []cipher.AEAD {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.versions)
}

// Backend reaches a Key. Its fields are set before use.
type Backend struct {
	Key      *Key
	Type     string
	Location string
	WrapOnly bool
	Others   []backends.Backend
	// Lie makes Unwrap return a changed plaintext.
	Lie atomic.Bool

	Wraps, Unwraps, Refreshes atomic.Int64
	fault                     atomic.Pointer[Fault]
}

// New returns a healthy backend of type "fake".
func New(key *Key) *Backend { return &Backend{Key: key, Type: "fake"} }

// Set installs a fault, or clears it if f is nil.
func (b *Backend) Set(f Fault) { b.fault.Store(&f) }

func (b *Backend) enter(ctx context.Context, operation string, count *atomic.Int64) error {
	count.Add(1)
	if f := b.fault.Load(); f != nil && *f != nil {
		return (*f)(ctx, operation)
	}
	if err := ctx.Err(); err != nil {
		return &backends.Error{Err: err}
	}
	return nil
}

// Info implements backends.Backend.
func (b *Backend) Info() backends.Info {
	return backends.Info{Type: b.Type, Key: b.Key.name, Location: b.Location, WrapOnly: b.WrapOnly}
}

// Holds implements backends.Backend.
func (b *Backend) Holds(key backends.Key) bool { return key.Name == b.Key.name }

// Replicas implements backends.Replicated.
func (b *Backend) Replicas() []backends.Backend { return b.Others }

// Refresh implements backends.Backend.
func (b *Backend) Refresh(ctx context.Context) error { return b.enter(ctx, "refresh", &b.Refreshes) }

// Close implements backends.Backend.
func (b *Backend) Close() error { return nil }

// Wrap implements backends.Backend.
func (b *Backend) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	if err := b.enter(ctx, "wrap", &b.Wraps); err != nil {
		return backends.Wrapped{}, err
	}
	versions := b.Key.snapshot()
	return backends.Wrapped{
		Key:        backends.Key{Name: b.Key.name, Version: strconv.Itoa(len(versions))},
		Ciphertext: versions[len(versions)-1].Seal(nil, nil, plaintext, nil),
	}, nil
}

// Unwrap implements backends.Backend.
func (b *Backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	if err := b.enter(ctx, "unwrap", &b.Unwraps); err != nil {
		return backends.Unwrapped{}, err
	}
	for _, aead := range b.Key.snapshot() {
		if plaintext, err := aead.Open(nil, nil, wrapped.Ciphertext, nil); err == nil {
			if b.Lie.Load() {
				plaintext[len(plaintext)-1] ^= 1
			}
			return backends.Unwrapped{Plaintext: plaintext}, nil
		}
	}
	return backends.Unwrapped{}, &backends.Error{
		Kind: backends.BadRequest,
		Err:  errors.New("foreign or damaged ciphertext"),
	}
}

// DirectCiphertext implements backends.DirectWriter.
func (*Backend) DirectCiphertext(wrapped backends.Wrapped) []byte {
	return append([]byte("1"), wrapped.Ciphertext...)
}

// UnwrapLegacy reads the direct format.
func (b *Backend) UnwrapLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	out, err := b.Unwrap(ctx, backends.Wrapped{Ciphertext: bytes.TrimPrefix(stored.Ciphertext, []byte("1"))})
	return out.Plaintext, err
}
