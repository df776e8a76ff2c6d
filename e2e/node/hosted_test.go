//go:build e2enode

package node_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	tenantKubectl = "kubectl --kubeconfig hosted.conf --request-timeout 20s "
	rollTenant    = `kubectl -n tenant-a patch deployment kube-apiserver --patch-file kms/sidecar-patch.yaml
		kubectl -n tenant-a rollout status deployment kube-apiserver`
)

// tenant is a hosted control plane, with the one node of its management cluster.
type tenant struct{ *node }

func TestHostedReplicas(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	c := tenant{r.Boot(1)}
	r.Write("plain.yaml", r.ClusterConfiguration())
	c.Init("plain.yaml")
	oldKey := func(role string) string { return fmt.Sprintf("{name: old, aws: {key: %q}, %s}", r.Key.ARN, role) }
	newKey := fmt.Sprintf(", {name: new, aws: {key: %q}}", r.AWS.CreateKey(fakeaws.KeySpec{}).ARN)

	t.Log("Install")
	c.generate("none", oldKey(""))
	c.deploy()
	c.step("patch")
	c.Await(tenantKubectl + "create secret generic before --from-literal=value=" + secretValue("before"))
	c.step("wait", clusterWait, boundedWait, "rewrapped", "converged")
	c.wantReports()

	t.Log("Add a key, with no restart")
	c.generate("present.yaml", oldKey("")+newKey)
	c.step("edit", clusterWait, boundedWait)
	rewrapped := c.Sh("kms-gatewayctl rewrap --kubeconfig hosted.conf --socket ''")
	testbed.Must(t, testbed.Mentions(rewrapped, "Rewrapped: yes"))
	underBoth := c.storedSecret()

	t.Log("Stop writing under the old key, with a roll")
	c.generate("present.yaml", oldKey("decryptOnly: true")+newKey)
	c.Sh("kubectl apply -f kms/configmap.yaml\n" + rollTenant)
	c.step("edit", clusterWait, boundedWait, "converged", "rewrapped")
	c.wantReports()
	if c.storedSecret() == underBoth {
		t.Fatal("the cluster is called rewrapped, and the Secret has not moved")
	}

	t.Log("Retire the old key, and read through pods that never had it")
	r.AWS.SetKeyState(r.Key, fakeaws.Disabled)
	c.generate("present.yaml", oldKey("retired: true")+newKey)
	c.Sh("kubectl apply -f kms/configmap.yaml\n" + rollTenant)
	c.step("edit", clusterWait, boundedWait)
	c.wantReports()
	read := c.Await(tenantKubectl + "get secret before -o jsonpath='{.data.value}' | base64 -d")
	testbed.Must(t, testbed.Mentions(read, secretValue("before")))
}

// step runs a block of the page. The pods get the node's role, which stands in for kube2iam's.
func (c tenant) step(name string, replacements ...string) {
	c.t.Helper()
	variables := fmt.Sprintf("IMAGE=%s NAMESPACE=tenant-a HOSTED=hosted.conf IDENTITY=--kube2iam-role=%s\n",
		gatewayImage(), fakeaws.NodeRole)
	c.rig.Sh(variables + docs(c.t, "platforms.md", name, replacements...))
}

func (c tenant) generate(present, backends string) {
	c.t.Helper()
	c.rig.Write("config.yaml", `version: 1
reloadOnChange: true
keyrings: [{listen: /var/run/kmsplugin/socket.sock, backends: [`+backends+`]}]`)
	c.step("generate", "$PRESENT", present, rewrapper, soonRewrapper)
}

func (c tenant) etcdURL() string { return "http://" + c.Address + ":12379" }

// deploy makes a new cluster, which starts at the step that writes. It borrows the management cluster's certificate.
func (c tenant) deploy() {
	r := c.rig
	var pods []string
	for host := 2; host < 14; host++ {
		pods = append(pods, fmt.Sprintf("%s%d:6443", strings.TrimSuffix(r.podRange(c.number), "0/24"), host))
	}
	r.relay("7443", pods...)
	objects, err := os.ReadFile("testdata/replicas.yaml")
	testbed.Must(c.t, err)
	image := c.Await(`kubectl -n kube-system get pod kube-apiserver-node1 -o jsonpath='{.spec.containers[0].image}'`)
	r.Write("replicas.yaml", strings.NewReplacer("@IMAGE@", image, "@ETCD@", c.etcdURL()).Replace(string(objects)))
	c.Sh(`pki=/etc/kubernetes/pki
		cp kms/encryption-config-2-write.yaml present.yaml
		hosted="kubectl --kubeconfig hosted.conf config"
		$hosted set-cluster a --certificate-authority $pki/ca.crt --embed-certs
		$hosted set-cluster a --server https://` + r.Address() + `:7443
		$hosted set-credentials a --token tenant
		$hosted set-context a --cluster a --user a
		$hosted use-context a
		kubectl create namespace tenant-a
		kubectl -n tenant-a create secret generic admin-kubeconfig --from-file=value=hosted.conf
		kubectl -n tenant-a create secret generic files --from-literal=tokens=tenant,admin,admin \
			--from-file=$pki/{sa.key,apiserver.crt,apiserver.key} --from-file=encryption.yaml=present.yaml`)
	c.Await("kubectl apply -f replicas.yaml")
}

// wantReports demands that the verdict rests on the pods that run, and on no others.
func (c tenant) wantReports() {
	c.t.Helper()
	c.Await(
		`pods=$(kubectl -n tenant-a get pods -l app=kube-apiserver -o json | jq -c '[.items[].metadata.name] | sort')
		kms-gatewayctl cluster status --kubeconfig hosted.conf --output json |
			jq -e --argjson pods "$pods" '[.nodes[].node] | length == 2 and sort == $pods'`,
	)
}

func (c tenant) storedSecret() string {
	c.t.Helper()
	stored := c.Sh("etcdctl --endpoints " + c.etcdURL() + " get --print-value-only /registry/secrets/default/before")
	if !strings.HasPrefix(stored, "k8s:enc:kms:v2:") || strings.Contains(stored, secretValue("before")) {
		c.t.Fatalf("the hosted etcd holds the Secret as %.60q", stored)
	}
	return stored
}
