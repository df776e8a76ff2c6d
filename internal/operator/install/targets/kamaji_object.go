package targets

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	tenantVersion = "kamaji.clastix.io/v1alpha1"
	saveTenant    = "save the object with kubectl get tenantcontrolplane NAME -o yaml"
)

// tenant is the part of a TenantControlPlane that is read, and the shape of a patch.
type tenant struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        struct {
		Name      string                  `json:"name"`
		Namespace string                  `json:"namespace,omitempty"`
		Owners    []metav1.OwnerReference `json:"ownerReferences,omitempty"`
	} `json:"metadata"`
	Spec struct {
		ControlPlane struct {
			Deployment tenantPod `json:"deployment"`
		} `json:"controlPlane"`
		Network struct {
			Port uint16 `json:"port"`
		} `json:"networkProfile,omitzero"`
	} `json:"spec"`
}

// tenantPod keeps the lists' entries as they are written. In a patch, a list that is null is removed.
type tenantPod struct {
	Account  string `json:"serviceAccountName"`
	Metadata struct {
		Annotations map[string]string `json:"annotations"`
	} `json:"podAdditionalMetadata"`
	InitContainers []fields `json:"additionalInitContainers"`
	Containers     []fields `json:"additionalContainers"`
	Volumes        []fields `json:"additionalVolumes"`
	Mounts         struct {
		APIServer []fields `json:"apiServer"`
	} `json:"additionalVolumeMounts"`
	Args struct {
		APIServer []string `json:"apiServer"`
	} `json:"extraArgs"`
}

func readTenant(name string) (t tenant, err error) {
	if name == "" {
		return t, errors.New("give the TenantControlPlane as --cluster, " +
			"so that the patches keep its containers, flags and volumes; " + saveTenant)
	}
	data, err := plan.ReadManifest(name)
	if err != nil {
		return t, fmt.Errorf("--cluster: %w", err)
	}
	data, err = yaml.YAMLToJSONStrict(data)
	switch {
	case err != nil || json.Unmarshal(data, &t) != nil || t.TypeMeta != typeOf(tenantVersion, "TenantControlPlane"):
		return t, fmt.Errorf("--cluster: %s is not a TenantControlPlane of %s; %s", name, tenantVersion, saveTenant)
	case len(validation.IsValidLabelValue(t.objectName())) > 0:
		return t, fmt.Errorf("--cluster: metadata.name must be a name of at most 51 characters, not %q",
			t.Metadata.Name)
	case slices.ContainsFunc(t.Metadata.Owners, func(o metav1.OwnerReference) bool {
		return o.Controller != nil && *o.Controller
	}):
		return t, errors.New("--cluster has a controller, which would undo a patch; " +
			"remove ownerReferences from this copy, and put the patches' lists in the owner's spec")
	}
	return t, nil
}

// objectName keeps apart the objects of tenants that share a namespace.
func (t tenant) objectName() string { return t.Metadata.Name + "-" + plan.Name }

// foreign returns the containers, volumes or mounts that no earlier run has added.
func foreign(entries []fields) []fields {
	ours := regexp.MustCompile(
		`^"kms-gateway(-(agent|config|encryption|key-cache|kubeconfig|state|token|(file|socket)-\d+))?"$`)
	return slices.DeleteFunc(slices.Clone(entries), func(entry fields) bool { return ours.Match(entry["name"]) })
}

// replaceOurs puts added in place of an earlier run's entries.
func replaceOurs[T any](entries []fields, added []T) []fields {
	var more []fields
	_ = json.Unmarshal(plan.JSON(added), &more) // Each is an object.
	return append(foreign(entries), more...)
}
