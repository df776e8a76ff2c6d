package recovery

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

var (
	errOldToken = errors.New("create its ServiceAccount first, or the token controller deletes it. Its token works " +
		"only for the old ServiceAccount: remove data.token to be given a new one")
	errRunsAgain = errors.New("a Job that is created anew runs again, even if it had finished")
)

// dropOldUIDs removes what ties an object to the UID of another, which changes when that one is created anew.
// It returns a warning of what is left for the operator to decide, or nil.
func dropOldUIDs(object *unstructured.Unstructured) error {
	drop := func(path ...string) { unstructured.RemoveNestedField(object.Object, path...) }
	unbind := func(reference string) {
		drop("spec", reference, "uid")
		drop("spec", reference, "resourceVersion")
	}
	dropJobUID := func(path ...string) {
		drop(append(path, batchv1.ControllerUidLabel)...)
		drop(append(path, "controller-uid")...)
	}
	var warning error
	switch object.GroupVersionKind().GroupKind().String() {
	// A controller takes a claim with another UID for deleted, and may then delete the disk or the snapshot.
	case "PersistentVolume":
		unbind("claimRef")
	case "VolumeSnapshotContent.snapshot.storage.k8s.io":
		unbind("volumeSnapshotRef")
	case "VolumeGroupSnapshotContent.groupsnapshot.storage.k8s.io":
		unbind("volumeGroupSnapshotRef")
	case "PersistentVolumeClaim":
		// A claim that says it is bound is lost unless its volume has its UID.
		drop("metadata", "annotations", "pv.kubernetes.io/bind-completed")
		drop("metadata", "annotations", "pv.kubernetes.io/bound-by-controller")
	case "Secret":
		drop("metadata", "annotations", corev1.ServiceAccountUIDKey)
		if object.Object["type"] == string(corev1.SecretTypeServiceAccountToken) {
			warning = errOldToken
		}
	case "Job.batch":
		warning = errRunsAgain
		if manual, _, _ := unstructured.NestedBool(object.Object, "spec", "manualSelector"); !manual {
			drop("spec", "selector")
			dropJobUID("metadata", "labels")
			dropJobUID("spec", "template", "metadata", "labels")
		}
	case "Pod":
		if len(object.GetOwnerReferences()) == 0 {
			dropJobUID("metadata", "labels")
		}
	// Events tell of the past, and the server or a controller writes the others' UIDs again.
	case "Event", "Event.events.k8s.io", "Endpoints", "EndpointSlice.discovery.k8s.io",
		"CertificateSigningRequest.certificates.k8s.io":
		return nil
	}
	if left := uidFields("", object.Object); len(left) > 0 {
		return errors.Join(warning, fmt.Errorf("%s may be the UID of an old object. Its controller would take that "+
			"object for deleted, and may clean up after it; correct the field first", strings.Join(left, ", ")))
	}
	return warning
}

// uidFields returns the paths of the fields that look like a UID by both name and value.
func uidFields(path string, value any) (found []string) {
	switch value := value.(type) {
	case string:
		if strings.HasSuffix(strings.ToLower(path), "uid") && isUUID(value) {
			return []string{path}
		}
	case []any:
		for _, item := range value {
			found = append(found, uidFields(path, item)...)
		}
	case map[string]any:
		// The server drops a new object's status, and --keep-owners has asked for the owners.
		if path == ".status" || path == ".metadata.ownerReferences" {
			return nil
		}
		for _, name := range slices.Sorted(maps.Keys(value)) {
			found = append(found, uidFields(path+"."+name, value[name])...)
		}
	}
	return slices.Compact(found)
}

func isUUID(s string) bool { return len(s) == 36 && strings.Count(s, "-") == 4 }
