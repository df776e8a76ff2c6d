package targets

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	controlPlaneV1beta1 = "controlplane.cluster.x-k8s.io/v1beta1"
	controlPlaneV1beta2 = "controlplane.cluster.x-k8s.io/v1beta2"
	// topologyLabel marks an object that is made from a ClusterClass.
	topologyLabel    = "topology.cluster.x-k8s.io/owned"
	saveControlPlane = "save the object with kubectl get kubeadmcontrolplane NAME -o yaml"
)

// controlPlane is the part of a KubeadmControlPlane that is read, and the shape of a patch.
// A patch names its object and API version, so that no other takes it by mistake.
type controlPlane struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        struct {
		Name      string            `json:"name"`
		Namespace string            `json:"namespace,omitempty"`
		Labels    map[string]string `json:"labels,omitempty"`
	} `json:"metadata"`
	Spec struct {
		Version string            `json:"version,omitempty"`
		Config  kubeadmConfigSpec `json:"kubeadmConfigSpec"`
	} `json:"spec"`
}

type kubeadmConfigSpec struct {
	Cluster struct {
		APIServer fields `json:"apiServer"`
	} `json:"clusterConfiguration"`
	Join struct {
		Node struct {
			Ignored []string `json:"ignorePreflightErrors"`
		} `json:"nodeRegistration"`
	} `json:"joinConfiguration"`
	Files []fields `json:"files"`
}

// argsFormat is the kubeadm format whose extraArgs has the same form: a map in v1beta1, and a list in v1beta2.
func (c controlPlane) argsFormat() string {
	if c.APIVersion == controlPlaneV1beta1 {
		return kubeadmV1beta3
	}
	return kubeadmV1beta4
}

func readControlPlane(name string) (controlPlane, error) {
	if name == "" {
		return controlPlane{}, errors.New("give the KubeadmControlPlane as --cluster, " +
			"so that the patches keep its files, flags and volumes; " + saveControlPlane)
	}
	data, err := plan.ReadManifest(name)
	if err != nil {
		return controlPlane{}, fmt.Errorf("--cluster: %w", err)
	}
	found, err := parseControlPlanes(data)
	if err != nil { // The parser's message may quote a key.
		return controlPlane{}, fmt.Errorf("--cluster: %s is not a KubeadmControlPlane in YAML; %s",
			name, saveControlPlane)
	}
	if len(found) != 1 {
		return controlPlane{}, fmt.Errorf("--cluster must hold one KubeadmControlPlane, not %d; %s",
			len(found), saveControlPlane)
	}
	return found[0], found[0].check()
}

// parseControlPlanes passes over other kinds, which clusterctl writes in the same file.
func parseControlPlanes(data []byte) (found []controlPlane, err error) {
	stream := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data)))
	for {
		doc, err := stream.Read()
		if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return nil, err
		}
		// Unlike Unmarshal, this refuses a repeated key, which would lose one of two lists.
		doc, err = yaml.YAMLToJSONStrict(doc)
		if err != nil {
			return nil, err
		}
		var c controlPlane
		if err := json.Unmarshal(doc, &c.TypeMeta); err != nil {
			return nil, err
		}
		if c.Kind != "KubeadmControlPlane" {
			continue
		}
		if err := json.Unmarshal(doc, &c); err != nil {
			return nil, err
		}
		found = append(found, c)
	}
}

func (c controlPlane) check() error {
	_, fromClass := c.Metadata.Labels[topologyLabel]
	switch {
	case c.APIVersion != controlPlaneV1beta1 && c.APIVersion != controlPlaneV1beta2:
		return fmt.Errorf("--cluster is in %q; give it in %s or v1beta2", c.APIVersion, controlPlaneV1beta1)
	case c.Metadata.Name == "":
		return errors.New("--cluster has no metadata.name; " + saveControlPlane)
	case kubeversion.Parse(c.Spec.Version) == kubeversion.Unknown:
		return fmt.Errorf("--cluster: spec.version, on which the API server's flags depend, "+
			"must be such as v1.34.3, not %q", c.Spec.Version)
	case fromClass:
		return errors.New("--cluster is made from a ClusterClass, whose controller would undo a patch; " +
			"remove the label " + topologyLabel + " from this copy, and put the patches' lists in the ClusterClass")
	}
	return nil
}
