package recovery

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/reseal"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/rewrite"
)

// publish gives the draft its name only once it has been read back.
func publish(ctx context.Context, draft *rewrite.Draft, files reseal.Files, book *ledger) error {
	if err := draft.Finish(); err != nil {
		return err
	}
	if err := checkHash(draft.Path()); err != nil {
		return err
	}
	// A second gateway has no key in its cache, so the backends must open the data.
	keys, err := reseal.Start(ctx, files)
	if err != nil {
		return err
	}
	defer keys.Close()
	if err := checkContents(ctx, draft.Path(), keys, book); err != nil {
		return err
	}
	return draft.Publish()
}

func checkHash(path string) error {
	snapshot, err := etcdread.OpenSnapshot(path, func(int64, int64) {})
	if err != nil {
		return err
	}
	defer snapshot.Close()
	return snapshot.Damage()
}

// checkContents proves that, once decrypted, every entry of every bucket is the source's.
func checkContents(ctx context.Context, path string, keys *reseal.Gateway, book *ledger) error {
	contents := sha256.New()
	err := rewrite.Map(ctx, path, func(e rewrite.Entry) (digest, error) {
		form := book.form(e)
		if !form.API.KMS() || e.Record == nil {
			return digestOf(e), nil
		}
		object, err := keys.Open(ctx, form, string(e.Record.GetKey()), e.Record.GetValue())
		if err != nil {
			return digest{}, fmt.Errorf("read %q back through the new keys: %w", e.Record.GetKey(), err)
		}
		inTheClear, err := e.WithValue(object)
		return digestOf(inTheClear), err
	}, func(_ string, batch []digest) error {
		for _, d := range batch {
			contents.Write(d[:])
		}
		return nil
	})
	if err == nil && !bytes.Equal(contents.Sum(nil), book.contents.Sum(nil)) {
		return errors.New("what was read back differs from what was written; check the disk, and try again")
	}
	return err
}
