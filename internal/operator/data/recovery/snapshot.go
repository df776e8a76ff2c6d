package recovery

import (
	"context"
	"errors"
	"fmt"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/reseal"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/rewrite"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// Target is the snapshot to write.
type Target struct {
	Path string
	Keys reseal.Files
	// KeepUnreadable writes it even if a current object cannot be decrypted.
	KeepUnreadable bool
}

// SnapshotReport is the outcome of [Recovery.ToSnapshot]. Scripts read it as JSON.
type SnapshotReport struct {
	OK bool `json:"ok"`
	// Written is the new file, or empty if there is none.
	Written  string           `json:"written"`
	Keyrings []reseal.Keyring `json:"keyrings"`
	// Encrypted counts the values under the new keys, and Static those of
	// aescbc, aesgcm and secretbox. Both count old revisions too.
	Encrypted int `json:"encrypted"`
	Static    int `json:"static"`
	// Failures counts the current objects that stay under the old keys. Failed names them by etcd key.
	Failures int              `json:"failures"`
	Failed   []stored.Problem `json:"failed"`
	Causes   []Cause          `json:"causes"`
	// OldUnreadable names the old revisions that do, as KEY@REVISION.
	OldUnreadable []Cause `json:"oldUnreadable"`
}

// ErrNotWritten marks a run that failed after its input was found good.
var ErrNotWritten = errors.New("no snapshot was written")

// ToSnapshot copies the source with each KMS value under new keys. It drops
// nothing: a value that does not open is copied as it is, and reported.
func (r Recovery) ToSnapshot(ctx context.Context, to Target) (*SnapshotReport, error) {
	replaced, err := r.survey(ctx)
	if err != nil {
		return nil, err
	}
	draft, err := rewrite.NewDraft(to.Path)
	if err != nil {
		return nil, err
	}
	defer draft.Close()
	if err := r.Source.WriteDatabase(draft.Scratch()); err != nil {
		return nil, err
	}
	keys, err := reseal.Start(ctx, to.Keys)
	if err != nil {
		return nil, err
	}
	defer keys.Close()

	book := newLedger(replaced)
	if err := r.copyAll(ctx, keys, draft, book); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotWritten, err)
	}
	report := book.report()
	report.Keyrings = keys.Keyrings()
	if !report.OK && !to.KeepUnreadable {
		return report, nil
	}
	if err := publish(ctx, draft, to.Keys, book); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotWritten, err)
	}
	report.Written = to.Path
	return report, nil
}

// survey says of each write whether it is an old revision, the newest first. It refuses damage, which the new
// file's hash would hide.
func (r Recovery) survey(ctx context.Context) (replaced []bool, err error) {
	var finder stored.PrefixFinder
	err = r.Source.Each(ctx, func(record etcdread.Record) error {
		finder.Add(record.Key, record.Value)
		replaced = append(replaced, record.Old)
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case r.Source.Damage() != nil:
		return nil, fmt.Errorf("%w: %w, or save what is left with --out", ErrNotWritten, r.Source.Damage())
	case len(finder.Prefixes()) == 0:
		return nil, fmt.Errorf("%s holds no Kubernetes object; check that it is of the cluster's etcd", r.Source.Name())
	}
	return replaced, nil
}

func (r Recovery) copyAll(ctx context.Context, keys *reseal.Gateway, draft *rewrite.Draft, book *ledger) error {
	work := func(e rewrite.Entry) (copied, error) { return r.copyOne(ctx, keys, e) }
	return rewrite.Map(ctx, draft.Scratch(), work, func(bucket string, batch []copied) error {
		var entries []rewrite.Entry
		for _, c := range batch {
			book.add(c)
			entries = append(entries, c.entry)
		}
		return draft.Put(bucket, entries)
	})
}

// copyOne fails only if the new keys do.
func (r Recovery) copyOne(ctx context.Context, keys *reseal.Gateway, e rewrite.Entry) (copied, error) {
	asItIs := copied{entry: e, digest: digestOf(e)}
	if !stored.IsEncrypted(e.Record.GetValue()) {
		return asItIs, nil
	}
	etcdKey := string(e.Record.GetKey())
	v, err := stored.Parse(e.Record.GetValue())
	if err != nil || !v.KMS() {
		asItIs.static, asItIs.unreadable = err == nil, err
		return asItIs, nil
	}
	object, err := r.decrypt(ctx, etcdKey, v)
	if err != nil {
		asItIs.unreadable = err
		return asItIs, nil
	}
	form := reseal.Form{API: v.Provider, Name: v.Name, Older: !v.Seed}
	if v.Provider == stored.KMSv1 {
		form.Older = r.Keys.UsesCBC(ctx, etcdKey, v)
	}
	sealed, err := keys.Seal(ctx, form, etcdKey, object)
	if errors.Is(err, reseal.ErrNoKeyring) {
		asItIs.unreadable = err
		return asItIs, nil
	} else if err != nil {
		return copied{}, fmt.Errorf("encrypt %q under the new keys: %w", etcdKey, err)
	}
	inTheClear, err := e.WithValue(object)
	if err != nil {
		return copied{}, err
	}
	e, err = e.WithValue(sealed)
	return copied{entry: e, digest: digestOf(inTheClear), form: form}, err
}
