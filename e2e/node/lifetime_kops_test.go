//go:build e2enode

package node_test

import (
	"path/filepath"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// kopsServerDir is the one directory that kOps's kube-apiserver mounts for its files.
const kopsServerDir = "/srv/kubernetes/kube-apiserver"

// moveToKopsPaths does what kOps would on the node: it writes the file assets and the EncryptionConfiguration.
func (c *lifetime) moveToKopsPaths() {
	c.t.Log("Run the kOps pod")
	c.rig.Sh("kms-gatewayctl manifests kops --config config.yaml --out kops --encryption-config none" +
		" --image " + gatewayImage())
	var cluster struct {
		Spec struct {
			FileAssets []struct{ Path, Mode, Content string } `yaml:"fileAssets"`
		}
	}
	testbed.Must(c.t, yaml.Unmarshal([]byte(c.Sh("cat kops/cluster-fragment.yaml")), &cluster))
	c.Sh("install -D kops/encryption-config-2-write.yaml " + kopsServerDir + "/encryptionconfig.yaml")
	for _, asset := range cluster.Spec.FileAssets {
		staged := filepath.Join("kops", asset.Path)
		c.rig.Write(staged, asset.Content)
		c.Sh("install -D -m " + asset.Mode + " " + staged + " " + asset.Path)
	}
	former := c.ContainerID("kube-apiserver")
	c.Sh(`sed -e 's|/etc/kubernetes/encryption/config.yaml|` + kopsServerDir + `/encryptionconfig.yaml|' \
			-e 's|/etc/kubernetes/encryption|` + kopsServerDir + `|' \
			/etc/kubernetes/manifests/kube-apiserver.yaml >/etc/kubernetes/manifests/.new
		mv /etc/kubernetes/manifests/.new /etc/kubernetes/manifests/kube-apiserver.yaml`)
	c.Await("crictl ps --quiet --name '^kube-apiserver$' | grep -vx '" + former + "'")

	// The check names no socket.
	c.awaitCheck(kopsServerDir + "/kmsplugin/socket.sock")
	c.store("under-kops")
	c.wantAllSecrets()
}
