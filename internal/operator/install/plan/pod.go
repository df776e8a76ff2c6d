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

// Unprivileged returns a container that runs one of the image's programs, and requests cpu and memory.
func Unprivileged(name, image, program, cpu, memory string) corev1.Container {
	return corev1.Container{
		Name: name, Image: image, Command: []string{program},
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse(cpu), corev1.ResourceMemory: resource.MustParse(memory),
		}},
		SecurityContext: &corev1.SecurityContext{
			ReadOnlyRootFilesystem:   new(true),
			AllowPrivilegeEscalation: new(false),
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		},
	}
}

// Mount adds a volume to a pod, and shows it to the first container.
func Mount(pod *corev1.PodSpec, name, at string, readOnly bool, source corev1.VolumeSource) {
	c := &pod.Containers[0]
	c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: at, ReadOnly: readOnly})
	pod.Volumes = append(pod.Volumes, corev1.Volume{Name: name, VolumeSource: source})
}

// MountAt returns the index of the first container's mount at a path, or -1.
func MountAt(pod corev1.PodSpec, at string) int {
	return slices.IndexFunc(pod.Containers[0].VolumeMounts, func(m corev1.VolumeMount) bool {
		return m.MountPath == at
	})
}

// HostPath is a volume from the host.
func HostPath(name string, kind corev1.HostPathType) corev1.VolumeSource {
	return corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: name, Type: &kind}}
}

// Pod returns the gateway's container, and the host paths that it mounts. stateDir and keyCacheDir are left to the
// caller.
func (p *Plan) Pod() (pod corev1.PodSpec, err error) {
	probe, probeErr := p.liveness()
	group, groupErr := p.socketGroup()
	c := Unprivileged(Name, p.Image, "/kms-gateway", "50m", "64Mi")
	c.Args = []string{"--config=" + ConfigPath}
	c.LivenessProbe = probe
	c.SecurityContext.RunAsGroup = group
	c.SecurityContext.SeccompProfile = &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}
	if p.OTLPEndpoint != "" {
		c.Env = []corev1.EnvVar{{Name: "OTEL_EXPORTER_OTLP_ENDPOINT", Value: Literal(p.OTLPEndpoint)}}
	}
	pod.Containers = []corev1.Container{c}
	mount := func(name, at string, kind corev1.HostPathType) {
		if MountAt(pod, at) < 0 {
			Mount(&pod, Name+"-"+name, at, kind != corev1.HostPathDirectoryOrCreate, HostPath(at, kind))
		}
	}
	for i, dir := range p.sharedDirs() {
		mount(fmt.Sprint("socket-", i), dir, corev1.HostPathDirectoryOrCreate)
	}
	mount("config", path.Dir(ConfigPath), corev1.HostPathDirectory)
	for i, name := range p.NamedFiles() {
		// Only a mounted directory shows a file that is replaced by renaming.
		if dir := path.Dir(name); Crowded(dir) {
			mount(fmt.Sprint("file-", i), name, corev1.HostPathFile)
			p.Notef("%q is mounted alone, so the pod will not see it replaced. "+
				"To rotate it, give it a directory of its own.", name)
		} else {
			mount(fmt.Sprint("file-", i), dir, corev1.HostPathDirectory)
		}
	}
	return pod, cmp.Or(CheckImage(p.Image), probeErr, groupErr)
}

// sharedDirs lists where the gateway's sockets are, and those of the other plugins among its backends.
func (p *Plan) sharedDirs() []string {
	dirs := p.SocketDirs()
	for _, b := range p.Config.Backends() {
		if b.Plugin == nil {
			continue
		}
		if socket := kmsclient.Address(b.Plugin.Socket); path.IsAbs(socket) {
			dirs = append(dirs, path.Dir(socket))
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
	pod, err := p.Pod()
	// The directories come from the host, so that they outlive the pod.
	for _, dir := range p.Directories() {
		if i := MountAt(pod, dir.Path); i >= 0 { // A socket or a named file is there too.
			pod.Containers[0].VolumeMounts[i].ReadOnly = false
		} else {
			Mount(&pod, dir.Volume, dir.Path, false, HostPath(dir.Path, corev1.HostPathDirectoryOrCreate))
		}
	}
	// Where SELinux is enforced, a container of the usual type cannot reach host paths.
	pod.Containers[0].SecurityContext.SELinuxOptions = &corev1.SELinuxOptions{Type: "spc_t", Level: "s0"}
	return &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Name:        Name,
			Namespace:   metav1.NamespaceSystem,
			Labels:      map[string]string{"k8s-app": Name},
			Annotations: p.ConfigAnnotation(),
		},
		Spec: corev1.PodSpec{
			Containers: pod.Containers, Volumes: pod.Volumes, HostNetwork: true,
			DNSPolicy: corev1.DNSDefault,
			// The kubelet cannot look the class up, so it needs the number too.
			PriorityClassName: "system-node-critical", Priority: new(int32(2000001000)),
			AutomountServiceAccountToken: new(false),
		},
	}, err
}
