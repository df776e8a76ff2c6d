package rewrap

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// agent names this program in the audit log.
const agent = "kms-gatewayctl-rewrap"

// connect prepares the clients, and returns the server's address. They share a
// connection, so behind a TCP balancer they reach the same API server.
func (j *Job) connect() (string, error) {
	config, err := j.Config(agent)
	if err != nil {
		return "", err
	}
	j.api, err = rest.UnversionedRESTClientFor(dynamic.ConfigFor(config))
	if err != nil {
		return "", fmt.Errorf("--kubeconfig: %w", err)
	}
	j.objects, j.discovery = dynamic.New(j.api), discovery.NewDiscoveryClient(j.api)
	j.discovery.UseLegacyDiscovery = true // The aggregated form lacks storageVersionHash.
	return config.Host, nil
}

// resource is a collection, in the version through which it is written.
type resource struct {
	name string
	schema.GroupVersionResource
}

// discover picks the version in which a resource is stored, if that is served:
// a trip through another version would lose the fields that its schema lacks.
func (j *Job) discover(ctx context.Context, name string) (found resource, err error) {
	gr := schema.ParseGroupResource(name)
	served, err := persist(ctx, func() ([]*restmapper.APIGroupResources, error) {
		return restmapper.GetAPIGroupResources(j.discovery)
	})
	if err != nil {
		return found, fmt.Errorf("read the API server's resources; check the kubeconfig: %w", err)
	}
	group := new(restmapper.APIGroupResources)
	for _, g := range served {
		if g.Group.Name == gr.Group {
			group = g
		}
	}
	for _, v := range group.Group.Versions {
		list := group.VersionedResources[v.Version]
		i := slices.IndexFunc(list, func(r metav1.APIResource) bool { return r.Name == gr.Resource })
		if i < 0 {
			continue
		}
		r := list[i]
		switch {
		case !slices.Contains(r.Verbs, "list") || !slices.Contains(r.Verbs, "patch"):
			return found, fmt.Errorf("%s cannot be listed and patched; leave it out", name)
		case !r.Namespaced && j.Namespace != "":
			return found, fmt.Errorf("%s are in no namespace; leave out --namespace", name)
		case found.name == "" || r.StorageVersionHash == versionHash(gr.Group, v.Version, r.Kind):
			found = resource{name, gr.WithVersion(v.Version)}
		}
	}
	if found.name == "" {
		return found, fmt.Errorf("the API server has no resource %q; "+
			"give the plural name with its group, as the EncryptionConfiguration does", name)
	}
	return found, nil
}

// versionHash is how discovery names a storage version. It is opaque by
// contract; if it changes, the server's preferred version is used.
func versionHash(group, version, kind string) string {
	sum := sha256.Sum256([]byte(group + "/" + version + "/" + kind))
	return base64.StdEncoding.EncodeToString(sum[:8])
}

// persist repeats a call, for 4 s, while the server is away or failing.
func persist[T any](ctx context.Context, call func() (T, error)) (T, error) {
	passing := func(err error) bool {
		code := statusCode(err)
		return code == 0 || code == http.StatusTooManyRequests || code >= http.StatusInternalServerError
	}
	return pause.Retry(ctx, 4*time.Second, passing, call)
}

// statusCode is 0 for an error that is not the API server's answer.
func statusCode(err error) int32 {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return status.ErrStatus.Code
	}
	return 0
}

// lacksRights tells the authorizer's refusal from that of an admission policy.
func lacksRights(err error) bool {
	return apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) &&
		(strings.Contains(err.Error(), "cannot patch resource") ||
			strings.Contains(err.Error(), "cannot list resource"))
}
