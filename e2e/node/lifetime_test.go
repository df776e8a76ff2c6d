//go:build e2enode

package node_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const lastReleaseImage = "localhost/kms-gateway:last"

// TestLifetime tells its stories on one cluster, since making one is slow. Each reads what the earlier ones stored.
func TestLifetime(t *testing.T) {
	c := installLastRelease(t)
	c.upgradeAndRollBack()
	c.reboot()
	c.restartDuringOutage()
	c.recoverFromDenial()
	c.hostSidecar()
	c.moveToKopsPaths()
}

// lifetime is a cluster of one node.
type lifetime struct {
	*node
	// secrets are those whose write the API server has acknowledged.
	secrets []string
}

// lastRelease is where hack/build-release.sh puts its programs.
func lastRelease() string { return os.Getenv(toolsEnv) + "/release" }

func installLastRelease(t *testing.T) *lifetime {
	r := newRig(t)
	c := &lifetime{node: r.Boot(1)}
	c.Import(image{
		Names:    []string{lastReleaseImage},
		Programs: map[string]string{"/kms-gateway": lastRelease() + "/kms-gateway"},
	}.Pack(t))
	r.Write("cluster.yaml", r.ClusterConfiguration())
	r.Write("config.yaml", fmt.Sprintf(`version: 1
accessDeniedGrace: 2s
keyrings:
  - listen: /var/run/kmsplugin/socket.sock
    probeInterval: 2s
    backends: [{name: primary, aws: {key: %q}}]
`, r.Key.ARN))
	r.Sh(lastRelease() + "/kms-gatewayctl manifests kubeadm --config config.yaml --cluster cluster.yaml --out last" +
		" --key-cache --image " + lastReleaseImage)
	r.Sh("kms-gatewayctl manifests static-pod --config config.yaml --key-cache --out present" +
		" --encryption-config none --image " + gatewayImage())
	c.installStaticPod("last")
	c.Sh("install -D last/encryption-config-2-write.yaml /etc/kubernetes/encryption/config.yaml")
	c.Init("last/kubeadm.yaml")
	// kubeadm has just restarted the kubelet, which can miss a manifest that changes while it starts.
	c.Await("kubectl -n kube-system wait --for=condition=Ready --timeout=10s pod/kms-gateway-node1")
	c.store("last-release")
	return c
}

// installStaticPod installs the config and the pod that were generated into dir.
func (n *node) installStaticPod(dir string) {
	n.t.Helper()
	n.Sh("install -D -t /etc/kms-gateway " + dir + "/config.yaml")
	n.Sh("install -D -t /etc/kubernetes/manifests " + dir + "/kms-gateway.yaml")
}

func (c *lifetime) upgradeAndRollBack() {
	c.t.Log("Upgrade under traffic")
	stopTraffic := c.startTraffic()
	c.Sh(docs(c.t, "install.md", "pull", "IMAGE", gatewayImage()))
	c.Sh(docs(c.t, "install.md", "upgrade", "IMAGE", gatewayImage()))
	c.awaitCheck(distVersion())
	c.store("upgraded")

	c.t.Log("Take up the new settings")
	c.installStaticPod("present")
	c.awaitCheck("/run/kms-gateway, in use")
	// The API server then writes under a seed that this release has wrapped.
	c.restart("kube-apiserver")
	c.store("with-new-settings")

	c.t.Log("Roll back under traffic")
	c.Sh(docs(c.t, "install.md", "roll-back"))
	c.awaitCheck(c.Sh("cat " + lastRelease() + "/commit"))
	stopTraffic()
	c.restart("kube-apiserver")
	c.store("rolled-back")
	c.wantAllSecrets()
}

func (c *lifetime) reboot() {
	c.t.Log("Reboot")
	c.installStaticPod("present")
	c.Sh("sync -f /etc/kms-gateway")
	c.Reboot()
	c.awaitCheck("/run/kms-gateway, in use")
	c.store("rebooted")
	c.wantAllSecrets()
}

func (c *lifetime) restartDuringOutage() {
	c.t.Log("Restart the gateway and the API server during an outage")
	for _, service := range []fakeaws.Service{fakeaws.KMS, fakeaws.STS, fakeaws.Metadata} {
		c.rig.AWS.SetFault(service, fakeaws.AnyRegion, fakeaws.Reset())
	}
	c.restart("kms-gateway")
	c.restart("kube-apiserver")
	c.store("during-outage")
	c.wantAllSecrets()
	c.rig.AWS.ClearFaults()
}

func (c *lifetime) recoverFromDenial() {
	c.t.Log("Deny the key, and recover")
	c.rig.AWS.Deny(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
	message := c.Await(`kubectl -n kube-system get pod kms-gateway-node1 -o json |
		jq -er '.status.containerStatuses[0] | .state.terminated // .lastState.terminated |
			select(.exitCode == 77) | .message'`)
	testbed.Must(c.t, testbed.Mentions(message, c.rig.Key.ID))

	c.rig.AWS.Allow(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
	c.Sh(docs(c.t, "troubleshooting.md", "recover"))
	c.AwaitReady()
	c.store("allowed-again")
	c.wantAllSecrets()
}

// awaitCheck waits until the docs' check of a node passes, and prints want.
func (c *lifetime) awaitCheck(want string) {
	c.t.Helper()
	check := docs(c.t, "install.md", "check", "NODE_ADDRESS", c.Address)
	await(c.t, "the node passes its check", func() error {
		out, err := c.Try(check)
		if err != nil {
			return err
		}
		return testbed.Mentions(out, want)
	})
}

// restart stops a container, and waits for its successor and for the API server.
func (c *lifetime) restart(container string) {
	c.t.Helper()
	running := "crictl ps --quiet --name '^" + container + "$'"
	stopped := c.Await(running + " | grep .")
	c.Sh("crictl stop " + stopped)
	c.Await(running + " | grep -v " + stopped)
	c.AwaitReady()
}

func (c *lifetime) store(name string) {
	c.t.Helper()
	c.CreateSecret(name)
	c.WantEncrypted(name)
	c.secrets = append(c.secrets, name)
}

func (c *lifetime) wantAllSecrets() {
	c.t.Helper()
	listed := c.Await(`kubectl get secrets -o json |
		jq -r '.items[] | .metadata.name + "=" + (.data.value | @base64d)'`)
	for _, name := range c.secrets {
		if !strings.Contains("\n"+listed+"\n", "\n"+name+"="+secretValue(name)+"\n") {
			c.t.Fatalf("Secret %s is lost or changed. The cluster has:\n%s", name, listed)
		}
	}
}

// startTraffic writes Secrets until stop, which adds the acknowledged ones to c.secrets.
func (c *lifetime) startTraffic() (stop func()) {
	ctx, cancel := context.WithCancel(c.t.Context())
	done := make(chan struct{})
	var written []string
	tried := 0
	go func() {
		defer close(done)
		for ; ctx.Err() == nil; tried++ {
			name := fmt.Sprintf("traffic-%d", tried)
			_, err := c.rig.Try("kubectl --request-timeout 20s create secret generic " + name +
				" --from-literal=value=" + secretValue(name))
			if err == nil {
				written = append(written, name)
			}
			time.Sleep(time.Second)
		}
	}()
	return func() {
		cancel()
		<-done
		if len(written) == 0 {
			c.t.Fatalf("none of %d writes succeeded", tried)
		}
		c.t.Logf("%d of %d writes succeeded", len(written), tried)
		c.secrets = append(c.secrets, written...)
	}
}
