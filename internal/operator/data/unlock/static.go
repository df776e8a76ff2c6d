package unlock

import (
	"context"
	"encoding/base64"
	"fmt"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// StaticKey is a key of aescbc, aesgcm or secretbox.
type StaticKey struct {
	Provider stored.Provider
	Name     string
	// Writes marks the key that comes first in an entry, and so encrypts.
	Writes bool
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
		for i, p := range r.Providers {
			provider, keys := staticKeys(p)
			for j, key := range keys {
				secret, err := base64.StdEncoding.DecodeString(key.Secret)
				if err == nil {
					_, err = newTransformer(provider, secret)
				}
				if err != nil {
					return nil, fmt.Errorf("%s: %s key %q is not base64 of the right length; copy it again",
						path, provider, key.Name)
				}
				all = append(all, StaticKey{provider, key.Name, i == 0 && j == 0, p, secret})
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
