package targets

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	providerFlag = "encryption-provider-config"
	reloadFlag   = providerFlag + "-automatic-reload"
	gatesFlag    = "feature-gates"
	// encryptionPath is for a cluster that has no EncryptionConfiguration yet.
	encryptionPath = "/etc/kubernetes/encryption/config.yaml"
)

var errEncrypts = errors.New("the cluster has an EncryptionConfiguration already; " +
	"give it as --encryption-config, so that its data stays readable")

type extraArg struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

type extraVolume struct {
	Name      string `json:"name"`
	HostPath  string `json:"hostPath"`
	MountPath string `json:"mountPath"`
	ReadOnly  bool   `json:"readOnly,omitempty"`
	PathType  string `json:"pathType,omitempty"`
}

// holds reports whether a clean path in the container is in the volume.
func (v extraVolume) holds(name string) bool {
	return name == path.Clean(v.MountPath) || mounts.Within(name, v.MountPath)
}

// apiServer is the flags and mounts that kubeadm adds to kube-apiserver.
type apiServer struct {
	args    []extraArg
	volumes []extraVolume
	// certificates is a directory that kubeadm mounts by itself.
	certificates string
}

// keepPath has the flag name the file where the nodes have it, even if it was only typed into their pods.
func (s *apiServer) keepPath(p *plan.Plan) error {
	flag, onHost := s.arg(providerFlag), cmp.Or(p.NodeEncryptionConfig, inPlace(p.EncryptionConfigFile))
	switch {
	case flag != "" && p.NodeEncryptionConfig != "" && s.hostPath(flag) != path.Clean(onHost):
		return fmt.Errorf("the nodes keep their EncryptionConfiguration at %q, but kubeadm would give the API server "+
			"%q; correct %s in --cluster", onHost, s.hostPath(flag), providerFlag)
	case flag != "" && p.EncryptionConfigFile == "":
		return errEncrypts
	case flag != "":
		return nil
	case onHost == "" && p.EncryptionConfigFile != "":
		return errors.New("the cluster encrypts, but its ClusterConfiguration does not set " + providerFlag +
			"; give the file's path on the nodes as --node-encryption-config")
	}
	onHost = cmp.Or(onHost, encryptionPath)
	s.setArg(providerFlag, onHost)
	return plan.CheckPath("--node-encryption-config", onHost)
}

// mountEncryption shows the API server its EncryptionConfiguration, unless a volume does.
func (s *apiServer) mountEncryption() error {
	name := path.Clean(s.arg(providerFlag))
	switch {
	case slices.ContainsFunc(s.allVolumes(), func(v extraVolume) bool { return v.holds(name) }):
		return nil
	case plan.Crowded(path.Dir(name)):
		return s.mount(name, "File")
	}
	return s.mount(path.Dir(name), "DirectoryOrCreate")
}

func (s *apiServer) allVolumes() []extraVolume {
	return append(slices.Clip(s.volumes), extraVolume{"k8s-certs", s.certificates, s.certificates, true, ""})
}

// pod is as much of the pod that kubeadm will make as doctor looks at.
func (s *apiServer) pod(version string) (plan.File, error) {
	c := corev1.Container{Name: "kube-apiserver", Image: "kube-apiserver:" + version}
	spec := corev1.PodSpec{HostNetwork: true}
	for _, arg := range s.args {
		c.Args = append(c.Args, "--"+arg.Name+"="+arg.Value)
	}
	for _, v := range s.allVolumes() {
		source := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: v.HostPath}}
		spec.Volumes = append(spec.Volumes, corev1.Volume{Name: v.Name, VolumeSource: source})
		c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: v.Name, MountPath: path.Clean(v.MountPath)})
	}
	spec.Containers = []corev1.Container{c}
	return plan.YAMLFile("kube-apiserver.yaml", "", corev1.Pod{Spec: spec})
}

