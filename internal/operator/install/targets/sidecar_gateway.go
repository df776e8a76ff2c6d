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
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const sidecarUser = 65532

// addGateway turns the gateway's container into a sidecar, which takes nothing from the host.
func (h *hosted) addGateway() (err error) {
	h.gateway, err = h.Pod()
	if err != nil {
		return err
	}
	c := &h.gateway.Containers[0]
	if host := c.LivenessProbe.HTTPGet.Host; host == "localhost" || net.ParseIP(host).IsLoopback() {
		return errors.New("the kubelet cannot probe a sidecar on loopback; give --metrics-address :8083")
	}
	// As a restartable init container it starts before the API server and stops after it.
	c.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	h.setUser(c.SecurityContext)
	for i, mount := range c.VolumeMounts {
		volume := &h.gateway.Volumes[i]
		if *volume.HostPath.Type == corev1.HostPathFile {
			c.VolumeMounts[i].SubPath = path.Base(mount.MountPath)
		}
		volume.HostPath = nil
		volume.Projected, err = h.project(mount)
		if err != nil {
			return err
		}
		if !mount.ReadOnly {
			volume.Projected, volume.EmptyDir = nil, &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}
			h.server.VolumeMounts = append(h.server.VolumeMounts, mount)
		}
	}
	return h.mountEmptyDirs()
}

// project fills a mount with the config and the named files that belong there.
func (h *hosted) project(mount corev1.VolumeMount) (*corev1.ProjectedVolumeSource, error) {
	var sources []corev1.VolumeProjection
	if mount.MountPath == path.Dir(plan.ConfigPath) {
		sources = append(sources, corev1.VolumeProjection{ConfigMap: &corev1.ConfigMapProjection{
			LocalObjectReference: corev1.LocalObjectReference{Name: h.name},
		}})
	}
	var secret corev1.SecretProjection
	secret.Name = h.name + strings.TrimPrefix(mount.Name, plan.Name)
	for _, name := range h.NamedFiles() {
		if name != mount.MountPath && path.Dir(name) != mount.MountPath {
			continue
		}
		key := path.Base(name)
		if !mount.ReadOnly || len(validation.IsConfigMapKey(key)) > 0 {
			return nil, fmt.Errorf("%q cannot come from a Secret; "+
				"keep it out of the socket's directory, and name it with letters, digits and -_. alone", name)
		}
		secret.Items = append(secret.Items, corev1.KeyToPath{Key: key, Path: key, Mode: new(int32(0o440))})
		h.Notef("Put %q in the Secret %s, under the key %s.", name, secret.Name, key)
	}
	if len(secret.Items) > 0 {
		sources = append(sources, corev1.VolumeProjection{Secret: &secret})
	}
	return &corev1.ProjectedVolumeSource{Sources: sources}, nil
}

// setUser keeps the gateway from being root, which a pod with runAsNonRoot refuses.
// A Secret's files belong to group 0, or to the pod's fsGroup, which every container is in.
// Setting fsGroup here would change the API server's own volumes.
func (h *hosted) setUser(c *corev1.SecurityContext) {
	group := cmp.Or(c.RunAsGroup, new(int64))
	if *group != 0 && len(h.NamedFiles()) > 0 {
		h.Notef("With socketGroup, only root can read the files from Secrets, so the gateway " +
			"stays root. If the pod sets runAsNonRoot, remove socketGroup and socketMode from the config.")
		return
	}
	c.RunAsNonRoot = new(true)
	c.RunAsUser = new(int64(sidecarUser))
	c.RunAsGroup = group
}

// mountEmptyDirs gives a sidecar its stateDir and keyCacheDir. Anyone may write
// to an emptyDir's top, which the gateway refuses, so each is mounted one level up.
func (h *hosted) mountEmptyDirs() error {
	const caBundles = "/etc/ssl/certs/"
	others := h.gateway.Containers[0] // This copy does not get the mounts that are added here.
	dirs := h.Directories()
	// The key cache goes first: where both have one parent, that must be in memory.
	for _, dir := range slices.Backward(dirs) {
		parent := path.Dir(dir.Path)
		if other, ok := mounts.Deepest(others, dir.Path); ok {
			return fmt.Errorf("%s %q is in the sidecar's volume at %q; set %[1]s to a directory outside it",
				dir.Setting, dir.Path, other.MountPath)
		}
		if mounts.Within(caBundles+"any", parent) {
			return fmt.Errorf("%s %q needs a volume at %q, which would hide the image's files; "+
				"choose a directory such as /var/lib/NAME or /run/NAME", dir.Setting, dir.Path, parent)
		}
		if slices.ContainsFunc(dirs, func(d plan.Directory) bool { return mounts.Within(dir.Path, d.Path) }) {
			return fmt.Errorf("in a sidecar, %s %q cannot be inside the other directory; put them side by side",
				dir.Setting, dir.Path)
		}
		if plan.MountAt(h.gateway, parent) >= 0 {
			continue
		}
		source := &corev1.EmptyDirVolumeSource{}
		if dir.HoldsKeys {
			source.Medium = corev1.StorageMediumMemory
		}
		plan.Mount(&h.gateway, dir.Volume, parent, false, corev1.VolumeSource{EmptyDir: source})
	}
	return nil
}
