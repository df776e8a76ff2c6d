// Package unlock decrypts stored values with neither a gateway nor a cluster.
package unlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// Keys opens stored values. It is safe for concurrent use.
type Keys struct {
	// Backends is in the order in which they are tried.
	Backends []*Backend
	// Static holds the keys of an EncryptionConfiguration.
	Static []StaticKey
	// Faults says which backends of the config could not be made.
	Faults []error
	// Encryption is the EncryptionConfiguration, or nil.
	Encryption *apiv1.EncryptionConfiguration
	// ConfigHash and EncryptionHash identify the files that were read.
	ConfigHash, EncryptionHash string

	rings [][]*Backend
}

// Sockets returns where a file has the API server ask for the values of one KMS provider.
func Sockets(c *apiv1.EncryptionConfiguration, api stored.Provider, name string) (sockets []string) {
	for _, kms := range encryptionfile.KMSProviders(c) {
		if kms.Name == name && (kms.APIVersion == "v2") == (api == stored.KMSv2) {
			sockets = append(sockets, encryptionfile.Socket(kms))
		}
	}
	return slices.Compact(sockets)
}

// At returns the backends of the keyrings that listen at these sockets. They stay k's to close.
func (k *Keys) At(sockets []string) *Keys {
	elsewhere := func(b *Backend) bool { return !slices.Contains(sockets, b.socket) }
	return &Keys{Backends: slices.DeleteFunc(slices.Clone(k.Backends), elsewhere)}
}

// Close closes the backends.
func (k *Keys) Close() {
	for _, b := range k.Backends {
		_ = b.backend.Close() // Nothing more can be done about a backend that is gone.
	}
}

// ConfiguredSlots returns how many slots the keyring writes that holds most of
// these slots, or 0 if there is no keyring.
func (k *Keys) ConfiguredSlots(slots []envelope.Slot) (configured int) {
	best := -1
	for _, ring := range k.rings {
		held, writers := 0, 0
		for _, b := range ring {
			if slices.ContainsFunc(slots, b.Holds) {
				held++
			}
			if b.Writes {
				writers++
			}
		}
		if held > best {
			best, configured = held, writers
		}
	}
	return configured
}

// Open returns the object that is stored under an etcd key, through the first
// key that works.
func (k *Keys) Open(ctx context.Context, etcdKey string, v stored.Value) ([]byte, error) {
	if v.Provider == stored.Plaintext {
		return v.Data, nil
	} else if !v.KMS() {
		return k.openStatic(ctx, etcdKey, v)
	}
	var faults []string
	for _, b := range k.Backends {
		object, err := b.Open(ctx, etcdKey, v)
		if err == nil || (v.Header != nil && errors.Is(err, errDamaged)) {
			return object, err
		} else if !errors.Is(err, errNotOffered) {
			faults = append(faults, err.Error())
		}
	}
	switch {
	case len(faults) > 0:
		return nil, errors.New(strings.Join(faults, "; "))
	case v.Header == nil:
		return nil, errors.New("it is not an envelope, so it has no escrow slot; " +
			"give --config with the key that wrote it, and legacy: true")
	}
	for _, slot := range v.Header.Slots {
		faults = append(faults, readpath.Label(slot))
	}
	return nil, fmt.Errorf("none of its keys is given; it needs one of %s", strings.Join(faults, ", "))
}

var errNotOffered = errors.New("the backend is not offered this value")

// Open is [Keys.Open] through this backend alone.
func (b *Backend) Open(ctx context.Context, etcdKey string, v stored.Value) ([]byte, error) {
	dataKey, err := b.dataKey(ctx, v)
	if err != nil {
		return nil, err
	}
	return decrypt(ctx, etcdKey, v, dataKey)
}

func (b *Backend) dataKey(ctx context.Context, v stored.Value) ([]byte, error) {
	if v.Header == nil && b.Legacy {
		return b.OpenLegacy(ctx, v)
	} else if v.Header == nil || b.WrapOnly {
		return nil, errNotOffered
	}
	err := errNotOffered
	for i := range v.Header.Slots {
		if !b.Claims(ctx, v, i) {
			continue
		}
		var kek *envelope.Key
		kek, err = b.OpenSlot(ctx, v, i)
		if err == nil {
			return kek.Open(v.Sealed)
		}
	}
	return nil, err
}
