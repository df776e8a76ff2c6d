package targets

import (
	"fmt"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// mountEmptyDirs gives a sidecar its stateDir and keyCacheDir. Anyone may write
// to an emptyDir's top, which the gateway refuses, so each is mounted one level up.
func mountEmptyDirs(p *plan.Plan, gateway *corev1.Container) (volumes []corev1.Volume, err error) {
	const caBundles = "/etc/ssl/certs/"
	others := corev1.Container{VolumeMounts: slices.Clone(gateway.VolumeMounts)}
	dirs := p.Directories()
	// The key cache goes first: where both have one parent, that must be in memory.
	for _, dir := range slices.Backward(dirs) {
		parent := path.Dir(dir.Path)
		if other, ok := mounts.Deepest(others, dir.Path); ok {
			return nil, fmt.Errorf("%s %q is in the sidecar's volume at %q; set %[1]s to a directory outside it",
				dir.Setting, dir.Path, other.MountPath)
		}
		if mounts.Within(caBundles+"any", parent) {
			return nil, fmt.Errorf("%s %q needs a volume at %q, which would hide the image's files; "+
				"choose a directory such as /var/lib/NAME or /run/NAME", dir.Setting, dir.Path, parent)
		}
		if slices.ContainsFunc(dirs, func(d plan.Directory) bool { return mounts.Within(dir.Path, d.Path) }) {
			return nil, fmt.Errorf("in a sidecar, %s %q cannot be inside the other directory; put them side by side",
				dir.Setting, dir.Path)
		}
		if slices.ContainsFunc(gateway.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == parent }) {
			continue
		}
		source := &corev1.EmptyDirVolumeSource{}
		if dir.HoldsKeys {
			source.Medium = corev1.StorageMediumMemory
		}
		gateway.VolumeMounts = append(gateway.VolumeMounts, corev1.VolumeMount{Name: dir.Volume, MountPath: parent})
		volumes = append(volumes, corev1.Volume{Name: dir.Volume, VolumeSource: corev1.VolumeSource{EmptyDir: source}})
	}
	return volumes, nil
}
