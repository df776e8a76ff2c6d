package rewrap

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

// resource is a collection that the API server stores, in the version through which it is written.
type resource struct {
	name string
	metav1.APIResource
	version schema.GroupVersion
	writer  cluster.Writer
}

func (r resource) path(namespace, name string) string {
	if namespace != "" {
		namespace = "namespaces/" + namespace
	}
	return path.Join(pathOf(r.version), namespace, r.Name, name)
}

func pathOf(version schema.GroupVersion) string {
	if version.Group == "" {
		return "/api/" + version.Version
	}
	return "/apis/" + version.String()
}

// discover expands names, in order. unlisted says what they cover that may be stored and cannot be reached.
func (j *Job) discover(ctx context.Context, names []string) (found []resource, unlisted []string, err error) {
	versions, err := j.versionsOf(ctx, names)
	if err != nil {
		return nil, nil, fmt.Errorf("read the API server's resources; check the kubeconfig: %w", err)
	}
	served := map[string]resource{}
	for _, version := range versions {
		list, err := get[metav1.APIResourceList](ctx, j.API, pathOf(version))
		if err != nil {
			unlisted = append(unlisted, fmt.Sprintf("the resources of %s are not known: %v", version, err))
		}
		addServed(served, version, list.APIResources)
	}
	for _, name := range slices.Sorted(maps.Keys(served)) {
		r := served[name]
		r.writer, _ = j.ground.Writers.Of(name)
		switch {
		case !j.wants(names, name):
		case !r.Namespaced && j.Namespace != "" && slices.Contains(j.Resources, name):
			return nil, nil, fmt.Errorf("%s are in no namespace; leave out --namespace", name)
		case r.Namespaced || j.Namespace == "":
			found = append(found, r)
		}
	}
	hidden, err := j.unserved(ctx, names, served)
	return found, append(unlisted, hidden...), err
}

// wants leaves out what a wildcard covers and an earlier name of the file gives to another provider.
func (j *Job) wants(names []string, resource string) bool {
	writer, _ := j.ground.Writers.Of(resource)
	return cluster.Covers(names, resource) && j.allows(writer)
}

// versionsOf lists the versions of each group that names touch, the preferred one first.
func (j *Job) versionsOf(ctx context.Context, names []string) (versions []schema.GroupVersion, err error) {
	groups, err := get[metav1.APIGroupList](ctx, j.API, "/apis")
	if err != nil {
		return nil, err
	}
	versions = []schema.GroupVersion{{Version: "v1"}}
	var aggregated []string
	if slices.ContainsFunc(names, isWildcard) {
		aggregated, err = j.aggregated(ctx)
	}
	for _, group := range groups.Groups {
		touched := slices.ContainsFunc(names, func(name string) bool {
			return name == "*.*" || schema.ParseGroupResource(name).Group == group.Name
		})
		for _, v := range group.Versions {
			// Events of that group are stored as the core group's.
			if touched && group.Name != "events.k8s.io" && !slices.Contains(aggregated, v.Version+"."+group.Name) {
				versions = append(versions, schema.GroupVersion{Group: group.Name, Version: v.Version})
			}
		}
	}
	return versions, err
}

func isWildcard(name string) bool { return strings.HasPrefix(name, "*") }

// aggregated names the APIs that other servers store, as VERSION.GROUP.
func (j *Job) aggregated(ctx context.Context) (names []string, err error) {
	list, err := get[struct {
		Items []struct {
			Metadata struct{ Name string }
			Spec     struct{ Service *struct{} }
		}
	}](ctx, j.API, "/apis/apiregistration.k8s.io/v1/apiservices")
	for _, service := range list.Items {
		if service.Spec.Service != nil {
			names = append(names, service.Metadata.Name)
		}
	}
	return names, err
}

// addServed prefers the version in which a resource is stored: a trip through another
// would lose the fields that its schema lacks.
func addServed(served map[string]resource, version schema.GroupVersion, list []metav1.APIResource) {
	for _, r := range list {
		name := schema.GroupResource{Group: version.Group, Resource: r.Name}.String()
		// This is how discovery names a storage version. If that changes, the preferred version is used.
		sum := sha256.Sum256([]byte(version.Group + "/" + version.Version + "/" + r.Kind))
		isStorageVersion := r.StorageVersionHash == base64.StdEncoding.EncodeToString(sum[:8])
		isStored := r.StorageVersionHash != "" || slices.Contains(r.Verbs, "patch")
		if _, known := served[name]; isStored && !strings.Contains(r.Name, "/") && (!known || isStorageVersion) {
			served[name] = resource{name: name, APIResource: r, version: version}
		}
	}
}

// unserved explains each wanted custom resource that has no served version, and so cannot be listed.
func (j *Job) unserved(ctx context.Context, names []string, served map[string]resource) (why []string, err error) {
	absent := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return served[name].name != "" })
	for _, name := range absent {
		if slices.Contains(j.Resources, name) && !isWildcard(name) && !j.OursOnly {
			return nil, fmt.Errorf("the API server stores no resource %q; "+
				"give the plural name with its group, as the EncryptionConfiguration does", name)
		}
	}
	if len(absent) == 0 {
		return nil, nil
	}
	definitions, err := get[metav1.PartialObjectMetadataList](ctx, j.API,
		"/apis/apiextensions.k8s.io/v1/customresourcedefinitions", asMetadata+"List")
	if err != nil {
		return []string{fmt.Sprintf("whether %s covers a resource that is not served is not known: %v",
			absent[0], err)}, nil
	}
	for _, d := range definitions.Items {
		if served[d.Name].name == "" && j.wants(names, d.Name) {
			why = append(why, d.Name+" cannot be listed, and may be stored; serve a version of it, or delete it")
		}
	}
	return why, nil
}
