package recovery

import (
	"context"
	"fmt"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// naming turns etcd keys into the names of objects.
type naming struct {
	used stored.Prefixes
	// several says that two objects might have one name.
	several bool
	// missed says what a given prefix leaves out, or is nil.
	missed error
}

// findNaming reads the whole source.
func (r Recovery) findNaming(ctx context.Context) (naming, error) {
	found, err := etcdread.FindPrefixes(ctx, r.Source)
	if err != nil {
		return naming{}, err
	}
	if r.Prefix == "" {
		// Custom resources alone do not give a prefix away.
		return naming{used: append(found, stored.DefaultPrefix), several: len(found) > 1}, nil
	}
	n := naming{used: stored.Prefixes{r.Prefix}}
	if others := found.Without(r.Prefix); len(others) > 0 {
		n.missed = fmt.Errorf("--etcd-prefix %s leaves out the objects under %q; drop the flag to cover them all",
			r.Prefix, others)
	}
	return n, nil
}

// name keeps several prefixes apart, by putting each but the default before its objects.
func (n naming) name(key string) (resource, object string) {
	resource, object = n.used.Name(key)
	if !n.several || resource == "" {
		return resource, object
	}
	for _, p := range n.used {
		_, under := p.Name(key)
		if under == object && p != stored.DefaultPrefix {
			return resource, strings.TrimPrefix(string(p)+"/", "/") + object
		}
	}
	return resource, object
}

// withoutGroup leaves a built-in resource's group out of an object's name, as its etcd key does. Files are named so.
func withoutGroup(key, resource, object string) string {
	plain, group, _ := strings.Cut(resource, ".")
	if group == "" || strings.Contains(key, "/"+group+"/"+plain+"/") {
		return object
	}
	return strings.Replace(object, resource+"/", plain+"/", 1)
}
