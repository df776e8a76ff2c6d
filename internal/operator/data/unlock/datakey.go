package unlock

import (
	"context"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// CheckObject reports whether the object of a KMS value opens under its data key, which a plugin has returned.
func CheckObject(ctx context.Context, etcdKey string, v stored.Value, dataKey []byte) error {
	object, err := decrypt(ctx, etcdKey, v, dataKey)
	clear(object)
	return err
}
