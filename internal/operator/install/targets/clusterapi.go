package targets

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	manifestsDir = "/etc/kubernetes/manifests"
	podPath      = manifestsDir + "/kms-gateway.yaml"
	// manifestsCheck is how older versions of kubeadm join refuse a machine that has a static pod already.
	manifestsCheck = "DirAvailable--etc-kubernetes-manifests"
)

// ClusterAPI generates a merge patch of a KubeadmControlPlane for each step. Such a patch
// replaces a list, so each holds the object's own entries too.
func ClusterAPI(o plan.Options) (plan.Output, error) {
	present, err := readControlPlane(o.ClusterFile)
	if err != nil {
		return plan.Output{}, err
	}
	p, err := staticPod(o)
	if err != nil {
		return plan.Output{}, err
	}
	base, encryptionAt, err := wireControlPlane(present, p)
	if err != nil {
		return plan.Output{}, err
	}
	own := present.Spec.Config.Files
	if err := cmp.Or(checkOtherPlugins(own, p), checkPresentEncryption(own, encryptionAt, p)); err != nil {
		return plan.Output{}, err
	}
	files, err := followControlPlane(own, p)
	if err != nil {
		return plan.Output{}, err
	}
	for _, step := range p.Steps {
		more, err := stepFiles(base, own, step, []placement{
			{plan.ConfigPath, p.Files[0]}, {podPath, p.Files[1]}, {encryptionAt, step},
		})
		if err != nil {
			return plan.Output{}, err
		}
		files = append(files, more...)
	}
	return plan.Output{Files: files, Implied: slices.Concat(p.Files, p.Steps), Notes: append(p.Notes,
		"Each patch replaces every control-plane machine. Wait until no old machine is left before you go on.",
		"The patches hold whole lists. If the object's files, flags or volumes change, generate them again.",
	)}, nil
}

// wireControlPlane returns what the patches of all steps share, and where a machine keeps its EncryptionConfiguration.
func wireControlPlane(present controlPlane, p *plan.Plan) (base controlPlane, encryptionAt string, err error) {
	server, err := readAPIServer(present.Spec.Config.Cluster.APIServer, present.argsFormat())
	if err != nil {
		return base, "", fmt.Errorf("--cluster: extraArgs or extraVolumes is not in the form of %s; %s",
			present.APIVersion, saveControlPlane)
	}
	if server.arg(providerFlag) != "" && p.EncryptionConfigFile == "" {
		return base, "", errEncrypts
	}
	if server.arg(providerFlag) == "" && p.EncryptionConfigFile != "" {
		p.Notef("The object does not set " + providerFlag + ". If the API server gets that flag " +
			"in another way, such as a kubeadm patch, remove that, or it may hide these steps.")
	}
	// A step takes effect on new machines, not by a reload or a restart.
	if _, err := server.wire(p, kubeversion.Parse(present.Spec.Version)); err != nil {
		return base, "", err
	}
	base.TypeMeta = present.TypeMeta
	base.Metadata.Name, base.Metadata.Namespace = present.Metadata.Name, present.Metadata.Namespace
	base.Spec.Config.Join.Node.Ignored = ignoreManifestsCheck(present.Spec.Config.Join.Node.Ignored)
	base.Spec.Config.Cluster.APIServer = server.write(nil, present.argsFormat())
	return base, server.hostPath(server.arg(providerFlag)), nil
}

// ignoreManifestsCheck adds nothing beside "all", which kubeadm wants alone.
func ignoreManifestsCheck(ignored []string) []string {
	if slices.ContainsFunc(ignored, func(check string) bool {
		return strings.EqualFold(check, manifestsCheck) || strings.EqualFold(check, "all")
	}) {
		return ignored
	}
	return append(ignored, manifestsCheck)
}

// stepFiles returns the Secrets that a step's patch refers to, and then the patch.
func stepFiles(patch controlPlane, own []fields, step plan.File, placements []placement) ([]plan.File, error) {
	suffix := strings.TrimPrefix(step.Name, "encryption-config")
	entries := slices.DeleteFunc(slices.Clone(own), func(entry fields) bool {
		return slices.ContainsFunc(placements, func(p placement) bool { return p.path == entryPath(entry) })
	})
	secret := map[string][]byte{}
	name := secretName(patch.Metadata.Name, placements)
	for _, p := range placements {
		entries = append(entries, p.entry(name, secret))
	}
	patch.Spec.Config.Files = entries
	file, err := plan.YAMLFile("patch"+suffix, step.Purpose+"; for kubectl patch --type merge", patch)
	file.Secret = true // Nothing says what the object's own files and flags hold.
	if err != nil || len(secret) == 0 {
		return []plan.File{file}, err
	}
	meta := metav1.ObjectMeta{Name: name, Namespace: patch.Metadata.Namespace}
	// Without it, clusterctl move leaves the Secret behind.
	meta.Labels = map[string]string{"clusterctl.cluster.x-k8s.io/move": ""}
	first, err := secretFile(suffix, meta, secret)
	first.Secret = true
	return []plan.File{first, file}, err
}
