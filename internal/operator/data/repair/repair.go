// Package repair puts a backup's stored values in place of live ones that are damaged.
package repair

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// Repair is one run against one etcd.
type Repair struct {
	Etcd    etcdread.Editor
	Backup  *etcdread.Snapshot
	Gateway *Gateway
	// Prefix is found from the backup if it is empty.
	Prefix stored.Prefix
	// Named are the objects to replace even if they may only lack a key, by name or by etcd key.
	Named []string
}

// Plan finds what does not open, and what the backup can do about it. It writes nothing.
func (r Repair) Plan(ctx context.Context) (*Report, error) {
	prefixes, err := etcdread.FindPrefixes(ctx, r.Backup)
	if err := cmp.Or(err, r.Backup.Damage()); err != nil {
		return nil, err
	}
	if r.Prefix == "" && len(prefixes) > 1 {
		return nil, fmt.Errorf("%s has objects under %q, which may be other clusters'; give --etcd-prefix",
			r.Backup.Name(), prefixes)
	}
	r.Prefix = cmp.Or(r.Prefix, append(prefixes, stored.DefaultPrefix)[0])
	report, err := r.scan(ctx, append(prefixes, r.Prefix))
	if err != nil {
		return nil, err
	}
	if err := r.checkNames(report); err != nil {
		return nil, err
	}
	if err := r.readBackup(ctx, report.Objects); err != nil {
		return nil, err
	}
	for _, o := range report.Objects {
		o.Why = r.obstacle(ctx, o)
		if o.Why == "" {
			o.Action = Planned
		}
	}
	report.Etcd, report.Backup = r.Etcd.Evidence(), r.Backup.Evidence()
	report.judge()
	return report, ctx.Err()
}

func (r Repair) scan(ctx context.Context, all stored.Prefixes) (*Report, error) {
	report := &Report{DryRun: true, Objects: []*Object{}}
	err := etcdread.Map(ctx, r.Etcd, func(record etcdread.Record) *Object {
		resource, name := r.Prefix.Name(record.Key)
		// Another cluster's prefix may lie under this one.
		if _, nearest := all.Name(record.Key); resource == "" || nearest != name {
			return nil
		}
		return r.examine(ctx, name, record)
	}, func(o *Object) {
		if o.State == Opens {
			report.Intact++
		}
		if o.State != Opens || o.named {
			report.Objects = append(report.Objects, o)
		}
	})
	if err == nil && report.Intact+len(report.Objects) == 0 {
		err = r.Prefix.NoObjects(r.Etcd.Name())
	}
	return report, err
}

func (r Repair) examine(ctx context.Context, name string, record etcdread.Record) *Object {
	o := &Object{
		Name: name, Key: record.Key, Action: Leave,
		digest: sha256.Sum256(record.Value), provider: providerOf(record.Value),
	}
	o.named = slices.ContainsFunc(r.Named, o.isCalled)
	var err error
	o.State, err = r.Gateway.examine(ctx, record.Key, record.Value)
	if err != nil {
		o.Reason = err.Error()
	}
	return o
}

func (o *Object) isCalled(name string) bool { return stored.Means(name, o.Name) || name == o.Key }

// providerOf returns "" unless the value names a KMS provider.
func providerOf(raw []byte) string {
	v, _ := stored.Parse(raw)
	if !v.KMS() {
		return ""
	}
	return v.Name
}

func (r Repair) checkNames(report *Report) error {
	for _, name := range r.Named {
		if !slices.ContainsFunc(report.Objects, func(o *Object) bool { return o.isCalled(name) }) {
			return fmt.Errorf("etcd has no %q under %s; give --object a name that --dry-run lists. "+
				"To bring back a deleted object, leave out --repair", name, r.Prefix)
		}
	}
	return nil
}

func (r Repair) readBackup(ctx context.Context, objects []*Object) error {
	wanted := map[string]*Object{}
	for _, o := range objects {
		wanted[o.Key] = o
	}
	return r.Backup.Each(ctx, func(record etcdread.Record) error {
		if o := wanted[record.Key]; o != nil && !record.Old {
			o.backup = record.Value
		}
		return nil
	})
}

// obstacle says why an object must be left as it is, or returns "".
func (r Repair) obstacle(ctx context.Context, o *Object) string {
	switch {
	case o.State == Opens:
		return "it opens"
	case o.State == Untried:
		return "it may be intact"
	case o.backup == nil:
		return "the backup lacks it; give another backup"
	case !stored.IsEncrypted(o.backup):
		return "the backup's value is not encrypted; give a later backup"
	}
	if _, err := r.Gateway.examine(ctx, o.Key, o.backup); err != nil {
		return fmt.Sprintf("the backup's value does not open either (%v); give another backup", err)
	}
	switch {
	case r.Gateway.file.Encryption == nil && o.provider != "" && o.provider != providerOf(o.backup):
		return "it has another provider than in the backup; give --encryption-config"
	case o.State == Unreadable && !o.named:
		return "it may only lack a key, and be newer than the backup; bring the key back, or name it with --object"
	}
	return ""
}
