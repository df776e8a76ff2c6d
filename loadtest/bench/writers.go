package bench

import (
	"context"

	"github.com/kmsgateway/kms-gateway/internal/testing/otherwriter"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

// manyWriters is an envelope gateway that reads what many others have written.
type manyWriters struct {
	drive.Plugin
	others *otherwriter.Writer
}

func (w manyWriters) Encrypt(ctx context.Context, plaintext []byte) (drive.Sealed, error) {
	return w.others.Encrypt(ctx, plaintext)
}

// uncached returns the rig's plugin, such that each Decrypt needs KMS.
func (b *bench) uncached(ctx context.Context, r *rig.Rig) (drive.Plugin, error) {
	if r.Kind != rig.Envelope {
		return r.Client, nil
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	sample, err := r.Client.Encrypt(ctx, []byte("sample"))
	if err != nil {
		return nil, err
	}
	others, err := otherwriter.New(r.AWS, r.Key, sample, b.API == "v1")
	return manyWriters{r.Client, others}, err
}
