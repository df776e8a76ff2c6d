package targets

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	k8syaml "sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const talosSocket = "@" + plan.Name

// Talos generates a node's whole machine config for each step. A patch would not do: Talos appends a patch's lists
// to the present ones, and the API server obeys only the first entry for a resource.
func Talos(o plan.Options) (plan.Output, error) {
	if o.EncryptionConfigFile != "" {
		return plan.Output{}, errors.New("the machine config says how Talos encrypts; remove --encryption-config")
	}
	m, err := readMachine(o.ClusterFile)
	if err != nil {
		return plan.Output{}, fmt.Errorf("--cluster: %w; save a control-plane node's machine config with "+
			"talosctl get machineconfig v1alpha1 -o jsonpath='{.spec}'", err)
	}
	o.EncryptionConfigFile, o.EncryptionUnknown = o.ClusterFile, nil
	layout := plan.Layout{Socket: talosSocket, Encryption: m.encryption}
	if o.Key == "" && o.ConfigFile == "" {
		layout.Config = m.gateway
	}
	p, err := plan.New(o, layout)
	if err != nil {
		return plan.Output{}, err
	}
	if err := fitTalos(p); err != nil {
		return plan.Output{}, err
	}
	files, err := p.Follow(m.gateway)
	if err != nil {
		return plan.Output{}, err
	}
	pod, err := p.StaticPod()
	if err != nil {
		return plan.Output{}, err
	}
	for _, v := range pod.Spec.Volumes {
		v.HostPath.Type = nil // The kubelet would check it in its own container, which lacks most of the host.
	}
	for _, step := range p.Steps {
		var encryption talosResources
		if err := k8syaml.Unmarshal(step.Data, &encryption); err != nil {
			return plan.Output{}, err
		}
		data, err := m.with(
			addedDocument{Kind: talosFile, Name: talosConfigName, Contents: string(p.ConfigFile.Data)},
			addedDocument{Kind: talosPod, Name: plan.Name, Pod: pod},
			addedDocument{Kind: talosEncryption, Config: &encryption})
		if err != nil {
			return plan.Output{}, err
		}
		files = append(files, plan.File{
			Name: "machine" + strings.TrimPrefix(step.Name, "encryption-config"), Data: data, Secret: true,
			Purpose: step.Purpose + "; for talosctl apply-config, on this node alone",
		})
	}
	return plan.Output{Files: files, Implied: append(p.Steps, p.ConfigFile), Notes: p.Notes}, nil
}

// fitTalos lets in the agent, which is root, and the API server.
func fitTalos(p *plan.Plan) (err error) {
	for i, socket := range p.Sockets() {
		if !strings.HasPrefix(socket, "@") {
			return fmt.Errorf("under Talos the API server cannot mount %q; write listen: %q", socket, talosSocket)
		}
		k := &p.Config.Keyrings[i]
		k.AllowedUIDs = slices.Compact(slices.Sorted(slices.Values(append(k.AllowedUIDs, 0, nobody))))
	}
	// Talos may start a changed pod before it writes the changed file.
	p.Config.ReloadOnChange = true
	p.ConfigFile.Data, err = p.Config.Marshal()
	return err
}

// addedDocument has the fields of each kind that is generated.
type addedDocument struct {
	APIVersion string          `json:"apiVersion"`
	Kind       string          `json:"kind"`
	Name       string          `json:"name,omitempty"`
	Contents   string          `json:"contents,omitempty"`
	Pod        *corev1.Pod     `json:"pod,omitempty"`
	Config     *talosResources `json:"config,omitempty"`
}

// talosResources is an EncryptionConfiguration without its kind and version.
type talosResources struct {
	Resources []apiv1.ResourceConfiguration `json:"resources"`
}

// with returns the machine config with more documents.
func (m *machine) with(added ...addedDocument) ([]byte, error) {
	documents := slices.Clone(m.kept)
	for _, fields := range added {
		fields.APIVersion = "v1alpha1"
		var document yaml.Node
		data, err := k8syaml.Marshal(fields)
		if err := cmp.Or(err, yaml.Unmarshal(data, &document)); err != nil {
			return nil, err
		}
		documents = append(documents, &document)
	}
	return plan.JoinDocuments(documents)
}
