//go:build e2enode

package node_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// kubeadmStep returns a block of the install page, with the node's variables set.
func kubeadmStep(n *node, name string, replacements ...string) string {
	n.t.Helper()
	variables := docs(n.t, "install.md", "kubeadm-variables", "NODE_ADDRESS", n.Address,
		keyPlaceholder, n.rig.Key.ARN, imagePlaceholder, gatewayImage(), recipientPlaceholder, n.rig.recipient)
	return variables + docs(n.t, "install.md", "kubeadm-"+name, replacements...)
}

// installNewCluster leaves the escrow key in Dir.
func installNewCluster(r *rig) *node {
	n := r.Boot(1)
	r.recipient = r.Sh(docs(r.t, "install.md", "escrow"))
	n.Sh(kubeadmStep(n, "new", "v1.34.3", r.KubernetesVersion(), "kubeadm init", "kubeadm init"+initFlags))
	return n
}

func TestNewKubeadmCluster(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	n := installNewCluster(r)
	n.Sh(kubeadmStep(n, "check"))
	n.CreateSecret("first")
	n.WantEncrypted("first")
	n.WantSecrets("first")

	findings := n.Sh("exec 2>&1\n" + kubeadmStep(n, "doctor"))
	testbed.Must(t, testbed.Mentions(findings, "Passed", "Found --etcd-cert"))
	testbed.Must(t, testbed.Mentions(n.Sh("kms-gatewayctl audit | tr -s ' '"), "Verdict: yes", r.Key.ARN))
	without := n.Sh("! kms-gatewayctl audit --without-key " + r.Key.ARN + " | tr -s ' '")
	testbed.Must(t, testbed.Mentions(without, "Verdict: no"))
}

func TestRunningKubeadmCluster(t *testing.T) {
	t.Parallel()
	n := encryptRunningCluster(t, "", func(n *node) {
		apiServer := n.ContainerID("kube-apiserver")
		n.Sh(kubeadmStep(n, "check"))
		if n.ContainerID("kube-apiserver") != apiServer {
			t.Error("the API server restarted, although it reloads")
		}
	})
	// Only a new API server has to ask the gateway for what is stored.
	n.Sh(kubeadmStep(n, "restart"))
	n.WantSecrets("old", "between", "new")
}

func TestRunningKubeadmClusterWithoutReload(t *testing.T) {
	t.Parallel()
	const noReload = `apiServer: {extraArgs: [{name: encryption-provider-config-automatic-reload, value: "false"}]}`
	encryptRunningCluster(t, noReload, func(n *node) {
		if _, err := n.Try(kubeadmStep(n, "check", "timeout 300", "timeout 5")); err == nil {
			t.Fatal("the check passes although the API server has the former file")
		}
		n.Sh(kubeadmStep(n, "restart"))
		n.Sh(kubeadmStep(n, "check"))
	})
}

// encryptRunningCluster follows the page from plaintext on. takeFile ends the step that installs the second file.
func encryptRunningCluster(t *testing.T, settings string, takeFile func(*node)) *node {
	r := newRig(t)
	n := r.Boot(1)
	r.Write("plain.yaml", r.ClusterConfiguration()+settings)
	n.Init("plain.yaml")
	n.CreateSecret("old")
	n.WantPlaintext("old")
	const sumOfCertificates = "cat /etc/kubernetes/pki/*.crt /etc/kubernetes/pki/etcd/*.crt | sha256sum"
	etcd, certificates := n.ContainerID("etcd"), n.Sh(sumOfCertificates)

	r.recipient = r.Sh(docs(t, "install.md", "escrow"))
	n.Sh(kubeadmStep(n, "generate"))
	n.Sh(kubeadmStep(n, "gateway"))
	n.Sh(kubeadmStep(n, "read"))
	n.Sh(kubeadmStep(n, "check"))
	n.CreateSecret("between")
	n.WantPlaintext("between")

	n.Sh(kubeadmStep(n, "write"))
	takeFile(n)
	n.CreateSecret("new")
	n.WantEncrypted("new")
	n.WantPlaintext("old")

	report := n.Sh(kubeadmStep(n, "rewrap"))
	t.Log(report)
	testbed.Must(t, testbed.Mentions(report, r.Key.ARN))
	n.WantEncrypted("old", "between", "new")
	n.WantSecrets("old", "between", "new")
	if n.ContainerID("etcd") != etcd || n.Sh(sumOfCertificates) != certificates {
		t.Error("the steps restarted etcd or renewed certificates")
	}
	return n
}
