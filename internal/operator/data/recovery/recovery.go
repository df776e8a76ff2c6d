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

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
)

// Recovery reads one snapshot.
type Recovery struct {
	Source *etcdread.Snapshot
	Keys   *unlock.Keys
	// Prefix is found from the data if it is empty.
	Prefix stored.Prefix
	// KeepOwners keeps ownerReferences, which hold only in the same cluster.
	KeepOwners bool
}

// Report is the outcome of [Recovery.All]. Scripts read it as JSON.
type Report struct {
	OK        bool             `json:"ok"`
	Recovered int              `json:"recovered"`
	Resources []Resource       `json:"resources"`
	Failed    []stored.Problem `json:"failed"`
	// Causes is Failed by reason.
	Causes []Cause `json:"causes"`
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
	err              error
}

// All decrypts and decodes every current object, and writes it to folder unless
// that is nil. It goes on past an object that fails.
func (r Recovery) All(ctx context.Context, folder *Folder) (*Report, error) {
	names, err := r.findNaming(ctx)
	if err != nil {
		return nil, err
	}
	var failures []failure
	report, resources, d := &Report{}, map[string]Resource{}, newDecoder(r.KeepOwners)
	err = etcdread.Map(ctx, r.Source, func(record etcdread.Record) *outcome {
		o := &outcome{encrypted: stored.IsEncrypted(record.Value)}
		o.resource, o.object = names.name(record.Key)
		switch {
		case record.Old || isBookkeeping(o.resource):
			return nil
		case o.resource == "" && !o.encrypted && !record.Damaged:
			return nil
		case o.resource == "":
			o.resource = stored.OtherResource
		}
		o.err = r.save(ctx, d, record, o.object, folder)
		return o
	}, func(o *outcome) {
		if o == nil {
			return
		}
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
			failures = append(failures, failure{o.object, o.err})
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
			failures = append(failures, failure{"(the snapshot)", err})
		}
	}
	report.OK, report.Failed, report.Causes = len(failures) == 0, problems(failures), causes(failures)
	report.Resources = slices.AppendSeq([]Resource{}, maps.Values(resources))
	slices.SortFunc(report.Resources, func(a, b Resource) int { return cmp.Compare(a.Name, b.Name) })
	return report, nil
}

// isBookkeeping knows the API server's own records, which no API creates.
func isBookkeeping(resource string) bool {
	return resource == "masterleases" || resource == "peerserverleases" || resource == "ranges"
}

func (r Recovery) save(ctx context.Context, d decoder, record etcdread.Record, name string, folder *Folder) error {
	raw, err := r.open(ctx, record)
	if err != nil {
		return err
	}
	object, err := d.decode(raw)
	if folder == nil {
		return err
	}
	var text []byte
	if err == nil {
		text, err = YAML(object)
	}
	if err == nil {
		return folder.write(name, ".yaml", text)
	}
	// Another tool may yet make something of the bytes.
	return cmp.Or(folder.write(name, ".bin", raw), fmt.Errorf("%w; its bytes are in %s.bin", err, fileName(name)))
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
		return object, nil
	}
	if advice := r.Keys.EscrowAdvice(v, err); advice != "" {
		return nil, lacksEscrow{advice, err}
	}
	return nil, err
}

// One returns the object with a name as audit prints it, or with an etcd key.
func (r Recovery) One(ctx context.Context, name string) (*unstructured.Unstructured, error) {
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
	return newDecoder(r.KeepOwners).decode(raw)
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
