package targets

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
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
	p, gateway, err := staticPod(o)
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
			{p.ConfigPath, gateway[0]}, {podPath, gateway[1]}, {encryptionAt, step},
		})
		if err != nil {
			return plan.Output{}, err
		}
		files = append(files, more...)
	}
	return plan.Output{Files: files, Implied: slices.Concat(gateway, p.Steps), Notes: append(p.Notes,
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
		p.Notes = append(p.Notes, "The object does not set "+providerFlag+". If the API server gets that flag "+
			"in another way, such as a kubeadm patch, remove that, or it may hide these steps.")
	}
	if err := server.wire(p, kubeversion.Parse(present.Spec.Version)); err != nil {
		return base, "", err
	}
	// A step takes effect on new machines, not by a reload or a restart.
	p.Notes = slices.DeleteFunc(p.Notes, func(note string) bool {
		return strings.Contains(note, reloadFlag) || strings.Contains(note, restartCommand)
	})
	base.TypeMeta = present.TypeMeta
	base.Metadata.Name, base.Metadata.Namespace = present.Metadata.Name, present.Metadata.Namespace
	base.Spec.Config.Join.Node.Ignored = ignoreManifestsCheck(present.Spec.Config.Join.Node.Ignored)
	base.Spec.Config.Cluster.APIServer = fields{}
	err = server.write(base.Spec.Config.Cluster.APIServer, present.argsFormat())
	return base, server.hostPath(server.arg(providerFlag)), err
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

// hostPath follows the innermost volume. kubeadm's own mounts have the same path on both sides.
func (s *apiServer) hostPath(name string) string {
	name = path.Clean(name)
	onHost, innermost := name, ""
	for _, v := range s.volumes {
		at := path.Clean(v.MountPath)
		if (name == at || mounts.Within(name, at)) && len(at) > len(innermost) {
			onHost, innermost = path.Join(v.HostPath, strings.TrimPrefix(name, at)), at
		}
	}
	return onHost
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
		entry, err := p.entry(name, secret)
		if err != nil {
			return nil, err
		}
		entries = append(entries, entry)
	}
	patch.Spec.Config.Files = entries
	file, err := plan.YAMLFile("patch"+suffix, step.Purpose+"; for kubectl patch --type merge", patch)
	file.Secret = true // Nothing says what the object's own files and flags hold.
	if err != nil || len(secret) == 0 {
		return []plan.File{file}, err
	}
	first, err := plan.YAMLFile("secret"+suffix, "apply to the management cluster before "+file.Name,
		fileSecret(name, patch.Metadata.Namespace, secret))
	first.Secret = true
	return []plan.File{first, file}, err
}
