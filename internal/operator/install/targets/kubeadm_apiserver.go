package targets

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	providerFlag = "encryption-provider-config"
	reloadFlag   = providerFlag + "-automatic-reload"
	gatesFlag    = "feature-gates"
	// encryptionPath is for a cluster that has no EncryptionConfiguration yet.
	encryptionPath = "/etc/kubernetes/encryption/config.yaml"
	restartCommand = "crictl stop $(crictl ps -q --name kube-apiserver)"
)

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

// apiServer is the flags and mounts that kubeadm adds to kube-apiserver. The zero value is a new cluster's.
type apiServer struct {
	args    []extraArg
	volumes []extraVolume
}

// wire adds the flags and the mounts that an API server of this version lacks, and adds to the plan's notes.
func (s *apiServer) wire(p *plan.Plan, minor kubeversion.Minor) error {
	if err := p.CheckVersion(minor); err != nil {
		return err
	}
	if s.arg(providerFlag) == "" {
		s.setArg(providerFlag, encryptionPath)
		if err := s.mount(path.Dir(encryptionPath)); err != nil {
			return err
		}
	} else if p.EncryptionConfigFile == "" {
		return errors.New("the cluster has an EncryptionConfiguration already; " +
			"give it as --encryption-config, so that its data stays readable")
	}
	for _, dir := range p.SocketDirs() {
		if err := s.mount(dir); err != nil {
			return err
		}
	}
	if p.Uses("v1") && minor.Has(kubeversion.KMSv1Off) {
		s.allowKMSv1()
	}
	if !minor.Has(kubeversion.LivezWithoutKMS) {
		p.Notes = append(p.Notes, fmt.Sprintf("Before Kubernetes %s, a KMS outage that the gateway cannot hide "+
			"restarts the API server, whose /livez checks the KMS. Patch its liveness and startup probes "+
			"to exclude that check; doctor names it.", kubeversion.LivezWithoutKMS))
	}
	return s.reload(p, minor)
}

// reload has the API server watch its EncryptionConfiguration where it can, and says how a step takes effect.
func (s *apiServer) reload(p *plan.Plan, minor kubeversion.Minor) error {
	reloadable, err := p.Reloadable()
	if err != nil {
		return err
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
		p.Notes = append(p.Notes, "With "+reloadFlag+", the API server takes each step within about a minute.")
		return nil
	}
	p.Notes = append(p.Notes, "The API server will not reload its EncryptionConfiguration, since "+obstacle+
		", and kubeadm does not restart it for a new one. After each step, run '"+restartCommand+
		"' on each node in turn.")
	return nil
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

// mount shows the API server a directory of the host, at the same path.
func (s *apiServer) mount(dir string) error {
	if i := s.volumeAt(dir); i >= 0 {
		if path.Clean(s.volumes[i].HostPath) != dir {
			return fmt.Errorf("the API server sees the host's %q at %q, where the gateway's socket or "+
				"the EncryptionConfiguration is; make hostPath equal mountPath", s.volumes[i].HostPath, dir)
		}
		return nil
	}
	name := plan.Name
	for n := 2; slices.ContainsFunc(s.volumes, func(v extraVolume) bool { return v.Name == name }); n++ {
		name = fmt.Sprint(plan.Name, "-", n)
	}
	s.volumes = append(s.volumes, extraVolume{name, dir, dir, true, "DirectoryOrCreate"})
	return nil
}
