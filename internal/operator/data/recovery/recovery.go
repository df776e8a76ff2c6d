// Package recovery gets objects out of a snapshot with no cluster.
package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Recovery reads one snapshot.
type Recovery struct {
	Source *etcdread.Snapshot
	Keys   *unlock.Keys
	// Prefix is found from the data if it is empty.
	Prefix stored.Prefix
	// KeepOwners keeps ownerReferences, which hold only in the same cluster.
	KeepOwners bool

	// proof is set in a drill.
	proof *proof
}

// Report is the outcome of [Recovery.All]. Scripts read it as JSON.
type Report struct {
	// Verdict says whether every object was recovered and, in a drill, every given key proved.
	Verdict verdict.Answer `json:"verdict"`
	Reasons []string       `json:"reasons"`
	OK      bool           `json:"ok"`
	Time    time.Time      `json:"time"`
	// Version is this program's.
	Version  string            `json:"version"`
	Snapshot etcdread.Evidence `json:"snapshot"`
	// Keys is set in a drill.
	Keys      []*Key     `json:"keys,omitempty"`
	Recovered int        `json:"recovered"`
	Resources []Resource `json:"resources"`
	// Failures counts what failed. Failed names it, and Causes does so by reason.
	Failures int              `json:"failures"`
	Failed   []stored.Problem `json:"failed"`
	Causes   []Cause          `json:"causes"`
	// Warnings has the written objects that need care before they are created.
	Warnings []Cause `json:"warnings"`
}

// Resource counts the objects of one resource.
type Resource struct {
	Name string `json:"name"`
	// Encrypted counts those that were stored encrypted, recovered or not.
	Encrypted int `json:"encrypted"`
	Recovered int `json:"recovered"`
	Failed    int `json:"failed"`
}

type outcome struct {
	resource, object string
	encrypted        bool
	err, warning     error
}

// All decrypts and decodes every current object, and writes it to folder unless
// that is nil. Then it is a drill, which also proves each key. It goes on past an object that fails.
func (r Recovery) All(ctx context.Context, folder *Folder) (*Report, error) {
	names, err := r.findNaming(ctx)
	if err != nil {
		return nil, err
	}
	if folder == nil {
		r.proof = newProof(r.Keys)
	}
	var failures, warnings tally
	report, resources, d := &Report{}, map[string]Resource{}, newDecoder(r.KeepOwners)
	err = etcdread.Map(ctx, r.Source, func(record etcdread.Record) *outcome {
		o := &outcome{encrypted: stored.IsEncrypted(record.Value)}
		o.resource, o.object = names.name(record.Key)
		switch {
		case record.Old || stored.IsBookkeeping(o.resource):
			return nil
		case o.resource == "" && !o.encrypted && !record.Damaged:
			return nil
		case o.resource == "":
			o.resource = stored.OtherResource
		}
		o.warning, o.err = r.save(ctx, d, record, withoutGroup(record.Key, o.resource, o.object), folder)
		return o
	}, func(o *outcome) {
		counts := resources[o.resource]
		counts.Name = o.resource
		if o.encrypted {
			counts.Encrypted++
		}
		if o.err == nil {
			counts.Recovered++
			report.Recovered++
		} else {
			counts.Failed++
			failures.add(o.object, o.err)
		}
		if o.warning != nil {
			warnings.add(o.object, o.warning)
		}
		resources[o.resource] = counts
	})
	switch {
	case err != nil:
		return nil, err
	case len(resources) == 0:
		return nil, errors.Join(names.used[0].NoObjects(r.Source.Name()), names.missed)
	}
	for _, err := range []error{r.Source.Damage(), names.missed} {
		if err != nil {
			failures.add("(the snapshot)", err)
		}
	}
	report.Failures, report.Failed, report.Causes = failures.count, failures.problems(), failures.causes()
	report.Warnings = warnings.causes()
	r.judge(report)
	report.Resources = slices.AppendSeq([]Resource{}, maps.Values(resources))
	slices.SortFunc(report.Resources, func(a, b Resource) int { return cmp.Compare(a.Name, b.Name) })
	return report, nil
}

