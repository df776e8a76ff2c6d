//go:build e2enode

package node_test

import (
	"cmp"
	"os"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const aepEncryptionConfig = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - kms: {apiVersion: v2, name: aws-encryption-provider, endpoint: "unix:///var/run/kmsplugin/socket.sock"}
      - identity: {}
`

// startAEPCluster runs the program that PEER names. Without one, the gateway stands in under its name and flags.
func startAEPCluster(r *rig) *node {
	n := r.Boot(1)
	n.Import(image{
		Names:    []string{"localhost/aws-encryption-provider:1"},
		Programs: map[string]string{"/aws-encryption-provider": cmp.Or(os.Getenv("PEER"), workPath("bin/kms-gateway"))},
	}.Pack(r.t))
	pod, err := os.ReadFile("testdata/aws-encryption-provider.yaml")
	testbed.Must(r.t, err)
	r.Write("aws-encryption-provider.yaml", strings.ReplaceAll(string(pod), "KEY_ARN", r.Key.ARN))
	r.Write("encryption.yaml", aepEncryptionConfig)
	r.Write("aep-cluster.yaml", r.ClusterConfiguration()+`apiServer:
  extraArgs:
    - {name: encryption-provider-config, value: /etc/kubernetes/encryption/config.yaml}
  extraVolumes:
    - {name: encryption, hostPath: /etc/kubernetes/encryption, mountPath: /etc/kubernetes/encryption}
    - {name: socket, hostPath: /var/run/kmsplugin, mountPath: /var/run/kmsplugin, pathType: DirectoryOrCreate}
`)
	n.Sh(`cp aws-encryption-provider.yaml /etc/kubernetes/manifests/
		install -D encryption.yaml /etc/kubernetes/encryption/config.yaml`)
	n.Init("aep-cluster.yaml")
	return n
}

func TestFromAEPToKeyringAndBack(t *testing.T) {
	t.Parallel()
	const page = "install.md"
	r := newRig(t)
	vault := testbed.StartVault(t)
	r.ExposeOnLoopback(vault.URL)
	n := startAEPCluster(r)
	n.CreateSecret("by-aep")
	n.WantEncrypted("by-aep")

	n.Sh("install -D -m 600 " + vault.Provision("k8s") + " /etc/kms-gateway/vault-token")
	variables := docs(t, page, "aep-variables", "NODE_ADDRESS", n.Address, imagePlaceholder, gatewayImage(),
		"https://vault.example:8200", vault.URL, recipientPlaceholder, r.Sh(docs(t, page, "aep-escrow")))
	step := func(name string, replacements ...string) {
		t.Helper()
		n.Sh(variables + docs(t, page, name, replacements...))
	}

	step("aep-generate")
	step("aep-swap")
	if n.ContainerID("kms-gateway") == "" || n.ContainerID("aws-encryption-provider") != "" {
		t.Fatal("the swap ended before the gateway had taken over")
	}
	// The API server has restarted, so the gateway opens this, with AEP's encryption context.
	n.WantSecrets("by-aep")
	apiServer := n.ContainerID("kube-apiserver")
	step("aep-agent", clusterWait, boundedWait, rewrapper, soonRewrapper)
	n.CreateSecret("direct")
	if status := n.Sh("kms-gatewayctl status"); strings.Contains(status, "restart kube-apiserver") {
		t.Errorf("status asks for a restart that the page does not have:\n%s", status)
	}

	step("aep-add")
	step("aep-wait", clusterWait, boundedWait)
	n.CreateSecret("envelope")
	secrets := []string{"by-aep", "direct", "envelope"}
	n.WantEncrypted(secrets...)
	wantSecretsIn(n, "envelope")
	if n.ContainerID("kube-apiserver") != apiServer {
		t.Error("the API server restarted a second time")
	}
	n.Sh(docs(t, "recover.md", "backup"))
	wantInEscrow(r, "escrow.key", secrets...)

	// After a reboot nothing is cached, so Vault alone opens what is read.
	r.AWS.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Reset())
	n.Reboot()
	n.WantSecrets(secrets...)
	r.AWS.ClearFaults()
	// Until a probe has seen AWS again, a config with AWS alone is refused.
	n.Await(`curl -fsS 127.0.0.1:8083/metrics | grep '^kms_gateway_backend_up{backend="aws".* 1$'`)

	step("back-to-direct")
	step("back-wait", clusterWait, boundedWait)
	// The gateway that may stand in for AEP would open envelopes too.
	wantSecretsIn(n, "direct")
	step("back-to-aep")
	if n.ContainerID("kms-gateway") != "" || n.ContainerID("aws-encryption-provider") == "" {
		t.Fatal("the way back ended before AEP had taken over")
	}
	vault.Seal()
	n.Sh(kubeadmStep(n, "restart"))
	n.WantSecrets(secrets...)
}

// wantSecretsIn demands that etcd holds every Secret in one format.
func wantSecretsIn(n *node, format string) {
	n.t.Helper()
	n.Sh(etcdctl + "snapshot save audit.db")
	formats := n.Sh(`kms-gatewayctl audit --snapshot audit.db --output json |
		jq -r '[.. | objects | select(.resource == "secrets" and .objects > 0) | .format] | unique | join(",")'`)
	if formats != format {
		n.t.Fatalf("Secrets are stored as %q, want %s", formats, format)
	}
}
