package stored

import (
	"bytes"
	"maps"
	"slices"
	"strings"
)

// Prefixes are the prefixes in use in one etcd, which several API servers may share.
type Prefixes []Prefix

// Name is Prefix.Name under the longest prefix that holds key.
func (ps Prefixes) Name(key string) (resource, object string) {
	object, longest := key, 0
	for _, p := range ps {
		if folder := p.folder(); strings.HasPrefix(key, folder) && len(folder) > longest {
			resource, object = p.Name(key)
			longest = len(folder)
		}
	}
	return resource, object
}

// Without returns the prefixes other than given, however that is spelled. Called on the prefixes that a source
// was found to have, it tells what an explicit --etcd-prefix would miss.
func (ps Prefixes) Without(given Prefix) Prefixes {
	return slices.DeleteFunc(slices.Clone(ps), func(p Prefix) bool { return p.folder() == given.folder() })
}

// folder is how each key under the prefix begins.
func (p Prefix) folder() string {
	return strings.TrimSuffix("/"+strings.Trim(string(p), "/"), "/") + "/"
}

// PrefixFinder works out the prefixes from the records of one etcd. The zero value is ready for use.
type PrefixFinder struct {
	// known holds what comes before a built-in resource, and whether any such resource has namespaces.
	known map[Prefix]bool
	// unknown holds the folders of the other objects.
	unknown map[string]bool
}

// Add takes note of a record. It ignores what no API server wrote.
func (f *PrefixFinder) Add(key string, value []byte) {
	if !strings.HasPrefix(key, "/") || !isObject(value) {
		return
	}
	if f.known == nil {
		f.known, f.unknown = map[Prefix]bool{}, map[string]bool{}
	}
	segments := strings.Split(key[1:], "/")
	for i, segment := range segments[:len(segments)-1] {
		if segmentsAfter(segment) == len(segments)-i-1 {
			p := Prefix("/" + strings.Join(segments[:i], "/"))
			f.known[p] = f.known[p] || segmentsAfter(segment) > 1
			return
		}
	}
	if len(segments) > 2 {
		f.unknown[key[:strings.LastIndex(key, "/")+1]] = true
	}
}

// Prefixes returns the prefixes in order. An object that no built-in resource accounts for, such as one of
// OpenShift's, gives the first part of its key.
func (f *PrefixFinder) Prefixes() Prefixes {
	var found Prefixes
	for _, p := range slices.Sorted(maps.Keys(f.known)) {
		if !slices.ContainsFunc(found, func(outer Prefix) bool { return f.isPartOf(p, outer) }) {
			found = append(found, p)
		}
	}
	for _, folder := range slices.Sorted(maps.Keys(f.unknown)) {
		if !slices.ContainsFunc(found, func(p Prefix) bool { return strings.HasPrefix(folder, p.folder()) }) {
			first, _, _ := strings.Cut(folder[1:], "/")
			found = append(found, Prefix("/"+first))
		}
	}
	slices.Sort(found)
	return found
}

// isPartOf tells whether p only looks like a prefix, since a custom resource or a namespace under outer has the
// name of a built-in resource.
func (f *PrefixFinder) isPartOf(p, outer Prefix) bool {
	rest, under := strings.CutPrefix(string(p), outer.folder())
	first, _, _ := strings.Cut(rest, "/")
	return under && (strings.Contains(first, ".") || !f.known[p])
}

// isObject knows encrypted values, Protobuf, and the JSON of the core group. Other programs that share an etcd,
// such as Calico, store JSON of their own groups.
func isObject(value []byte) bool {
	head := value[:min(len(value), 128)]
	return IsEncrypted(head) || bytes.HasPrefix(head, []byte(ProtobufMagic)) ||
		bytes.HasPrefix(head, []byte("{")) && bytes.Contains(head, []byte(`"apiVersion":"v1"`))
}

// segmentsAfter returns how many parts of a key follow a built-in resource, or 0 for any other word.
func segmentsAfter(resource string) int {
	switch resource {
	case "namespaces", "minions", "ranges", "masterleases", "clusterroles", "clusterrolebindings",
		"persistentvolumes", "priorityclasses", "storageclasses", "flowschemas":
		return 1
	case "secrets", "configmaps", "events", "pods", "leases", "serviceaccounts", "deployments", "replicasets",
		"daemonsets", "statefulsets", "jobs", "cronjobs", "roles", "rolebindings", "endpointslices",
		"persistentvolumeclaims":
		return 2
	case "services":
		return 3
	}
	return 0
}
