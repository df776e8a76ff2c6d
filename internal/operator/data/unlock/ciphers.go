package unlock

import (
	"context"
	stdaes "crypto/aes"
	"crypto/fips140"
	"errors"

	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	"k8s.io/apiserver/pkg/storage/value/encrypt/secretbox"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

var errDamaged = errors.New("its data key opens, but the object is damaged or was moved from another etcd key")

// CheckFIPSMode fails where the API server's ciphers cannot run, since every intact object would seem damaged.
func CheckFIPSMode() error {
	if fips140.Enforced() {
		return errors.New("objects are read with kube-apiserver's AES-GCM code, which GODEBUG=fips140=only forbids; " +
			"run this command with fips140=on")
	}
	return nil
}

// CheckObject reports whether the object of a KMS value opens under its data key, which a plugin has returned.
func CheckObject(ctx context.Context, etcdKey string, v stored.Value, dataKey []byte) error {
	object, err := decrypt(ctx, etcdKey, v, dataKey)
	clear(object)
	return err
}

// UsesCBC reports whether a KMS v1 value that Open has opened is under AES-CBC,
// the only cipher that an API server before 1.24 reads.
func (k *Keys) UsesCBC(ctx context.Context, etcdKey string, v stored.Value) bool {
	if v.Provider != stored.KMSv1 || len(v.Data)%stdaes.BlockSize != 0 {
		return false
	}
	for _, b := range k.Backends {
		dataKey, err := b.dataKey(ctx, v)
		if err != nil {
			continue
		}
		if _, ok := openWith(ctx, stored.AESGCM, dataKey, etcdKey, v.Data); ok {
			return false
		}
		if _, ok := openWith(ctx, stored.AESCBC, dataKey, etcdKey, v.Data); ok {
			return true
		}
	}
	return false
}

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
