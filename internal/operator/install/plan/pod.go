package plan

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// Name names the pod, its container and the unit.
const Name = "kms-gateway"

// Literal keeps the kubelet from expanding $(VAR) in an argument or a variable's value.
func Literal(s string) string { return strings.ReplaceAll(s, "$", "$$") }

// Crowded reports whether a directory is known to hold much that is not the gateway's.
func Crowded(dir string) bool {
	return slices.Contains([]string{
		"/", "/etc", "/run", "/var", "/var/run", "/var/lib", "/tmp", "/root", "/srv", "/etc/ssl/certs",
		"/etc/ssl/private", "/etc/kubernetes", "/etc/kubernetes/pki", "/srv/kubernetes",
		"/srv/kubernetes/kube-apiserver",
	}, dir)
}

// Container returns the hardened container, and the host paths that it
// mounts. stateDir and keyCacheDir are left to the caller.
func (p *Plan) Container() (corev1.Container, []corev1.Volume, error) {
	if err := CheckImage(p.Image); err != nil {
		return corev1.Container{}, nil, err
	}
	probe, probeErr := p.liveness()
	group, groupErr := p.socketGroup()
	c := corev1.Container{
		Name:          Name,
		Image:         p.Image,
		Command:       []string{"/kms-gateway"},
		Args:          []string{Literal("--config=" + p.ConfigPath)},
		LivenessProbe: probe,
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse("50m"), corev1.ResourceMemory: resource.MustParse("64Mi"),
		}},
		SecurityContext: &corev1.SecurityContext{
			ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false), RunAsGroup: group,
			Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	}
	if p.OTLPEndpoint != "" {
		c.Env = []corev1.EnvVar{{Name: "OTEL_EXPORTER_OTLP_ENDPOINT", Value: Literal(p.OTLPEndpoint)}}
	}
	var volumes []corev1.Volume
	mount := func(name, at string, kind corev1.HostPathType) {
		if !slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == at }) {
			name = Name + "-" + name
			c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{
				Name:      name,
				MountPath: at,
				ReadOnly:  kind != corev1.HostPathDirectoryOrCreate,
			})
			volumes = append(volumes, corev1.Volume{
				Name:         name,
				VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: at, Type: &kind}},
			})
		}
	}
	for i, dir := range append(p.SocketDirs(), p.pluginDirs()...) {
		mount(fmt.Sprint("socket-", i), dir, corev1.HostPathDirectoryOrCreate)
	}
	mount("config", path.Dir(p.ConfigPath), corev1.HostPathDirectory)
	for i, name := range p.NamedFiles() {
		// Only a mounted directory shows a file that is replaced by renaming.
		if dir := path.Dir(name); Crowded(dir) {
			mount(fmt.Sprint("file-", i), name, corev1.HostPathFile)
			p.notef("%q is mounted alone, so the pod will not see it replaced. "+
				"To rotate it, give it a directory of its own.", name)
		} else {
			mount(fmt.Sprint("file-", i), dir, corev1.HostPathDirectory)
		}
	}
	return c, volumes, cmp.Or(probeErr, groupErr)
}

// pluginDirs lists where the sockets of the other plugins among the backends are.
func (p *Plan) pluginDirs() (dirs []string) {
	for _, k := range p.Config.Keyrings {
		for _, b := range k.Backends {
			if b.Plugin == nil {
				continue
			}
			if socket := kmsclient.Address(b.Plugin.Socket); path.IsAbs(socket) {
				dirs = append(dirs, path.Dir(socket))
			}
		}
	}
	return dirs
}

func (p *Plan) liveness() (*corev1.Probe, error) {
	address := *p.Config.HealthAddress
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	host, portText, _ := net.SplitHostPort(address)
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return nil, fmt.Errorf("a pod's liveness probe needs a fixed health port, not %q; "+
			"give --metrics-address HOST:PORT", *p.Config.HealthAddress)
	}
	if net.ParseIP(host).IsUnspecified() {
		host = ""
	}
	return &corev1.Probe{
		ProbeHandler: corev1.ProbeHandler{
			HTTPGet: &corev1.HTTPGetAction{Host: host, Port: intstr.FromInt32(int32(port)), Path: "/livez"},
		},
		TimeoutSeconds: 5, PeriodSeconds: 10, FailureThreshold: 6,
	}, nil
}

// socketGroup is the group to run in: with no capabilities, a process can give a socket to no other.
func (p *Plan) socketGroup() (group *int64, err error) {
	for _, k := range p.Config.Keyrings {
		if k.SocketGroup == "" {
			continue
		}
		gid, err := strconv.ParseInt(k.SocketGroup, 10, 32)
		if err != nil || (group != nil && *group != gid) {
			return nil, errors.New("in a pod, socketGroup must be a number, and the same for all keyrings")
		}
		group = &gid
	}
	return group, nil
}

// ConfigAnnotation changes with the config, so that a new config restarts the pod.
func (p *Plan) ConfigAnnotation() map[string]string {
	return map[string]string{"kms-gateway.internal/config-sha256": fmt.Sprintf("%x", sha256.Sum256(p.ConfigFile.Data))}
}

// StaticPod returns a pod that refers to no API object. It may add to Notes.
func (p *Plan) StaticPod() (*corev1.Pod, error) {
	container, volumes, err := p.Container()
	volumes = append(volumes, p.mountDirectories(&container)...)
	if err == nil {
		// Where SELinux is enforced, a container of the usual type cannot reach host paths.
		container.SecurityContext.SELinuxOptions = &corev1.SELinuxOptions{Type: "spc_t", Level: "s0"}
	}
	return &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Name:        Name,
			Namespace:   metav1.NamespaceSystem,
			Labels:      map[string]string{"k8s-app": Name},
			Annotations: p.ConfigAnnotation(),
		},
		Spec: corev1.PodSpec{
			Containers: []corev1.Container{container}, Volumes: volumes, HostNetwork: true,
			DNSPolicy: corev1.DNSDefault,
			// The kubelet cannot look the class up, so it needs the number too.
			PriorityClassName: "system-node-critical", Priority: new(int32(2000001000)),
			AutomountServiceAccountToken: new(false),
		},
	}, err
}
