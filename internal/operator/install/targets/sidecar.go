package targets

import (
	"cmp"
	"fmt"
	"path"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const applyToManagement = "apply to the management cluster"

// hosted is what adds the gateway to the pod of a hosted API server, whoever owns that pod.
type hosted struct {
	*plan.Plan
	// name is that of the ConfigMap, and begins those of the other objects.
	name string
	// gateway has the gateway's container, and then the agent's, with the volumes of both.
	gateway corev1.PodSpec
	// server has the mounts that the API server gains.
	server      corev1.Container
	annotations map[string]string
}

// Sidecar generates a patch for the workload of a hosted API server.
func Sidecar(o plan.Options) (plan.Output, error) {
	o.ServiceAccount = cmp.Or(o.ServiceAccount, plan.Name)
	h, err := newHosted(o, plan.Name)
	if err != nil {
		return plan.Output{}, err
	}
	h.addAccount()
	if err := h.addAgent(); err != nil {
		return plan.Output{}, err
	}
	pod := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Annotations: h.annotations}, Spec: corev1.PodSpec{
		ServiceAccountName: h.ServiceAccount,
		InitContainers:     h.gateway.Containers[:1],
		Containers:         append([]corev1.Container{h.server}, h.gateway.Containers[1:]...),
		Volumes:            h.gateway.Volumes,
	}}
	h.Add(plan.YAMLFile("sidecar-patch.yaml",
		"for kubectl patch --patch-file, on the workload whose container is named kube-apiserver",
		map[string]map[string]corev1.PodTemplateSpec{"spec": {"template": pod}}))
	h.Files = append(h.Files, h.Steps...)
	h.Notef("The patch replaces the pod's ServiceAccount.")
	h.Notef("The patch removes nothing. If the pod has another KMS plugin whose socket the gateway takes over, " +
		"such as aws-encryption-provider, remove its container in the same change.")
	return h.Output, h.Err
}

func newHosted(o plan.Options, name string) (h *hosted, err error) {
	if len(validation.IsDNS1123Label(o.Namespace)) > 0 {
		return nil, fmt.Errorf("--namespace must name the hosted control plane's namespace, not %q", o.Namespace)
	}
	if len(validation.IsDNS1123Subdomain(o.ServiceAccount)) > 0 {
		return nil, fmt.Errorf(
			"--service-account must be a name of lower-case letters, digits, - and ., not %q", o.ServiceAccount)
	}
	h = &hosted{name: name, server: corev1.Container{Name: "kube-apiserver"}}
	h.Plan, err = plan.New(o, plan.Layout{Hosted: true})
	if err != nil {
		return nil, err
	}
	if err := h.addGateway(); err != nil {
		return nil, err
	}
	h.annotations = h.ConfigAnnotation()
	h.Add(plan.YAMLFile("configmap.yaml", applyToManagement, corev1.ConfigMap{
		TypeMeta: typeOf("v1", "ConfigMap"), ObjectMeta: h.meta(name),
		Data: map[string]string{path.Base(plan.ConfigPath): string(h.ConfigFile.Data)},
	}))
	return h, h.addIdentity()
}

func (h *hosted) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Namespace: h.Namespace}
}

func (h *hosted) addAccount() {
	h.Add(plan.YAMLFile("serviceaccount.yaml", applyToManagement, serviceAccount(h.meta(h.ServiceAccount))))
}
