package doctor

import (
	"path/filepath"
	"slices"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/policy"
)

// checkDirectories reads only the config and the pod. The gateway serves without
// either directory, so each fault is a warning.
func (c *cluster) checkDirectories() {
	envelope := slices.ContainsFunc(c.gateway.Keyrings,
		func(k gateway.Keyring) bool { return k.Format != policy.Direct })
	switch {
	case c.gateway.StateDir != "":
	case c.gateway.File != "":
		c.warn("directory", "stateDir", `is "", so a restart forgets which keys the stored data needs`,
			"remove that line for the default, "+config.DefaultStateDir+", and let the gateway write there")
	case envelope:
		c.warn("directory", "stateDir",
			"needs a config file, so after a restart older data does not open in a KMS outage",
			"move the flags to a config file, and let the gateway write to "+config.DefaultStateDir)
	}
	c.checkDirectoryMount("stateDir", c.gateway.StateDir)
	c.checkDirectoryMount("keyCacheDir", c.gateway.KeyCacheDir)
}

func (c *cluster) checkDirectoryMount(setting, dir string) {
	if c.plugin == nil || dir == "" {
		return
	}
	mount, mounted := mounts.Deepest(c.plugin.Container, dir)
	volume, rest, _ := mounts.Find(*c.plugin.pod, c.plugin.Container, dir)
	switch {
	case !mounted || mount.ReadOnly:
		c.warn("directory", setting, "no writable volume of the gateway's container holds "+dir,
			`mount it, as "kms-gatewayctl manifests" does`)
	case volume.EmptyDir != nil && rest == "/":
		c.warn("directory", setting, dir+" is the top of an emptyDir, to which anyone may write, so it is refused",
			"name a directory inside it, such as "+filepath.Join(dir, "private"))
	default:
		c.ok("directory", setting, "the gateway's container mounts "+dir+" writable")
	}
}
