//go:build e2enode

package node_test

import (
	"encoding/base64"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	keptSecret = "kept"
	keptKey    = "/registry/secrets/default/" + keptSecret
)

// TestJobs pastes the manual's jobs, one after another, into one cluster.
func TestJobs(t *testing.T) {
	t.Parallel()
	r := newRig(t)

	t.Log("A new cluster, with escrow and the agent")
	n := installNewCluster(r)
	n.ShareKubeconfig()
	n.Sh(kubeadmStep(n, "doctor"))
	n.Sh("IMAGE=" + gatewayImage() + "\n" +
		docs(t, "install.md", "agent", clusterWait, boundedWait, rewrapper, soonRewrapper))
	n.CreateSecret(keptSecret)
	wantUnderKey(n, r.Key)

	t.Log("Replace a key")
	second := replaceKey(r, n.Name)
	wantUnderKey(n, second, r.Key)
	r.AWS.SetKeyState(r.Key, fakeaws.Disabled)
	n.Sh(kubeadmStep(n, "restart"))
	n.WantSecrets(keptSecret)
	n.Sh("kms-gatewayctl status") // It fails if that read needed the retired key.

	proveKeyAge(n)
	drillEscrow(n)
	repairSecret(n)
	loseEveryKey(n, second)
}

// replaceKey moves the nodes from the backend aws to a new key. It leaves their config in keys.yaml.
func replaceKey(r *rig, nodes string) fakeaws.Key {
	r.t.Helper()
	key := r.AWS.CreateKey(fakeaws.KeySpec{})
	variables := docs(r.t, "change-keys.md", "key-variables",
		"cp1 cp2 cp3", nodes, keyPlaceholder, key.ARN, clusterWait, boundedWait)
	for _, edit := range []string{"key-add", "key-move", "key-retire"} {
		r.Sh(variables + docs(r.t, "change-keys.md", edit))
	}
	return key
}

func proveKeyAge(n *node) {
	n.t.Log("Prove key age")
	n.Sh(docs(n.t, "change-keys.md", "key-age"))
	n.Sh(`jq -e '.answer == "yes"' key-age.json`)
	_, err := n.Try(docs(n.t, "change-keys.md", "key-age", "90d", "1s"))
	if err == nil {
		n.t.Fatal("the audit says that no KEK is older than a second")
	}
	testbed.Must(n.t, testbed.Mentions(err.Error(), "older than 1s"))
}

func drillEscrow(n *node) {
	n.t.Log("An escrow drill")
	r := n.rig
	n.Sh(docs(n.t, "recover.md", "backup"))
	r.Sh("kms-gatewayctl escrow new --out wrong.key")
	if _, err := r.Try(docs(n.t, "recover.md", "drill", "escrow.key", "wrong.key")); err == nil {
		n.t.Fatal("the drill passes with another key")
	}
	r.Sh(docs(n.t, "recover.md", "drill"))
	r.Sh(`jq -e --arg key ` + r.recipient + ` '.keys[0] | .publicKey == $key and .opened > 0' drill.json`)
	wantInEscrow(r, "escrow.key", keptSecret)
}

func repairSecret(n *node) {
	n.t.Log("A damaged Secret")
	const storedInBase64 = etcdctl + "get --write-out json " + keptKey + " | jq -r '.kvs[0].value'"
	intact := n.Sh(storedInBase64)
	value, err := base64.StdEncoding.DecodeString(intact)
	testbed.Must(n.t, err)
	value[100] ^= 1 // The object's ciphertext is the first field after the provider's name.
	n.rig.Write("damaged", string(value))
	n.Sh(etcdctl + "put " + keptKey + " <damaged")
	n.Await("! kubectl --request-timeout 20s get secret " + keptSecret)

	n.Sh(docs(n.t, "recover.md", "repair"))
	if n.Sh(storedInBase64) != intact {
		n.t.Fatal("etcd does not hold the backup's value")
	}
	n.WantSecrets(keptSecret)
	n.Await("kubectl get secrets --all-namespaces")
}

func loseEveryKey(n *node, lost fakeaws.Key) {
	n.t.Log("Every key lost")
	const page = "recover.md"
	r := n.rig
	const readUID = "kubectl get secret " + keptSecret + " -o jsonpath='{.metadata.uid}'"
	uid := n.Sh(readUID)
	n.Sh(docs(n.t, page, "backup"))
	n.CreateSecret("after-backup")
	r.AWS.SetKeyState(lost, fakeaws.PendingDeletion)
	r.Sh("! kms-gatewayctl recover --snapshot backup.db --config keys.yaml")

	key := r.AWS.CreateKey(fakeaws.KeySpec{})
	r.Sh(docs(n.t, page, "lost-reseal", keyPlaceholder, key.ARN))
	n.Sh(docs(n.t, page, "lost-stop"))
	n.Sh(docs(n.t, page, "lost-restore", "cp1", n.Name, "10.0.0.11", n.Address,
		",cp2=https://10.0.0.12:2380,cp3=https://10.0.0.13:2380", ""))
	n.Sh(docs(n.t, page, "lost-start"))
	n.Sh(docs(n.t, page, "lost-check"))

	n.WantSecrets(keptSecret)
	wantUnderKey(n, key, lost)
	if n.Sh(readUID) != uid {
		n.t.Error("the Secret has another UID")
	}
	if n.Sh("kubectl get secret after-backup --ignore-not-found") != "" {
		n.t.Error("etcd does not run from the backup")
	}
	n.CreateSecret("after-restore")
	n.Sh(docs(n.t, page, "backup"))
	wantInEscrow(r, "new-escrow.key", keptSecret, "after-restore")
}

// wantUnderKey demands that what etcd holds of keptSecret has a slot for key, and none for the former keys.
func wantUnderKey(n *node, key fakeaws.Key, former ...fakeaws.Key) {
	n.t.Helper()
	n.WantEncrypted(keptSecret)
	stored := n.Stored(keptKey)
	testbed.Must(n.t, testbed.Mentions(stored, key.ID))
	for _, old := range former {
		if strings.Contains(stored, old.ID) {
			n.t.Fatalf("the Secret still has a slot for %s", old.ARN)
		}
	}
}

// wantInEscrow reads what CreateSecret stored from backup.db, with an escrow key alone.
func wantInEscrow(r *rig, identity string, names ...string) {
	r.t.Helper()
	for _, name := range names {
		got := r.Sh("kms-gatewayctl recover --snapshot backup.db --escrow-identity " + identity +
			" --object secrets/default/" + name + " --output json | jq -r .data.value | base64 -d")
		if got != secretValue(name) {
			r.t.Fatalf("the backup's Secret %s holds %q", name, got)
		}
	}
}
