//go:build e2e

package e2e_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const identityProvider = "{identity: {}}"

// newGatedFleet has a config with one key, and no member yet.
func newGatedFleet(t *testing.T) (*fleet, testbed.Backend) {
	t.Helper()
	f := newFleet(t, "v2", nil)
	key := f.newAWSKey("old", fakeaws.Region)
	f.edit(key)
	return f, key
}

// open starts the first member's API server and agent.
func (m *member) open() {
	m.fleet.t.Helper()
	m.api.start()
	m.api.makeRoomForReports()
	m.startAgent()
}

// writesUnder stores a Secret, and checks how it starts in etcd.
func (m *member) writesUnder(name, prefix string) error {
	if err := m.api.createSecret(name); err != nil {
		return err
	}
	if raw := m.fleet.etcd.get(secretKey(name)); !bytes.HasPrefix(raw, []byte(prefix)) {
		return fmt.Errorf("etcd holds %.40q, want %q first", raw, prefix)
	}
	return nil
}

func TestGateFollowsTheEncryptionConfiguration(t *testing.T) {
	t.Parallel()
	const plaintext = "k8s\x00"
	f, key := newGatedFleet(t)
	f.resources = "secrets, configmaps"
	m := f.prepare("node-a")
	ours := f.kmsProvider(m)

	t.Log("identity is first, on a server that has written no Secret")
	m.setProviders(identityProvider, ours)
	m.open()
	f.awaitAnswer("converged", verdict.No, "writes secrets through identity")
	testbed.Must(t, m.writesUnder("first", plaintext))

	t.Log("the file is right, and not yet in force")
	m.setProviders(ours, identityProvider)
	f.awaitAnswer("converged", verdict.Unknown, "restart kube-apiserver")
	m.api.args = append(m.api.args, "--encryption-provider-config-automatic-reload")
	m.api.restart()
	f.waitFor("converged")

	t.Log("the rewrapper leaves out ConfigMaps")
	f.awaitAnswer("rewrapped", verdict.Unknown, "no rewrapper has run")
	narrow := f.startRewrapper(m, fastRewrap, "--resource=secrets")
	f.await("a run is complete", func() error { return testbed.Mentions(narrow.Stdout(), "RewrapComplete") })
	testbed.Must(t, f.allUnder(m.status().GetKeyId()))
	f.awaitAnswer("rewrapped", verdict.No, "the rewrapper leaves out configmaps")
	narrow.Stop()

	t.Log("the server reloads to identity")
	m.setProviders(identityProvider, ours)
	attempts := 0
	f.await("a Secret is stored in the clear", func() error {
		attempts++
		return m.writesUnder(fmt.Sprint("probe-", attempts), plaintext)
	})
	f.awaitAnswer("converged", verdict.No, "writes secrets through identity")

	t.Log("another plugin writes, under KMS v1")
	other := testbed.StartNode(t, f.envOf("other"), testbed.Ring(key))
	other.AwaitSlots(1)
	m.api.Kill()
	m.setProviders(fmt.Sprintf("{kms: {name: other, endpoint: %q}}", "unix://"+other.Socket),
		ours+", "+identityProvider)
	m.api.start()
	testbed.Must(t, m.writesUnder("elsewhere", "k8s:enc:kms:v1:other:"))
	f.startRewrapper(m, fastRewrap)
	f.awaitAnswer("rewrapped", verdict.No, "writes secrets through kms v1 other")
	f.wantNoRunToStart()
}

func TestGateRefusesANodeThatIsUnwell(t *testing.T) {
	t.Parallel()
	f, old := newGatedFleet(t)
	fresh := f.newAWSKey("fresh", fakeaws.Region)
	m := f.prepare("node-a")
	m.open()
	testbed.Must(t, m.api.createSecret("first"))
	f.waitFor("converged")

	t.Log("the agent has no --encryption-config")
	m.agent.Stop()
	m.startAgentWith()
	f.awaitAnswer("converged", verdict.Unknown, "node node-a", "has no --encryption-config")
	m.agent.Stop() // Only a running agent takes the signal, and exits 0.
	m.startAgent()
	f.waitFor("converged")

	t.Log("the gateway has refused a file, and runs the one that the operator asks about")
	f.edit(fresh)
	m.install()
	f.edit(old)
	f.awaitAnswer("converged", verdict.No, "the alarm config_refused")
	m.install()
	f.waitFor("converged")

	t.Log("a retired key is needed")
	f.edit(fresh, old.ReadOnly())
	f.roll(m)
	f.edit(fresh, old.Retire())
	f.roll(m)
	m.api.restart()
	testbed.Must(t, m.api.readSecrets("first"))
	f.awaitAnswer("converged", verdict.No, "the alarm retired_key_needed")

	t.Log("the node is rebuilt without that key")
	m.shutDown()
	m.loseState()
	f.edit(fresh)
	m.install()
	m.startGateway()
	m.api.launch()
	f.awaitAnswer("converged", verdict.No, "its API server is not ready", "informer-sync")
	m.api.Await("fails to read a Secret", func() error {
		return testbed.Mentions(fmt.Sprint(m.api.readSecrets("first")), "Internal error")
	})
	// Each other check passes once the server has started.
	f.await("its readiness alone is in the way", func() error {
		w := f.runWait("converged", 0)
		return errors.Join(w.refuses("informer-sync"), wantEqual("the number of problems", len(w.Problems), 1))
	})
}

