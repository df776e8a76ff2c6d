//go:build e2enode && slow

package node_test

import (
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// TestFleet is too slow for CI. Run it with: make e2e-node SLOW=1 STORIES=Fleet
func TestFleet(t *testing.T) {
	const converge = "kms-gatewayctl " + boundedWait + " --for converged --config config.yaml"
	r := newRig(t)
	r.Write("cluster.yaml", r.ClusterConfiguration())
	generateFleet(r)
	first := bootWithGateway(r, 1)
	first.Init("kubeadm.yaml")
	first.CreateSecret("before")
	nodes := []*node{first, bootWithGateway(r, 2), bootWithGateway(r, 3)}
	for _, n := range nodes[1:] {
		n.Join(first)
	}

	t.Log("Install the chart")
	chart, err := filepath.Abs("../../deploy/chart")
	testbed.Must(t, err)
	r.Sh(docs(t, "install.md", "helm", "$IMAGE", gatewayImage()+" --set rewrap.settle=10s", "deploy/chart", chart))
	r.Sh(converge)

	t.Log("Replace the key")
	replaceKey(r, "node1 node2 node3")
	r.Sh("cp keys.yaml config.yaml")
	r.AWS.SetKeyState(r.Key, fakeaws.Disabled)

	t.Log("Replace a node")
	gone := nodes[2]
	member := first.Sh(etcdctl + "member list | grep " + gone.Name + " | cut -d, -f1")
	first.Await(etcdctl + "member remove " + member)
	gone.Stop()
	r.Await("kubectl delete node " + gone.Name)
	r.Sh(docs(t, "install.md", "retire", "NODE", gone.Name))
	fresh := bootWithGateway(r, 4)
	fresh.Join(first)
	fresh.AwaitReady()
	r.Sh(converge)
	// This node has never had the old key.
	read := fresh.Await("kubectl --server https://" + fresh.Address + ":6443" +
		" get secret before -o jsonpath='{.data.value}' | base64 -d")
	testbed.Must(t, testbed.Mentions(read, secretValue("before")))
	fresh.WantEncrypted("before")

	t.Log("Run the rewrap Job, with every node tainted")
	job := docs(t, "change-keys.md", "job", "IMAGE", gatewayImage())
	testbed.Must(t, testbed.Mentions(r.Sh(job), "UNCHANGED"))
}

// generateFleet writes the nodes' files into Dir.
func generateFleet(r *rig) {
	r.Sh("kms-gatewayctl init --out source.yaml --key " + r.Key.ARN)
	r.Sh("kms-gatewayctl manifests kubeadm --config source.yaml --cluster cluster.yaml --out ." +
		" --encryption-config none --image " + gatewayImage())
}

func bootWithGateway(r *rig, number int) *node {
	n := r.Boot(number)
	n.installStaticPod(".")
	n.Sh("install -D encryption-config-2-write.yaml /etc/kubernetes/encryption/config.yaml")
	return n
}
