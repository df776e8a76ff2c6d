//go:build e2e

package e2e_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// loneNode is a cluster of one node, whose gateway keeps its stateDir.
type loneNode struct {
	*operated
	*controlPlane
	ring testbed.Keyring
}

func startLoneNode(t *testing.T, s *services, backends ...testbed.Backend) *loneNode {
	t.Helper()
	ring := testbed.Keyring{
		Backends: backends, ProbeInterval: "1s", AccessDeniedGrace: "1s", StateDir: filepath.Join(t.TempDir(), "state"),
	}
	c := startOperated(t, s, 1, ring)
	c.nodes[0].gateway.AwaitSlots(len(backends))
	c.addAPIServers(c.v2)
	return &loneNode{operated: c, controlPlane: c.nodes[0], ring: ring}
}

func (n *loneNode) write(backends ...testbed.Backend) {
	n.t.Helper()
	n.ring.Backends = backends
	testbed.Must(n.t, os.WriteFile(n.gateway.ConfigFile(), n.gateway.Config(n.ring), 0o600))
}

func (n *loneNode) takes(backends ...testbed.Backend) {
	n.t.Helper()
	n.write(backends...)
	n.ctl(0, "reload", "--socket", n.socket)
	n.wantStatus(0)
}

// refuses offers a file with only one backend, and puts the one in force back.
func (n *loneNode) refuses(only testbed.Backend, words ...string) {
	n.t.Helper()
	inForce := n.ring.Backends
	n.write(only)
	refusal := runCtl(n.t, nil, 1, "reload", "--socket", n.socket)
	testbed.Must(n.t, testbed.Mentions(refusal.Output(), words...))
	n.wantStatus(1, words...)
	n.takes(inForce...)
}

func (n *loneNode) wantStatus(exit int, words ...string) {
	n.t.Helper()
	status := runCtl(n.t, nil, exit, "status", "--socket", n.socket)
	testbed.Must(n.t, testbed.Mentions(status.Output(), words...))
}

func (n *loneNode) awaitAlarm(kind string, want float64) {
	n.t.Helper()
	n.gateway.Await(fmt.Sprintf("has the alarm %s at %v", kind, want), func() error {
		return n.gateway.Gauge(want, "kms_gateway_alarm", "kind="+kind)
	})
}

func (n *loneNode) restartGateway() {
	n.t.Helper()
	n.gateway.Stop()
	n.gateway.Restart(n.ring)
	n.gateway.Await("is healthy", n.gateway.Healthy)
}

func (n *loneNode) restartAPIServerAndRead() {
	n.t.Helper()
	n.api.restart()
	testbed.Must(n.t, n.readAll())
}

func TestAKeyLeavesOnlyOnceNothingCanNeedIt(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	old := s.primary.Named("old")
	next := testbed.Backend{Name: "new", AWS: testbed.AWSBackend{Key: s.aws.CreateKey(fakeaws.KeySpec{}).ARN}}
	n := startLoneNode(t, s, old)

	n.takes(next, old.ReadOnly())
	n.awaitAPIServers()
	n.refuses(next, "strands the data", old.AWS.Key)

	// The API server has the Secrets' seed cached, so nothing shows yet that this is too soon.
	n.takes(next, old.Retire())
	testbed.Must(t, n.readAll())
	n.refuses(next, "until kube-apiserver has restarted")
	n.restartAPIServerAndRead()
	n.wantStatus(1, "a retired key is still needed")
	n.restartGateway()
	n.wantStatus(1, "a retired key is still needed")
	n.awaitAlarm("retired_key_needed", 1)

	n.takes(next, old.ReadOnly())
	n.awaitAPIServers()
	n.rewrap()
	n.takes(next, old.Retire())
	n.refuses(next, "until kube-apiserver has restarted")
	n.restartGateway()
	n.refuses(next, "until kube-apiserver has restarted")

	n.restartAPIServerAndRead()
	n.takes(next)
	s.aws.SetKeyState(fakeaws.Key{ARN: old.AWS.Key}, fakeaws.Disabled)
	n.restartGateway()
	n.restartAPIServerAndRead()
	n.wantStatus(0)
}

func TestSecretsOutliveAVaultKeyThatIsMadeAgain(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	n := startLoneNode(t, s, s.standby)

	// The gateway sees an outage, and never the moment in which there is no key.
	s.proxy.Set(testbed.VaultFail)
	s.vault.DeleteKey(vaultKey)
	s.vault.CreateKey(vaultKey)
	var noFault testbed.VaultFault
	s.proxy.Set(noFault)
	n.awaitAlarm("rescued", 1)

	n.api.Kill()
	n.restartGateway()
	n.restartAPIServerAndRead()
	n.wantStatus(1, "rewrap, and then restart kube-apiserver")

	n.rewrap()
	n.wantStatus(1, "rewrap, and then restart kube-apiserver")
	n.restartAPIServerAndRead()
	n.awaitAlarm("rescued", 0)
	n.wantStatus(0)
}

func TestAnExpiredTokenIsAnOutageAfterARestartToo(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	// Vault comes first, so a denial of it would end the process.
	n := startLoneNode(t, s, s.standby, s.primary)
	brief := s.vault.Write("auth/token/create", testbed.VaultParams{"policies": []string{vaultKey}, "ttl": "8s"})
	expiring := s.standby
	expiring.Vault.TokenFile = testbed.WriteFile(t, "token", []byte(brief.Auth.Token))
	n.takes(expiring, s.primary)
	n.gateway.Await("sees the token expire", n.gateway.Logged("warn", "the token expired"))

	n.restartGateway()
	n.gateway.Await("knows that the token expired", n.gateway.Logged("warn", "the token expired"))
	testbed.Consistently(t, 4*time.Second, "it serves beyond the grace of a denial", n.gateway.Healthy)
	n.restartAPIServerAndRead()
	testbed.Must(t, n.api.createSecret("after"))
	n.gateway.Stop()
}

func TestAFlippedBitInAStoredSecretFailsStatus(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	n := startLoneNode(t, s, s.primary)
	n.wantStatus(0)

	// encryptedDEKSource is an envelope, whose nonce follows this preamble.
	preamble := []byte("\xffKGW\x01\x00\x00")
	damaged := n.names[0]
	stored := n.etcd.get(secretKey(damaged))
	at := bytes.Index(stored, preamble)
	if at < 0 {
		t.Fatalf("no envelope is in %q", stored)
	}
	stored[at+len(preamble)] ^= 1
	n.etcd.put(secretKey(damaged), stored)

	if n.api.readSecrets(damaged) == nil {
		t.Fatal("the damaged Secret was read")
	}
	n.wantStatus(1, "UNREADABLE", "damaged")
	testbed.Must(t, n.gateway.Gauge(1, "kms_gateway_unreadable_keys"))
	testbed.Must(t, n.gateway.Healthy())
	testbed.Must(t, n.api.readSecrets(n.names[1:]...))
}
