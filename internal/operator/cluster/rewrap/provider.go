package rewrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

const (
	// CanaryName is an empty Secret. A write of it shows which provider is first,
	// and harms nothing if that is identity.
	CanaryName = "kms-gateway-rewrap-check"
	secrets    = "secrets"
	// recheckInterval is for an EncryptionConfiguration that is reloaded during a run.
	recheckInterval = 5 * time.Second
	plaintextCure   = "put the kms provider first in the EncryptionConfiguration and see that the API server has " +
		"taken the file; to decrypt on purpose, give --allow-plaintext"
)

// providerWatch is the latest reading of the API server's metrics. It is zero if
// they are closed, or plaintext is allowed.
type providerWatch struct {
	view servermetrics.View
	at   time.Time
	// count is of the resource that was being written then.
	count Count
}

// isDue has a resource's first write looked at, since its providers may not be those of Secrets.
func (w providerWatch) isDue(now Count) bool {
	return now.Written == 1 || time.Since(w.at) >= recheckInterval
}

// checkProvider fails if the API server would store objects in the clear.
func (j *Job) checkProvider(ctx context.Context) error {
	if j.AllowPlaintext {
		return nil
	}
	const unknown = "Whether the API server writes through the KMS or in the clear is not known"
	before, err := j.readMetrics(ctx)
	if err != nil && j.supervisor != nil {
		return fmt.Errorf("read the API server's /metrics: %w", err)
	}
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
		j.cannotCheck(unknown + ": its /metrics are closed to this user. " +
			"If identity is its first provider, this run decrypts every object.")
		return nil
	}
	if err != nil {
		return unreachable(err)
	}
	j.provider = providerWatch{view: before, at: time.Now()}
	err = j.writeCanary(ctx)
	if err != nil && j.supervisor != nil {
		return fmt.Errorf("write the empty Secret %s: %w", CanaryName, err)
	}
	if err != nil {
		j.cannotCheck(fmt.Sprintf("%s before the first object is written: %v", unknown, err))
		return nil
	}
	after, err := j.readMetrics(ctx)
	if err != nil {
		return unreachable(err)
	}
	j.provider.view = after
	return judgeCanary(after.Writes.Since(before.Writes), j.Resources)
}

// judgeCanary takes the writes that were counted while the canary was written.
func judgeCanary(added servermetrics.Writes, resources []string) error {
	encrypted, plaintext := added.Of(secrets)
	switch {
	case storedInTheClear(added, secrets, 1):
		return errors.New("the API server writes through identity, so Secrets would be stored in the clear; " +
			plaintextCure)
	case encrypted+plaintext == 0 && slices.Contains(resources, secrets):
		return errors.New("the API server did not encrypt a Secret of this run's own, or its /metrics come from " +
			"another server behind a load balancer; give --server for one API server, and " + plaintextCure)
	}
	return nil
}

// storedInTheClear reports whether identity has taken some of a run's writes. An
// old server does not count by resource, and identity may serve others.
func storedInTheClear(added servermetrics.Writes, resource string, written int64) bool {
	encrypted, plaintext := added.Of(resource)
	byResource := !slices.ContainsFunc(slices.Collect(maps.Keys(added)), func(w servermetrics.Writer) bool {
		return w.Resource == ""
	})
	return plaintext > 0 && (byResource || encrypted < written)
}

// writeCanary patches the canary, as a Job may, or else creates and deletes it.
func (j *Job) writeCanary(ctx context.Context) error {
	namespace := cmp.Or(j.Namespace, metav1.NamespaceSystem)
	if j.supervisor != nil {
		namespace = j.supervisor.CanaryNamespace
	}
	client := j.objects.Resource(schema.GroupVersionResource{Version: "v1", Resource: secrets}).Namespace(namespace)
	change := fmt.Appendf(nil, `{"metadata":{"annotations":{"kms-gateway.internal/checked":%q}}}`,
		time.Now().UTC().Format(time.RFC3339Nano))
	_, err := client.Patch(ctx, CanaryName, types.MergePatchType, change, metav1.PatchOptions{FieldManager: agent})
	if !apierrors.IsNotFound(err) {
		return err
	}
	canary := &unstructured.Unstructured{}
	canary.SetAPIVersion("v1")
	canary.SetKind("Secret")
	canary.SetName(CanaryName)
	if _, err := client.Create(ctx, canary, metav1.CreateOptions{FieldManager: agent}); err != nil {
		return err
	}
	if err := client.Delete(context.WithoutCancel(ctx), CanaryName, metav1.DeleteOptions{}); err != nil {
		j.note(fmt.Sprintf("The empty Secret %s/%s is left over, and may be deleted.", namespace, CanaryName))
	}
	return nil
}

// recheckProvider fails if objects were stored in the clear since the last reading.
func (j *Job) recheckProvider(ctx context.Context, count Count) error {
	before := j.provider
	if before.count.Resource != count.Resource {
		before.count = Count{}
	}
	written := count.Written - before.count.Written
	if before.at.IsZero() || written == 0 {
		return nil
	}
	view, err := j.readMetrics(context.WithoutCancel(ctx))
	if err != nil {
		return unreachable(err)
	}
	j.provider = providerWatch{view: view, at: time.Now(), count: count}
	added := view.Writes
	if view.Started == before.view.Started {
		added = added.Since(before.view.Writes)
	}
	if storedInTheClear(added, count.Resource, written) {
		j.state.restart()
		return fmt.Errorf("the API server writes %s through identity, and up to %d are now stored in the clear; "+
			"%s. Then run this again", count.Resource, written, plaintextCure)
	}
	if encrypted, _ := added.Of(count.Resource); encrypted == 0 {
		j.note("The API server counted no encrypted write of " + count.Resource +
			". Check that the EncryptionConfiguration covers them.")
	}
	return nil
}
