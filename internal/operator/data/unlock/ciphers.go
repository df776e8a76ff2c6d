package unlock

import (
	"context"
	stdaes "crypto/aes"
	"encoding/base64"
	"errors"
	"fmt"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	"k8s.io/apiserver/pkg/storage/value/encrypt/secretbox"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

var errDamaged = errors.New("its data key opens, but the object is damaged or was moved from another etcd key")

// decrypt opens the object of a KMS value with the API server's own ciphers.
func decrypt(ctx context.Context, etcdKey string, v stored.Value, dataKey []byte) ([]byte, error) {
	ciphers := []stored.Provider{stored.AESGCM}
	if v.Seed {
		ciphers[0] = stored.KMSv2
	} else if v.Provider == stored.KMSv1 {
		ciphers = append(ciphers, stored.AESCBC) // Before Kubernetes 1.25.
	}
	for _, cipher := range ciphers {
		if object, ok := openWith(ctx, cipher, dataKey, etcdKey, v.Data); ok {
			return object, nil
		}
	}
	return nil, errDamaged
}

func openWith(ctx context.Context, cipher stored.Provider, key []byte, etcdKey string, data []byte) ([]byte, bool) {
	object, accepted := transform(ctx, cipher, key, etcdKey, data)
	// CBC is not authenticated: a wrong key passes one time in 256.
	return object, accepted && stored.IsDecrypted(cipher, object)
}

func transform(ctx context.Context, cipher stored.Provider, key []byte, etcdKey string, data []byte) ([]byte, bool) {
	transformer, err := newTransformer(cipher, key)
	// The CBC transformer panics on an IV with nothing after it.
	if err != nil || len(data) <= stdaes.BlockSize {
		return nil, false
	}
	object, _, err := transformer.TransformFromStorage(ctx, data, value.DefaultContext(etcdKey))
	return object, err == nil
}

// newTransformer takes KMSv2 to mean the cipher whose key is a seed.
func newTransformer(cipher stored.Provider, key []byte) (value.Transformer, error) {
	const secretboxKeySize = 32
	switch {
	case cipher == stored.KMSv2:
		return aes.NewHKDFExtendedNonceGCMTransformer(key)
	case cipher == stored.Secretbox && len(key) != secretboxKeySize:
		return nil, errors.New("a secretbox key has 32 bytes")
	case cipher == stored.Secretbox:
		return secretbox.NewSecretboxTransformer([secretboxKeySize]byte(key)), nil
	}
	block, err := stdaes.NewCipher(key)
	if err != nil {
		return nil, err
	} else if cipher == stored.AESCBC {
		return aes.NewCBCTransformer(block), nil
	}
	return aes.NewGCMTransformer(block)
}

// StaticKey is a key of aescbc, aesgcm or secretbox.
type StaticKey struct {
	Provider stored.Provider
	Name     string
	// From is the provider that lists it.
	From   apiv1.ProviderConfiguration
	secret []byte
}

// Try returns what the API server would get from this key. Under aescbc that may be garbage.
func (key StaticKey) Try(ctx context.Context, etcdKey string, v stored.Value) (object []byte, accepted bool) {
	data, named := v.Under(key.Name)
	if !named || key.Provider != v.Provider {
		return nil, false
	}
	return transform(ctx, key.Provider, key.secret, etcdKey, data)
}

// openStatic tries every key of the name, which need not be unique across resources.
func (k *Keys) openStatic(ctx context.Context, etcdKey string, v stored.Value) ([]byte, error) {
	problem := "give --encryption-config with %s key %q"
	for _, key := range k.Static {
		data, named := v.Under(key.Name)
		if key.Provider != v.Provider || !named {
			continue
		}
		if object, ok := openWith(ctx, key.Provider, key.secret, etcdKey, data); ok {
			return object, nil
		}
		problem = "the object is damaged, or %s key %q was another when it was written"
	}
	return nil, fmt.Errorf(problem, v.Provider, v.LikelyKeyName())
}

func staticKeysOf(c *apiv1.EncryptionConfiguration, path string) (all []StaticKey, err error) {
	for _, r := range c.Resources {
		for _, p := range r.Providers {
			provider, keys := staticKeys(p)
			for _, key := range keys {
				secret, err := base64.StdEncoding.DecodeString(key.Secret)
				if err == nil {
					_, err = newTransformer(provider, secret)
				}
				if err != nil {
					return nil, fmt.Errorf("%s: %s key %q is not base64 of the right length; copy it again",
						path, provider, key.Name)
				}
				all = append(all, StaticKey{provider, key.Name, p, secret})
			}
		}
	}
	return all, nil
}

func staticKeys(p apiv1.ProviderConfiguration) (stored.Provider, []apiv1.Key) {
	switch {
	case p.AESCBC != nil:
		return stored.AESCBC, p.AESCBC.Keys
	case p.AESGCM != nil:
		return stored.AESGCM, p.AESGCM.Keys
	case p.Secretbox != nil:
		return stored.Secretbox, p.Secretbox.Keys
	}
	return stored.Unknown, nil
}