func (r Recovery) judge(report *Report) {
	var v verdict.Verdict
	v.Saw("every current object was read")
	if report.Failures > 0 {
		v.Refute(fmt.Sprintf("not everything was recovered: %d failures", report.Failures))
	}
	if r.proof != nil {
		report.Keys = r.proof.keys
		r.proof.weigh(&v)
		for _, fault := range r.Keys.Faults {
			v.Doubt(fmt.Sprintf("a backend was not tried: %v", fault))
		}
	}
	report.Verdict, report.Reasons, report.OK = v.Answer(), append([]string{}, v.Reasons()...), v.Err() == nil
	report.Time, report.Version = time.Now().UTC().Truncate(time.Second), buildinfo.Version()
	report.Snapshot = r.Source.Evidence()
}

func (r Recovery) save(
	ctx context.Context, d decoder, record etcdread.Record, name string, folder *Folder,
) (warning, err error) {
	raw, err := r.open(ctx, record)
	if err != nil {
		return nil, err
	}
	object, err := d.decode(raw)
	if folder == nil {
		return nil, err
	}
	var text []byte
	if err == nil {
		warning = dropOldUIDs(object)
		text, err = YAML(object)
	}
	if err == nil {
		return warning, folder.write(name, ".yaml", text)
	}
	// Another tool may yet make something of the bytes.
	err = fmt.Errorf("%w; its bytes are in %s.bin", err, fileName(name))
	return nil, cmp.Or(folder.write(name, ".bin", raw), err)
}

func (r Recovery) open(ctx context.Context, record etcdread.Record) ([]byte, error) {
	value, err := stored.Parse(record.Value)
	if err != nil {
		return nil, err
	}
	return r.decrypt(ctx, record.Key, value)
}

func (r Recovery) decrypt(ctx context.Context, etcdKey string, v stored.Value) ([]byte, error) {
	object, err := r.Keys.Open(ctx, etcdKey, v)
	if err == nil {
		r.proof.try(ctx, etcdKey, v)
		return object, nil
	}
	if advice := r.Keys.EscrowAdvice(ctx, v, err); advice != "" {
		return nil, lacksEscrow{advice, err}
	}
	return nil, err
}

// One returns the object with a name as audit prints it, or with an etcd key. It tells warn if the object needs
// care before it is created.
func (r Recovery) One(ctx context.Context, name string, warn func(error)) (*unstructured.Unstructured, error) {
	record, err := r.find(ctx, name)
	if err != nil {
		return nil, err
	}
	raw, err := r.open(ctx, record)
	if lacks, ok := errors.AsType[lacksEscrow](err); ok {
		return nil, fmt.Errorf("%q: %s (%w)", name, lacks.advice, err)
	} else if err != nil {
		return nil, fmt.Errorf("%q: %w", name, err)
	}
	object, err := newDecoder(r.KeepOwners).decode(raw)
	if err != nil {
		return nil, err
	}
	if warning := dropOldUIDs(object); warning != nil {
		warn(warning)
	}
	return object, nil
}

func (r Recovery) find(ctx context.Context, name string) (found etcdread.Record, err error) {
	names, err := r.findNaming(ctx)
	if err != nil {
		return found, err
	}
	deleted := false
	err = r.Source.Each(ctx, func(record etcdread.Record) error {
		_, short := names.used.Name(record.Key)
		_, full := names.name(record.Key)
		switch {
		case !stored.Means(name, short) && !stored.Means(name, full) && name != record.Key:
		case record.Old:
			deleted = true
		case found.Key == "":
			found = record
		case found.Key != record.Key:
			return fmt.Errorf("%q is both %q and %q; give one of those, or --etcd-prefix", name, found.Key, record.Key)
		}
		return nil
	})
	switch {
	case err != nil || found.Key != "":
		return found, err
	case deleted:
		return found, fmt.Errorf("%q was deleted before %s was taken; use an earlier snapshot", name, r.Source.Name())
	case names.missed != nil:
		return found, fmt.Errorf("found no %q: %w", name, names.missed)
	}
	resource, _, _ := strings.Cut(name, "/")
	return found, fmt.Errorf("%s holds no %q; check the name, and that %q is a resource as recover lists it",
		r.Source.Name(), name, resource)
}
