package doctor

import (
	"cmp"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
)

const (
	fileMounted = "file-mounted"
	fileAccess  = "file-access"
	// imageRoots is the one file in the gateway's image that a config has reason to name.
	imageRoots = "/etc/ssl/certs/ca-certificates.crt"
)

// checkFiles finds out whether the gateway's pods can read the files that the given config names.
func (c *cluster) checkFiles(flags *config.Flags) {
	gateways := c.kopsGateways()
	if c.plugin != nil {
		gateways = append(gateways, c.plugin)
	}
	if len(gateways) == 0 && len(c.namedFiles(flags, ".")) > 0 {
		c.warn(fileMounted, "", "the config names files, and no pod's mounts were checked for them",
			"unless the gateway runs on the host, give --gateway-manifest "+
				"(--apiserver-manifest for a sidecar, --cluster under kOps)")
	}
	for _, who := range gateways {
		// The pod takes relative paths from where its own copy of the config is.
		for _, file := range c.namedFiles(flags, path.Dir(who.last("config", flags.File()))) {
			file.Path = who.absolute(file.Path)
			if c.checkFileMount(who, file) && !c.isSidecar(who) {
				c.checkFileAccess(who, file.Path)
			}
		}
	}
}

// checkKopsFiles checks only mounts, since a spec may be examined far from its nodes.
func (c *cluster) checkKopsFiles() {
	for _, who := range c.kopsGateways() {
		for _, file := range c.kops.Files {
			c.checkFileMount(who, file)
		}
	}
	if c.gateway == nil && len(c.kops.Files) > 0 {
		c.warn(fileAccess, "", "whether the pod can read the files that the spec's config names was not checked",
			"run doctor on a control-plane node, with --config too")
	}
}

func (c *cluster) namedFiles(flags *config.Flags, dir string) []config.NamedFile {
	files, err := flags.NeededFiles(dir)
	if err != nil {
		c.warn(fileMounted, "", "not checked: "+err.Error(), "give --config a file that stays as it is")
	}
	return files
}

// kopsGateways leaves out the plugin that the gateway replaces.
func (c *cluster) kopsGateways() []*container {
	var pods []*corev1.PodSpec
	for _, plugin := range c.kopsPlugins {
		pods = append(pods, plugin.pod)
	}
	return running(pods, "kms-gateway")
}

func (c *cluster) isSidecar(who *container) bool {
	return c.server != nil && who != nil && who.pod == c.server.pod
}

// absolute resolves a path as the container's process does.
func (c *container) absolute(name string) string {
	if path.IsAbs(name) {
		return name
	}
	return path.Join(cmp.Or(c.WorkingDir, "/"), name)
}

// checkFileMount reports whether the file's place in the container is a path of the host.
func (c *cluster) checkFileMount(who *container, file config.NamedFile) (fromHost bool) {
	volume, rest, mounted := mounts.Find(*who.pod, who.Container, file.Path)
	unmounted := "no volume of the gateway's container holds this " + file.Setting
	mount := "mount " + path.Dir(file.Path) + ` in it, as "kms-gatewayctl manifests" does`
	switch {
	case mounted && leavesOut(volume, rest):
		c.fail(fileMounted, file.Path, "the volume "+volume.Name+" lists its items, and this is not among them",
			"add "+rest[1:]+" to them")
	case mounted:
		c.ok(fileMounted, file.Path, "the gateway's container looks for it in the volume "+volume.Name)
	case file.Setting == "moduleFile" || file.Path == imageRoots:
		c.warn(fileMounted, file.Path, unmounted, "unless the image has the file that you mean, "+mount)
	case c.isSidecar(who) && isInjected(file.Path):
		c.warn(fileMounted, file.Path, unmounted, "unless Kubernetes or a webhook adds that volume, "+mount)
	default:
		c.fail(fileMounted, file.Path, unmounted+", so the gateway would find no such file", mount)
	}
	return volume.HostPath != nil
}

// isInjected knows where admission puts tokens in a pod. A static pod gets none.
func isInjected(name string) bool {
	return mounts.Within(name, "/var/run/secrets") || mounts.Within(name, "/vault/secrets")
}

// leavesOut reports whether a volume lists all its files, and name, a path from its top, is not one.
func leavesOut(volume corev1.Volume, name string) bool {
	lacks := func(items []corev1.KeyToPath) bool {
		return len(items) > 0 &&
			!slices.ContainsFunc(items, func(item corev1.KeyToPath) bool { return path.Join("/", item.Path) == name })
	}
	mayHold := func(source corev1.VolumeProjection) bool {
		switch {
		case source.Secret != nil:
			return !lacks(source.Secret.Items)
		case source.ConfigMap != nil:
			return !lacks(source.ConfigMap.Items)
		case source.ServiceAccountToken != nil:
			return path.Join("/", source.ServiceAccountToken.Path) == name
		}
		return true
	}
	switch {
	case volume.Secret != nil:
		return lacks(volume.Secret.Items)
	case volume.ConfigMap != nil:
		return lacks(volume.ConfigMap.Items)
	case volume.Projected != nil:
		return !slices.ContainsFunc(volume.Projected.Sources, mayHold)
	}
	return false
}
