//go:build e2enode && slow

package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// TestFleet is too slow for CI. Run it with: make e2e-node SLOW=1 STORIES=Fleet
func TestFleet(t *testing.T) {
	r := newRig(t)
	oldKey := fmt.Sprintf("{name: old, aws: {key: %q}}", r.Key.ARN)
	readingKey := fmt.Sprintf("{name: old, aws: {key: %q}, decryptOnly: true}", r.Key.ARN)
	retiredKey := fmt.Sprintf("{name: old, aws: {key: %q}, retired: true}", r.Key.ARN)
	newKey := fmt.Sprintf("{name: new, aws: {key: %q}}", r.AWS.CreateKey(fakeaws.KeySpec{}).ARN)
	r.Write("cluster.yaml", r.ClusterConfiguration())
	generateFleet(r, oldKey)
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
	r.Sh(docs(t, "install/agent.md", "helm", "IMAGE", gatewayImage()+" --set rewrap.settle=10s", "deploy/chart", chart))
	r.Sh(waitAfterEdit(t, 1))

	t.Log("Replace the key")
	for i, former := range []string{oldKey, readingKey, retiredKey} {
		generateFleet(r, former+", "+newKey)
		for _, n := range nodes {
			n.Sh("install -t /etc/kms-gateway config.yaml")
		}
		r.Sh(waitAfterEdit(t, i+1))
	}
	r.AWS.SetKeyState(r.Key, fakeaws.Disabled)

	t.Log("Replace a node")
	gone := nodes[2]
	member := first.Sh(etcdctl + "member list | grep " + gone.Name + " | cut -d, -f1")
	first.Await(etcdctl + "member remove " + member)
	gone.Stop()
	r.Await("kubectl delete node " + gone.Name)
	r.Sh(docs(t, "install/agent.md", "retire", "NODE", gone.Name))
	fresh := bootWithGateway(r, 4)
	fresh.Join(first)
	fresh.AwaitReady()
	r.Sh(waitAfterEdit(t, 3))
	// This node has never had the old key.
	read := fresh.Await("kubectl --server https://" + fresh.Address + ":6443" +
		" get secret before -o jsonpath='{.data.value}' | base64 -d")
	testbed.Must(t, testbed.Mentions(read, secretValue("before")))
	fresh.WantEncrypted("before")

	t.Log("Run the rewrap Job, with every node tainted")
	job := docs(t, "reference/ctl/rewrap.md", "job", "IMAGE", gatewayImage())
	testbed.Must(t, testbed.Mentions(r.Sh(job), "UNCHANGED"))
}

// generateFleet writes the nodes' files into Dir.
func generateFleet(r *rig, backends string) {
	r.Write("source.yaml", `version: 1
reloadOnChange: true
keyrings: [{listen: /var/run/kmsplugin/socket.sock, backends: [`+backends+`]}]`)
	r.Sh("kms-gatewayctl manifests kubeadm --config source.yaml --cluster cluster.yaml --out ." +
		" --encryption-config none --image " + gatewayImage())
}

func bootWithGateway(r *rig, number int) *node {
	n := r.Boot(number)
	n.installStaticPod(".")
	n.Sh("install -D encryption-config-2-write.yaml /etc/kubernetes/encryption/config.yaml")
	return n
}

// waitAfterEdit returns the command that the table of docs/how-to/rotate-key.md gives for an edit.
func waitAfterEdit(t *testing.T, edit int) string {
	page, err := os.ReadFile("../../docs/how-to/rotate-key.md")
	testbed.Must(t, err)
	row := regexp.MustCompile(fmt.Sprintf("(?m)^\\| %d\\. .*\\| `(kms-gatewayctl .*?)`", edit)).FindSubmatch(page)
	if row == nil {
		t.Fatalf("docs/how-to/rotate-key.md has no command for edit %d", edit)
	}
	return string(row[1])
}
