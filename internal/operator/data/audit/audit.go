// Package audit counts what protects the objects in etcd, and tells whether
// the API server can read them and whether a key may be deleted.
package audit

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Options says what to look for.
type Options struct {
	// Prefix is found from the data if it is empty.
	Prefix stored.Prefix
	// Keys may be empty. If it has backends, objects are decrypted as proof.
	Keys *unlock.Keys
	// Without names the keys that are to be deleted, or regions that might be lost.
	Without []string
	// MaxAge, unless it is 0, is the greatest age of a live object's KEK.
	MaxAge time.Duration
	// MaxNames bounds the lost objects that are named for each source.
	MaxNames int
	// Sample, unless it is 0, bounds the objects of one provider and resource that cost a call each to decrypt.
	Sample int
	// InForce says whether the node runs the files of Keys. It is nil for files that the operator chose.
	InForce *verdict.Verdict
}

// Run reads each source twice: for its prefixes, and for its objects.
func Run(ctx context.Context, o Options, sources ...etcdread.Source) (*Report, error) {
	r := &Report{
		Time: time.Now().UTC().Truncate(time.Second), Version: buildinfo.Version(),
		ConfigHash: o.Keys.ConfigHash, EncryptionConfigHash: o.Keys.EncryptionHash,
	}
	removal := newRemoval(o.Keys, o.Without)
	for _, source := range sources {
		s, err := readSource(ctx, o, removal, source)
		if err != nil {
			return nil, err
		}
		r.Sources = append(r.Sources, s)
	}
	r.WithoutKeys = removal.matches()
	v := removal.judge(ctx, o.Keys)
	if o.InForce != nil {
		v.Missing = append(v.Missing, o.InForce.Missing...)
	}
	r.conclude(o, v)
	return r, nil
}

func readSource(ctx context.Context, o Options, removal *removal, source etcdread.Source) (Source, error) {
	found, err := etcdread.FindPrefixes(ctx, source)
	if err != nil {
		return Source{}, err
	}
	t := newTally(o, source.Name())
	t.Prefixes = found
	if o.Prefix != "" {
		t.Prefixes, t.OtherPrefixes = stored.Prefixes{o.Prefix}, found.Without(o.Prefix)
	} else if len(found) == 0 {
		t.Prefixes = stored.Prefixes{stored.DefaultPrefix}
	}
	e := &examiner{Options: o, removal: removal, prefixes: t.Prefixes, sampled: map[[2]string]int{}}
	err = etcdread.Map(ctx, source, func(record etcdread.Record) *outcome { return e.examine(ctx, record) }, t.add)
	if err != nil {
		return Source{}, err
	}
	t.Evidence = source.Evidence()
	s := t.finish()
	// The wrong etcd, or the wrong prefix, would make any key look unused.
	underPrefix := func(g Group) bool { return g.Objects > 0 && g.Resource != stored.OtherResource }
	switch {
	case slices.ContainsFunc(s.Groups, underPrefix):
		return s, nil
	case len(s.OtherPrefixes) > 0:
		return s, fmt.Errorf("%w, or none: it has objects under %s", o.Prefix.NoObjects(s.Name), s.OtherPrefixes)
	}
	return s, s.Prefixes[0].NoObjects(s.Name)
}
