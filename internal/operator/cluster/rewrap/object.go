package rewrap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
func (w *walk) rewrite(ctx context.Context, o object) (outcome, error) {
	for attempt := 1; ; attempt++ {
		if !o.abridged {
			result, err := w.store(ctx, o)
			// NotFound may be about the object's namespace, so only a read proves a deletion.
			if attempt == attempts || !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
				return result, err
			}
		}
		// A list by name spares the verb "get".
		now, err := w.list(ctx, w.resource, o.namespace, map[string]string{
			"fieldSelector": fields.OneTermEqualSelector("metadata.name", o.name).String(),
		})
		if err != nil {
			return failed, err
		} else if len(now.objects) == 0 {
			return deleted, nil
		}
		o = now.objects[0]
	}
}

// store makes one attempt. The server skips a write unless the object is stale
// or its bytes differ, so Force adds a mark and takes it off again. The mark is
// a managedFields entry: an annotation would raise a Deployment's generation,
// be copied by controllers, and count against a size limit. A mark that a crash
// left behind is taken off by any later run.
func (w *walk) store(ctx context.Context, o object) (outcome, error) {
	managers := o.withoutMark()
	if w.force && managers == nil {
		managers = append(o.managedFields(), metav1.ManagedFieldsEntry{
			// The server folds Update entries together when there are over ten.
			Manager: marker, Operation: metav1.ManagedFieldsOperationApply, APIVersion: w.version.String(),
			FieldsType: "FieldsV1",
			FieldsV1:   metav1.NewFieldsV1(`{"f:metadata":{"f:annotations":{"f:kms-gateway.internal/rewrap":{}}}}`),
		})
	}
	if !w.AllowMutation {
		preview, err := w.send(ctx, o, managers, true)
		if err != nil {
			return failed, err
		}
		if changed := differences(o, preview); len(changed) > 0 {
			return failed, refusal(fmt.Sprintf("not written, because admission would change its %s; "+
				"exempt this user from the webhook or policy, or give --allow-mutation",
				strings.Join(changed, ", ")))
		}
	}
	after, err := w.send(ctx, o, managers, false)
	switch {
	case err != nil:
		return failed, err
	case after.version == o.version && w.force:
		return failed, refusal("the API server skipped the write; exempt this user from whatever resets managedFields")
	case after.version == o.version:
		return unchanged, nil
	}
	managers = after.withoutMark()
	if managers != nil {
		if _, err := w.send(ctx, after, managers, false); err != nil {
			return failed, err
		}
	}
	return written, nil
}

func (o object) managedFields() (all []metav1.ManagedFieldsEntry) {
	_ = json.Unmarshal(o.managers, &all) // An object may have none.
	return all
}

// withoutMark returns the managedFields that take the mark off, or nil if there is no mark.
func (o object) withoutMark() []metav1.ManagedFieldsEntry {
	all := o.managedFields()
	rest := slices.DeleteFunc(slices.Clone(all), func(e metav1.ManagedFieldsEntry) bool { return e.Manager == marker })
	switch len(rest) {
	case len(all):
		return nil
	case 0:
		return []metav1.ManagedFieldsEntry{{}} // The API's way to say "none".
	}
	return rest
}

// send returns the whole object from a dry run, and otherwise its metadata.
func (w *walk) send(ctx context.Context, o object, managers []metav1.ManagedFieldsEntry, dryRun bool) (object, error) {
	var p patch
	p.Metadata.ResourceVersion, p.Metadata.ManagedFields = o.version, managers
	body, err := json.Marshal(p)
	if err != nil {
		return o, err
	}
	answer, err := persist(ctx, func() ([]byte, error) {
		request := w.API.Patch(types.MergePatchType).AbsPath(w.path(o.namespace, o.name)).Body(body).
			Param("fieldManager", Program)
		if dryRun {
			return answerTo(ctx, request.Param("dryRun", metav1.DryRunAll))
		}
		return answerTo(ctx, request.SetHeader("Accept", asMetadata, "application/json"))
	})
	if err != nil {
		return o, err
	}
	var content map[string]json.RawMessage
	if json.Unmarshal(answer, &content) != nil {
		return o, errors.New("the API server's answer is not JSON")
	}
	return parseObject(content)
}
