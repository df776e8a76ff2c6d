//go:build e2e

package e2e_test

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const lastRelease = "../.tools/node/release/"

func TestTheLastReleaseRunsBesideThisOne(t *testing.T) {
	t.Parallel()
	runBeside(t, lastRelease+"kms-gateway", t.TempDir())
}

func TestTheLastReleasesAgentRunsBesideThisOne(t *testing.T) {
	t.Parallel()
	f, _ := newGatedFleet(t)
	upgraded, old := f.prepare("node-a"), f.prepare("node-b")
	upgraded.open()
	old.gateway.Stop()
	old.loseState()
	old.gateway = testbed.StartHealthy(t, testbed.Options{
		Peer: lastRelease + "kms-gateway", Socket: old.socket(), NoListen: true, Env: f.envOf(old.name),
		Args: []string{"--config=" + configIn(old.dir), "--termination-log=" + os.DevNull},
	})
	old.api.start()
	oldTool, err := filepath.Abs(lastRelease + "kms-gatewayctl")
	testbed.Must(t, err)
	old.agent = testbed.Start(t, oldTool, []string{
		"agent", "--socket=" + old.socket(), "--node-name=" + old.api.host, "--interval=2s",
		"--kubeconfig=" + old.api.kubeconfig(),
	}, nil)

	f.await("each gateway has opened the KEK in the other's report", func() error {
		objects, err := f.client().List(t.Context())
		if err := cmp.Or(err, wantEqual("the number of reports", len(objects.Reports), 2)); err != nil {
			return err
		}
		for i, r := range objects.Reports {
			other := objects.Reports[1-i]
			if !slices.Contains(r.Peers.Opened, cluster.HeaderID(other.Gateway.Header)) {
				return fmt.Errorf("%s has %+v", r.Node, r.Peers)
			}
		}
		return nil
	})
	f.awaitAnswer("converged", verdict.Unknown, "node node-b")

	old.agent.Stop()
	old.gateway.Stop()
	old.startGateway()
	old.startAgent()
	f.waitFor("converged")
}

// runBeside has a released gateway and this one read each other's data, under both KMS APIs.
// It ends with a roll-back, in which the release takes over stateDir unless that is "".
func runBeside(t *testing.T, release, stateDir string) {
	t.Helper()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	backend := func(region string) testbed.Backend {
		key := aws.CreateKey(fakeaws.KeySpec{Region: region})
		return testbed.Backend{Name: region, AWS: testbed.AWSBackend{Key: key.ARN}}
	}
	ring := testbed.Ring(backend(fakeaws.Region), backend(spareRegion))
	old := startRelease(t, release, aws.Env(), ring)
	timeless, byOld := old.AwaitSlots(2), old.Seal()

	ring.StateDir = stateDir
	n := testbed.StartNode(t, aws.Env(), ring)
	testbed.Must(t, wantEqual("the key_id with no period", n.AwaitSlots(2), timeless))
	dated := sealDated(t, n)

	periodic := ring
	periodic.RotationPeriod = "60d"
	testbed.Must(t, n.Reload(n.Config(periodic)))
	n.Await("has the period's key_id", n.KeyID(isNot(timeless)))
	inPeriod := sealDated(t, n)
	testbed.Must(t, old.Opens(dated, inPeriod))
	testbed.Must(t, n.Opens(byOld))

	n.Stop()
	back := startRelease(t, release, aws.Env(), ring)
	back.Await("has its former key_id", back.KeyID(is(timeless)))
	testbed.Must(t, back.Opens(byOld, dated, inPeriod))
	testbed.Must(t, old.Opens(back.Seal()))
}

// sealDated is Seal, and demands a header with a date.
func sealDated(t *testing.T, n *testbed.Node) testbed.Sealed {
	t.Helper()
	sealed := n.Seal()
	for _, annotation := range sealed.V2.GetAnnotations() {
		header, err := envelope.ParseHeader(annotation)
		if err == nil && !header.Created.IsZero() && bytes.Contains(sealed.V1, annotation) {
			return sealed
		}
	}
	t.Fatalf("what was written under %s has no dated header", sealed.V2.GetKeyId())
	return sealed
}

func startRelease(t *testing.T, release string, env []string, ring testbed.Keyring) *testbed.Node {
	t.Helper()
	if _, err := os.Stat(release); err != nil {
		t.Fatalf("%v: run this test through make, which builds the release", err)
	}
	socket := testbed.SocketPath(t)
	n := testbed.NewNode(t, socket, env)
	// The first release does not know that setting.
	config := bytes.Replace(n.Config(ring), []byte("stateDir: \"\"\n"), nil, 1)
	n.Gateway = testbed.StartHealthy(t, testbed.Options{Peer: release, NoListen: true, Env: env, Args: []string{
		"--config=" + testbed.WriteFile(t, "config.yaml", config), "--termination-log=" + os.DevNull,
	}})
	n.Client = testbed.Dial(t, socket)
	return n
}
