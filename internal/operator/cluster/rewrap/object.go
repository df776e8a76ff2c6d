package rewrap

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
)

type outcome int

const (
	failed outcome = iota
	written
	unchanged
	deleted
)

const (
	// attempts bounds the races that one object may lose to other writers.
	attempts = 10
	// marker is the manager of the managedFields entry that forces a write.
	marker = "kms-gatewayctl-rewrap-mark"
)

// refusal is a fault of one object that the API server did not report.
type refusal string

func (r refusal) Error() string { return string(r) }

// patch is a merge patch. It holds no content, so it can neither undo another
// writer's change nor bring back a deleted object. The resourceVersion ties it
// to the object that was checked, and shows whether this write reached etcd.
type patch struct {
	Metadata struct {
		ResourceVersion string                      `json:"resourceVersion"`
		ManagedFields   []metav1.ManagedFieldsEntry `json:"managedFields,omitempty"`
	} `json:"metadata"`
}

// rewrite has the server store one object, and reads it again after a lost race.
func (j *Job) rewrite(ctx context.Context, r resource, object *unstructured.Unstructured) (outcome, error) {
	for attempt := 1; ; attempt++ {
		result, err := j.store(ctx, r, object)
		// NotFound may be about the object's namespace, so only a read proves a deletion.
		if attempt == attempts || !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			return result, err
		}
		// A list by name spares the verb "get".
		now, err := j.list(ctx, r, object.GetNamespace(), metav1.ListOptions{
			FieldSelector: fields.OneTermEqualSelector("metadata.name", object.GetName()).String(),
		})
		if err != nil {
			return failed, err
		} else if len(now.Items) == 0 {
			return deleted, nil
		}
		object = &now.Items[0]
	}
}

// store makes one attempt. The server skips a write unless the object is stale
// or its bytes differ, so Force adds a mark and takes it off again. The mark is
// a managedFields entry: an annotation would raise a Deployment's generation,
// be copied by controllers, and count against a size limit. A mark that a crash
// left behind is taken off by any later run.
func (j *Job) store(ctx context.Context, r resource, object *unstructured.Unstructured) (outcome, error) {
	managers := withoutMark(object)
	if j.Force && managers == nil {
		managers = append(object.GetManagedFields(), metav1.ManagedFieldsEntry{
			// The server folds Update entries together when there are over ten.
			Manager: marker, Operation: metav1.ManagedFieldsOperationApply, APIVersion: object.GetAPIVersion(),
			FieldsType: "FieldsV1",
			FieldsV1:   metav1.NewFieldsV1(`{"f:metadata":{"f:annotations":{"f:kms-gateway.internal/rewrap":{}}}}`),
		})
	}
	if !j.AllowMutation {
		preview, err := j.send(ctx, r, object, managers, metav1.DryRunAll)
		if err != nil {
			return failed, err
		}
		if changed := differences(object, preview); len(changed) > 0 {
			return failed, refusal(fmt.Sprintf("not written, because admission would change its %s; "+
				"exempt this user from the webhook or policy, or give --allow-mutation",
				strings.Join(changed, ", ")))
		}
	}
	after, err := j.send(ctx, r, object, managers)
	switch {
	case err != nil:
		return failed, err
	case after.GetResourceVersion() == object.GetResourceVersion() && j.Force:
		return failed, refusal("the API server skipped the write; exempt this user from whatever resets managedFields")
	case after.GetResourceVersion() == object.GetResourceVersion():
		return unchanged, nil
	}
	managers = withoutMark(after)
	if managers != nil {
		if _, err := j.send(ctx, r, after, managers); err != nil {
			return failed, err
		}
	}
	return written, nil
}

// withoutMark returns the managedFields that take the mark off, or nil if there is no mark.
func withoutMark(object *unstructured.Unstructured) []metav1.ManagedFieldsEntry {
	all := object.GetManagedFields()
	rest := slices.DeleteFunc(slices.Clone(all), func(e metav1.ManagedFieldsEntry) bool { return e.Manager == marker })
	switch len(rest) {
	case len(all):
		return nil
	case 0:
		return []metav1.ManagedFieldsEntry{{}} // The API's way to say "none".
	}
	return rest
}

func (j *Job) send(
	ctx context.Context,
	r resource,
	object *unstructured.Unstructured,
	managers []metav1.ManagedFieldsEntry,
	dryRun ...string,
) (*unstructured.Unstructured, error) {
	var p patch
	p.Metadata.ResourceVersion, p.Metadata.ManagedFields = object.GetResourceVersion(), managers
	body, err := json.Marshal(p)
	if err != nil {
		return nil, err
	}
	return persist(ctx, func() (*unstructured.Unstructured, error) {
		return j.objects.Resource(r.GroupVersionResource).Namespace(object.GetNamespace()).
			Patch(ctx, object.GetName(), types.MergePatchType, body, metav1.PatchOptions{
				FieldManager: agent,
				DryRun:       dryRun,
			})
	})
}

// differences names the top-level fields that differ, and never a value.
func differences(before, after *unstructured.Unstructured) (names []string) {
	a, b := before.DeepCopy(), after.DeepCopy()
	a.SetManagedFields(nil)
	b.SetManagedFields(nil)
	both := maps.Clone(a.Object)
	maps.Copy(both, b.Object)
	for _, name := range slices.Sorted(maps.Keys(both)) {
		if !reflect.DeepEqual(a.Object[name], b.Object[name]) {
			names = append(names, name)
		}
	}
	return names
}
