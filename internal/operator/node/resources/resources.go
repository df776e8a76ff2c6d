// Package resources knows Kubernetes' built-in resources by their one name, the
// EncryptionConfiguration's, such as deployments.apps.
package resources

import (
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
)

//nolint:gochecknoglobals // It is computed once, and never changes.
var builtIn = sync.OnceValue(func() []schema.GroupResource {
	all := []schema.GroupResource{
		{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"},
		{Group: "apiregistration.k8s.io", Resource: "apiservices"},
		{Group: "policy", Resource: "podsecuritypolicies"},
	}
	for kind := range scheme.Scheme.AllKnownTypes() {
		// These two groups only show what others store.
		mirrors := kind.Group == "extensions" || kind.Group == "events.k8s.io"
		if !mirrors && scheme.Scheme.Recognizes(kind.GroupVersion().WithKind(kind.Kind+"List")) {
			plural, _ := meta.UnsafeGuessKindToResource(kind)
			all = append(all, plural.GroupResource())
		}
	}
	slices.SortFunc(all, func(a, b schema.GroupResource) int { return strings.Compare(a.String(), b.String()) })
	return slices.Compact(all)
})

// OfStorageDir names the built-in resource that a folder below the etcd prefix holds.
func OfStorageDir(dir string) (name string, ok bool) {
	switch dir {
	case "minions":
		dir = "nodes"
	case "controllers":
		dir = "replicationcontrollers"
	case "ingress":
		dir = "ingresses"
	case "podsecuritypolicy":
		dir = "podsecuritypolicies"
	case "services/specs":
		dir = "services"
	case "services/endpoints":
		dir = "endpoints"
	}
	for _, known := range builtIn() {
		if known.Resource == dir {
			return known.String(), true
		}
	}
	return "", false
}

// Misspelt reports whether name is in a built-in group that has no such resource, so that it covers nothing.
// right is the name that was probably meant, if there is one.
func Misspelt(name string) (right string, wrong bool) {
	given := schema.ParseGroupResource(name)
	inGroup := func(known schema.GroupResource) bool { return known.Group == given.Group }
	// The group of a custom resource has a dot.
	mayBeCustom := strings.Contains(given.Group, ".") && !slices.ContainsFunc(builtIn(), inGroup)
	if given.Resource == "*" || mayBeCustom || slices.Contains(builtIn(), given) {
		return "", false
	}
	plural, _ := meta.UnsafeGuessKindToResource(schema.GroupVersionKind{Kind: given.Resource})
	for _, known := range builtIn() {
		if known.Resource == given.Resource || known.Resource == plural.Resource {
			return known.String(), true
		}
	}
	return "", true
}