// The second server has other keys, and no identity Lease of its own.
func TestGateCountsEveryAPIServer(t *testing.T) {
	t.Parallel()
	f, key := newGatedFleet(t)
	f.serverFlags = []string{"--endpoint-reconciler-type=lease"}
	first := f.prepare("node-a")
	f.edit(f.newAWSKey("other", fakeaws.Region))
	second := f.prepare("node-b")
	f.edit(key)
	// Endpoints may not be on loopback. These are addresses for documentation, which nothing calls.
	first.api.args = append(first.api.args, "--advertise-address=192.0.2.1")
	second.api.args = append(second.api.args, "--advertise-address=192.0.2.2")
	first.open()
	f.waitFor("converged")

	for _, c := range []struct{ host, cause string }{
		{strings.Repeat("n", 64), "holds no identity Lease"},
		{first.name, "two API servers have this host name"},
	} {
		t.Log("its host name is", c.host)
		second.api.host = c.host
		second.api.start()
		testbed.Must(t, first.api.createSecret("first"))
		testbed.Must(t, testbed.Mentions(fmt.Sprint(second.api.readSecrets("first")), "Internal error"))
		f.awaitAnswer("converged", verdict.Unknown, "the Service kubernetes has 2 API servers, and only 1")

		second.startAgent()
		f.awaitAnswer("converged", verdict.No, c.cause, "its gateway runs another config")

		second.agent.Stop()
		second.api.Kill()
		// A server that cannot list the Secrets would never be ready.
		testbed.Must(t, first.api.core.Secrets(metav1.NamespaceDefault).Delete(t.Context(), "first",
			metav1.DeleteOptions{}))
		f.await("the report of the departed server is collected", func() error {
			objects, err := f.client().List(t.Context())
			return errors.Join(err, wantEqual("the number of reports", len(objects.Reports), 1))
		})
		f.waitFor("converged")
	}
}

const (
	gadgetCRD = `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
		"metadata": {"name": "gadgets.example.com"}, "spec": {
		"group": "example.com", "scope": "Cluster", "names": {"plural": "gadgets", "kind": "Gadget"},
		"versions": [{"name": "v1", "served": true, "storage": true,
			"schema": {"openAPIV3Schema": {"type": "object"}}}]}}`
	// absentAPI is aggregated from a Service that does not exist.
	absentAPI = `{"metadata": {"name": "v1.absent.example.com"}, "spec": {
		"group": "absent.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
		"service": {"namespace": "default", "name": "absent"}}}`
)

func TestGateCoversEveryResourceUnderAWildcard(t *testing.T) {
	t.Parallel()
	f, old := newGatedFleet(t)
	f.resources = `"*.*"`
	m := f.prepare("node-a")
	m.open()
	testbed.Must(t, m.api.createSecret("first"))
	m.api.createManifest("/api/v1/namespaces/default/configmaps", []byte("metadata: {name: first}"))
	m.api.createManifest(crdsPath, []byte(gadgetCRD))
	m.api.createManifest("/apis/example.com/v1/gadgets",
		[]byte(`{"apiVersion": "example.com/v1", "kind": "Gadget", "metadata": {"name": "first"}}`))
	m.api.createManifest("/apis/apiregistration.k8s.io/v1/apiservices", []byte(absentAPI))
	f.waitFor("converged")
	report := f.etcd.get("/registry/leases/" + cluster.DefaultNamespace + "/" + cluster.ReportName(m.name))
	if !bytes.HasPrefix(report, testbed.StoredPrefix("v2")) {
		t.Fatalf("the report is stored as %.40q", report)
	}

	fresh := f.newAWSKey("fresh", fakeaws.Region)
	f.edit(fresh, old.ReadOnly())
	f.roll(m)
	f.audit(1, old)
	f.startRewrapper(m, 10*fastRewrap, "--page-size=100")
	keyID := f.waitFor("rewrapped").Rewrap.Complete.KeyID

	moved := map[string]int{}
	for _, g := range f.audit(0, old).Groups {
		if g.KeyID == keyID {
			moved[g.Resource] += g.Objects
		} else if g.KeyID != "" && g.Objects > 0 {
			t.Errorf("%d of %s are left under %s", g.Objects, g.Resource, g.KeyID)
		}
	}
	for _, resource := range []string{"secrets", "configmaps", "gadgets.example.com", "namespaces"} {
		if moved[resource] == 0 {
			t.Errorf("no %s are among %v", resource, moved)
		}
	}

	t.Log("the node restarts without the old key")
	f.edit(fresh, old.Retire())
	f.roll(m)
	f.aws.SetKeyState(fakeaws.Key{ARN: old.AWS.Key}, fakeaws.Disabled)
	m.shutDown()
	m.boot()
	testbed.Must(t, m.api.readSecrets("first"))
	f.waitFor("converged")
}
