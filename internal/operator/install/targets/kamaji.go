package targets

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

const (
	encryptionVolume = plan.Name + "-encryption"
	encryptionKey    = "config.yaml"
)

// Kamaji generates a merge patch of a TenantControlPlane for each step. Such a patch
// replaces a list, so each holds the object's own entries too.
func Kamaji(o plan.Options) (plan.Output, error) {
	t, err := readTenant(o.ClusterFile)
	if err != nil {
		return plan.Output{}, err
	}
	if own := t.Metadata.Namespace; own != "" && o.Namespace != "" && own != o.Namespace {
		return plan.Output{}, fmt.Errorf("--cluster is in the namespace %q; remove --namespace", own)
	}
	h, err := newHosted(t.withDefaults(o), t.objectName())
	if err != nil {
		return plan.Output{}, err
	}
	if h.ServiceAccount == h.name {
		h.addAccount()
	}
	if err := cmp.Or(h.addAgent(), t.checkEncryption(h.Plan), t.checkMounts(h.server)); err != nil {
		return plan.Output{}, err
	}
	for _, step := range h.Steps {
		suffix := strings.TrimPrefix(step.Name, "encryption-config")
		name := t.secretName(step.Data)
		file, err := secretFile(suffix, h.meta(name), map[string][]byte{encryptionKey: step.Data})
		file.Secret = step.Secret
		h.Add(file, err)
		file, err = plan.YAMLFile("patch"+suffix, step.Purpose+"; for kubectl patch --type merge", t.patch(h, name))
		file.Secret = true // Nothing says what the object's own flags and variables hold.
		h.Add(file, err)
		step.Purpose = "that Secret's content, for the next run's --encryption-config"
		h.Add(step, nil)
	}
	h.Notef("Each patch replaces the control plane's pods. Wait until no old pod is left before you go on.")
	h.Notef("The patches hold whole lists. If the object's containers, flags or volumes change, generate them again.")
	return h.Output, h.Err
}

// withDefaults fills in what the object says. A ServiceAccount of its own stays.
func (t tenant) withDefaults(o plan.Options) plan.Options {
	o.Namespace = cmp.Or(t.Metadata.Namespace, o.Namespace)
	if own := t.Spec.ControlPlane.Deployment.Account; own != "default" {
		o.ServiceAccount = cmp.Or(o.ServiceAccount, own)
	}
	o.ServiceAccount = cmp.Or(o.ServiceAccount, t.objectName())
	if o.Agent {
		o.KubeconfigSecret = cmp.Or(o.KubeconfigSecret, t.Metadata.Name+"-admin-kubeconfig/admin.svc")
		o.EncryptionVolume = encryptionVolume + "/" + encryptionKey
		o.NodeServer = fmt.Sprint("https://127.0.0.1:", cmp.Or(t.Spec.Network.Port, 6443))
	}
	return o
}

// secretName follows an EncryptionConfiguration's meaning, so that a step replaces the pods.
func (t tenant) secretName(encryption []byte) string {
	plain, _ := yaml.YAMLToJSON(encryption) // It has been parsed before.
	sum := sha256.Sum256(plain)
	return fmt.Sprintf("%s-%x", t.objectName(), sum[:5])
}

func isProviderArg(arg string) bool {
	name, _, _ := strings.Cut(arg, "=")
	return name == "--"+providerFlag
}

// checkEncryption keeps the patches from replacing providers that the steps lack.
func (t tenant) checkEncryption(p *plan.Plan) error {
	pod := t.Spec.ControlPlane.Deployment
	switch {
	case !slices.ContainsFunc(pod.Args.APIServer, isProviderArg):
		return nil
	case slices.Contains(pod.Args.APIServer, "--"+providerFlag):
		return errors.New("--cluster: join --" + providerFlag + " and its value with =")
	case p.EncryptionConfigFile == "":
		return errors.New("the object sets --" + providerFlag + "; give that file's content as --encryption-config")
	}
	given, err := encryptionfile.Read(p.EncryptionConfigFile)
	if err != nil {
		return err
	}
	for _, entry := range pod.Volumes {
		var name string
		var source corev1.SecretVolumeSource
		if err := cmp.Or(get(entry, "name", &name), get(entry, "secret", &source)); err != nil {
			return err
		}
		if name == encryptionVolume && source.SecretName != t.secretName(given.Text) {
			return fmt.Errorf("--encryption-config differs from the Secret %s, which the API server reads; "+
				"give its content, so that the cluster's data stays readable", source.SecretName)
		}
	}
	return nil
}

// checkMounts refuses to put the gateway beside a plugin that has its socket.
func (t tenant) checkMounts(server corev1.Container) error {
	for _, entry := range foreign(t.Spec.ControlPlane.Deployment.Mounts.APIServer) {
		var at string
		if err := get(entry, "mountPath", &at); err != nil {
			return err
		}
		isThere := func(m corev1.VolumeMount) bool { return m.MountPath == path.Clean(at) }
		if slices.ContainsFunc(server.VolumeMounts, isThere) {
			return fmt.Errorf("the API server has a volume at %q, where the gateway's socket is; remove that mount "+
				"and its plugin from this copy of --cluster, and each new pod has the gateway in their place", at)
		}
	}
	return nil
}

// patch adds to the tenant's pod, and has its API server read the EncryptionConfiguration in a Secret.
func (t tenant) patch(h *hosted, secret string) tenant {
	t.Metadata.Owners, t.Spec.Network.Port = nil, 0
	pod := &t.Spec.ControlPlane.Deployment
	pod.Account, pod.Metadata.Annotations = h.ServiceAccount, h.annotations
	pod.Args.APIServer = append(slices.DeleteFunc(slices.Clone(pod.Args.APIServer), isProviderArg),
		"--"+providerFlag+"="+path.Join(hostedEncryptionDir, encryptionKey))
	volume := corev1.Volume{Name: encryptionVolume}
	volume.Secret = &corev1.SecretVolumeSource{SecretName: secret}
	mount := corev1.VolumeMount{Name: encryptionVolume, MountPath: hostedEncryptionDir, ReadOnly: true}
	pod.InitContainers = replaceOurs(pod.InitContainers, h.gateway.Containers[:1])
	pod.Containers = replaceOurs(pod.Containers, h.gateway.Containers[1:])
	pod.Volumes = replaceOurs(pod.Volumes, append(slices.Clip(h.gateway.Volumes), volume))
	pod.Mounts.APIServer = replaceOurs(pod.Mounts.APIServer, append(slices.Clip(h.server.VolumeMounts), mount))
	return t
}
