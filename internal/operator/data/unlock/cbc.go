package unlock

import (
	"context"
	"crypto/aes"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// UsesCBC reports whether a KMS v1 value that Open has opened is under AES-CBC,
// the only cipher that an API server before 1.24 reads.
func (k *Keys) UsesCBC(ctx context.Context, etcdKey string, v stored.Value) bool {
	if v.Provider != stored.KMSv1 || len(v.Data)%aes.BlockSize != 0 {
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