// wire adds the flags and the mounts that an API server of this version lacks, and adds to the plan's notes.
// It returns the note of reload.
func (s *apiServer) wire(p *plan.Plan, minor kubeversion.Minor) (string, error) {
	if err := p.CheckVersion(minor); err != nil {
		return "", err
	}
	s.setArg(providerFlag, cmp.Or(s.arg(providerFlag), encryptionPath))
	if err := s.mountEncryption(); err != nil {
		return "", err
	}
	// A mount of the socket itself would cover its directory's, and goes dead when the gateway restarts.
	s.volumes = slices.DeleteFunc(s.volumes, func(v extraVolume) bool {
		return slices.Contains(p.Sockets(), path.Clean(v.MountPath))
	})
	for _, dir := range p.SocketDirs() {
		if err := s.mount(dir, "DirectoryOrCreate"); err != nil {
			return "", err
		}
	}
	if p.Uses("v1") && minor.Has(kubeversion.KMSv1Off) {
		s.allowKMSv1()
	}
	if !minor.Has(kubeversion.LivezWithoutKMS) {
		p.Notef("Before Kubernetes %s, a KMS outage that the gateway cannot hide "+
			"restarts the API server, whose /livez checks the KMS. Patch its liveness and startup probes "+
			"to exclude that check; doctor names it.", kubeversion.LivezWithoutKMS)
	}
	return s.reload(p, minor)
}

// reload has the API server watch its EncryptionConfiguration where it can, and says how a step takes effect.
func (s *apiServer) reload(p *plan.Plan, minor kubeversion.Minor) (string, error) {
	reloadable, err := p.Reloadable()
	if err != nil {
		return "", err
	}
	given := s.arg(reloadFlag)
	on, _ := strconv.ParseBool(given)
	var obstacle string
	switch {
	case !minor.Has(kubeversion.AutomaticReload):
		obstacle = "Kubernetes " + minor.String() + " cannot"
	case given != "" && !on:
		obstacle = reloadFlag + " is off"
	case !reloadable:
		obstacle = "two KMS providers share a name"
	case s.volumeAt(s.arg(providerFlag)) >= 0:
		obstacle = "the file is mounted without its directory"
	default:
		s.setArg(reloadFlag, "true")
		return "With " + reloadFlag + ", the API server takes each step within about a minute.", nil
	}
	return "The API server will not reload its EncryptionConfiguration, since " + obstacle +
		", and kubeadm does not restart it for a new one. After each step, " +
		"run 'crictl stop $(crictl ps -q --name kube-apiserver)' on each node in turn.", nil
}

// allowKMSv1 keeps every other feature gate.
func (s *apiServer) allowKMSv1() {
	var gates []string
	for gate := range strings.SplitSeq(s.arg(gatesFlag), ",") {
		name, _, _ := strings.Cut(gate, "=")
		name = strings.TrimSpace(name)
		if name != "" && name != "KMSv1" {
			gates = append(gates, gate)
		}
	}
	s.setArg(gatesFlag, strings.Join(append(gates, "KMSv1=true"), ","))
}

// lastArg finds the one that wins, where a flag is given twice.
func (s *apiServer) lastArg(name string) int {
	for i, arg := range slices.Backward(s.args) {
		if arg.Name == name {
			return i
		}
	}
	return -1
}

func (s *apiServer) arg(name string) string {
	if i := s.lastArg(name); i >= 0 {
		return s.args[i].Value
	}
	return ""
}

func (s *apiServer) setArg(name, value string) {
	if i := s.lastArg(name); i >= 0 {
		s.args[i].Value = value
		return
	}
	s.args = append(s.args, extraArg{name, value})
}

func (s *apiServer) volumeAt(at string) int {
	return slices.IndexFunc(s.volumes, func(v extraVolume) bool { return path.Clean(v.MountPath) == path.Clean(at) })
}

// mount shows the API server a path of the host, at the same path.
func (s *apiServer) mount(dir, pathType string) error {
	if i := s.volumeAt(dir); i >= 0 {
		if path.Clean(s.volumes[i].HostPath) != dir {
			return fmt.Errorf("the API server sees the host's %q at %q, where the gateway's socket or "+
				"the EncryptionConfiguration is; make hostPath equal mountPath", s.volumes[i].HostPath, dir)
		}
		return nil
	}
	name := plan.UnusedName(s.volumes, func(v extraVolume) string { return v.Name })
	s.volumes = append(s.volumes, extraVolume{name, dir, dir, true, pathType})
	return nil
}

// hostPath follows the innermost volume. kubeadm's own mounts have the same path on both sides.
func (s *apiServer) hostPath(name string) string {
	name = path.Clean(name)
	onHost, innermost := name, ""
	for _, v := range s.volumes {
		if at := path.Clean(v.MountPath); v.holds(name) && len(at) > len(innermost) {
			onHost, innermost = path.Join(v.HostPath, strings.TrimPrefix(name, at)), at
		}
	}
	return onHost
}
