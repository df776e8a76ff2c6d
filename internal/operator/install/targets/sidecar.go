package targets

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const applyToManagement = "apply to the management cluster"

// hosted is what adds the gateway to the pod of a hosted API server, whoever owns that pod.
type hosted struct {
	bundle
	plan *plan.Plan
	// name is that of the ConfigMap, and begins those of the other objects.
	name string
	// pod is the part of a pod template that is added. Its first container is the API server.
	pod *corev1.PodTemplateSpec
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
	h.add(plan.YAMLFile("sidecar-patch.yaml",
		"for kubectl patch --patch-file, on the workload whose container is named kube-apiserver",
		map[string]map[string]*corev1.PodTemplateSpec{"spec": {"template": h.pod}}))
	return plan.Output{
		Files: slices.Concat(h.Files, h.plan.Steps),
		Notes: slices.Concat(h.plan.Notes, h.Notes, []string{
			"The patch replaces the pod's ServiceAccount.",
			"The patch removes nothing. If the pod has another KMS plugin whose socket the gateway takes over, " +
				"such as aws-encryption-provider, remove its container in the same change.",
		}),
	}, h.err
}

func newHosted(o plan.Options, name string) (h *hosted, err error) {
	if len(validation.IsDNS1123Label(o.Namespace)) > 0 {
		return nil, fmt.Errorf("--namespace must name the hosted control plane's namespace, not %q", o.Namespace)
	}
	if len(validation.IsDNS1123Subdomain(o.ServiceAccount)) > 0 {
		return nil, fmt.Errorf(
			"--service-account must be a name of lower-case letters, digits, - and ., not %q", o.ServiceAccount)
	}
	h = &hosted{name: name}
	h.plan, err = plan.New(o, plan.Layout{HealthAddress: ":8083", Hosted: true})
	if err != nil {
		return nil, err
	}
	h.pod, err = sidecarPod(h.plan, name)
	if err != nil {
		return nil, err
	}
	h.add(plan.YAMLFile("configmap.yaml", applyToManagement, corev1.ConfigMap{
		TypeMeta: typeOf("v1", "ConfigMap"), ObjectMeta: h.meta(name),
		Data: map[string]string{path.Base(h.plan.ConfigPath): string(h.plan.ConfigFile.Data)},
	}))
	return h, addIdentity(&h.bundle, h.plan, h.pod)
}

func (h *hosted) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Namespace: h.plan.Namespace}
}

func (h *hosted) addAccount() {
	h.add(plan.YAMLFile("serviceaccount.yaml", applyToManagement, corev1.ServiceAccount{
		TypeMeta: typeOf("v1", "ServiceAccount"), ObjectMeta: h.meta(h.plan.ServiceAccount),
	}))
}

// sidecarPod returns the gateway's part of a pod. The names of the objects that it mounts begin with prefix.
func sidecarPod(p *plan.Plan, prefix string) (*corev1.PodTemplateSpec, error) {
	gateway, volumes, err := p.Container()
	if err != nil {
		return nil, err
	}
	if host := gateway.LivenessProbe.HTTPGet.Host; host == "localhost" || net.ParseIP(host).IsLoopback() {
		return nil, errors.New("the kubelet cannot probe a sidecar on loopback; give --metrics-address :8083")
	}
	// As a restartable init container it starts before the API server and stops after it.
	gateway.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	setSidecarUser(p, gateway.SecurityContext)
	server := corev1.Container{Name: "kube-apiserver"}
	for i, mount := range gateway.VolumeMounts {
		var source corev1.VolumeSource
		switch {
		case !mount.ReadOnly:
			source.EmptyDir = &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}
			server.VolumeMounts = append(server.VolumeMounts, mount)
		case mount.MountPath == path.Dir(p.ConfigPath):
			source.Projected = &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{{
				ConfigMap: &corev1.ConfigMapProjection{
					LocalObjectReference: corev1.LocalObjectReference{Name: prefix},
				},
			}}}
		default:
			source.Projected = &corev1.ProjectedVolumeSource{}
		}
		if *volumes[i].HostPath.Type == corev1.HostPathFile {
			gateway.VolumeMounts[i].SubPath = path.Base(mount.MountPath)
		}
		var items []corev1.KeyToPath
		secret := prefix + strings.TrimPrefix(mount.Name, plan.Name)
		for _, name := range p.NamedFiles() {
			if name != mount.MountPath && path.Dir(name) != mount.MountPath {
				continue
			}
			key := path.Base(name)
			if source.Projected == nil || len(validation.IsConfigMapKey(key)) > 0 {
				return nil, fmt.Errorf("%q cannot come from a Secret; "+
					"keep it out of the socket's directory, and name it with letters, digits and -_. alone", name)
			}
			items = append(items, corev1.KeyToPath{Key: key, Path: key, Mode: new(int32(0o440))})
			p.Notes = append(p.Notes, fmt.Sprintf("Put %q in the Secret %s, under the key %s.", name, secret, key))
		}
		if len(items) > 0 {
			source.Projected.Sources = append(source.Projected.Sources, corev1.VolumeProjection{
				Secret: &corev1.SecretProjection{
					LocalObjectReference: corev1.LocalObjectReference{Name: secret},
					Items:                items,
				},
			})
		}
		volumes[i].VolumeSource = source
	}
	emptyDirs, err := mountEmptyDirs(p, &gateway)
	if err != nil {
		return nil, err
	}
	return &corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Annotations: p.ConfigAnnotation()},
		Spec: corev1.PodSpec{
			ServiceAccountName: p.ServiceAccount,
			InitContainers:     []corev1.Container{gateway},
			Containers:         []corev1.Container{server},
			Volumes:            slices.Concat(volumes, emptyDirs),
		},
	}, nil
}

// addIdentity gives the pod its AWS role, and adds the files that set the role up.
func addIdentity(b *bundle, p *plan.Plan, pod *corev1.PodTemplateSpec) error {
	statements, err := p.Statements()
	irsa := p.OIDCProvider != "" || len(p.RoleARNs) > 0 || len(p.PolicyARNs) > 0
	switch {
	case err != nil:
		return err
	case len(statements) == 0 && (irsa || p.Kube2IAMRole != ""):
		return errors.New("the config has no AWS backend; remove the flags that give it an AWS role")
	case len(statements) == 0:
		return nil
	case irsa == (p.Kube2IAMRole != ""):
		return errors.New("give either --oidc-provider and --role-arn, for IRSA, or --kube2iam-role")
	}
	b.add(plan.JSONFile("iam-policy.json", "the permissions of the gateway's role", plan.NewPolicy(statements...)))
	if irsa {
		return addIRSA(b, p, pod, statements)
	}
	role := p.Kube2IAMRole
	if !plan.IsIAM(role, "role") &&
		(strings.Contains(role, ":") || !plan.IsIAM("arn:aws:iam::000000000000:role/"+role, "role")) {
		return fmt.Errorf("--kube2iam-role must be a role's name or ARN, not %q", role)
	}
	pod.Annotations["iam.amazonaws.com/role"] = p.Kube2IAMRole
	b.Notes = append(b.Notes,
		"The role must trust the nodes' role. "+
			"Until kube2iam runs on a node, a pod may get the node's own role; allowedRoles in a --config refuses it.")
	return nil
}
