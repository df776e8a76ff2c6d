//go:build e2e

package e2e_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	spareRegion = "us-west-2"
	// These are rewrap rates. A slow run lasts over a minute, and no story waits for its end.
	fastRewrap, slowRewrap = 100, 1
)

// saga is three members that go from two AWS keys to one in Vault.
type saga struct {
	*fleet
	a, b, c               *member
	primary, spare, fresh testbed.Backend
}

// The stories share a cluster, and each begins where the last one ended: every change
// of key_id costs up to 20 s, the least time between an API server's Status calls.
func TestClusterOfThree(t *testing.T) {
	t.Parallel()
	s := &saga{fleet: newFleet(t, "v2", testbed.StartVault(t))}
	s.vault.CreateKey(vaultKey)
	s.primary, s.spare = s.newAWSKey("primary", fakeaws.Region), s.newAWSKey("spare", spareRegion)
	s.fresh = testbed.Backend{
		Name: "fresh", Vault: testbed.VaultBackend{Address: s.vault.URL, Key: vaultKey, TokenFile: tokenName},
	}
	s.edit(s.primary, s.spare)
	s.start("node-a", "node-b")
	s.a, s.b = s.members[0], s.members[1]

	for _, story := range []struct {
		name string
		play func()
	}{
		{"a new node's first write is read in an outage", s.outage},
		{"forged and oversized reports change no key", s.forgery},
		{"objects that are short of a slot are repaired", s.repair},
		{"a key is replaced with no restart", s.replaceKey},
		{"API servers go down, astray and around the gateway", s.strayServers},
		{"every node restarts cold without the old keys", s.coldStart},
		{"a rotation in the backend is followed by a rewrap", s.rotation},
		{"a rotation is rolled back halfway, and the leader dies", s.rollBack},
	} {
		began := time.Now()
		t.Log("story:", story.name)
		story.play()
		t.Log("it took", time.Since(began).Round(time.Second))
	}
	s.finish()
}

func (s *saga) outage() {
	s.c = s.join("node-c")
	s.awaitRefusal([]string{"node node-c: it has an API server and no report"})
	s.c.startAgent()
	s.waitFor("converged")

	s.aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
	testbed.Must(s.t, s.traffic.create(s.c, "first-of-c"))
	header := s.c.status().Header
	for _, peer := range []*member{s.a, s.b} {
		if bytes.Equal(peer.status().Header, header) {
			s.t.Fatalf("the new node has the KEK of %s", peer.name)
		}
		testbed.Must(s.t, errors.Join(peer.api.readSecrets("first-of-c"), s.traffic.readAll(peer)))
	}
	s.sendTraffic(s.c)
	s.awaitRefusal([]string{"node node-a: its gateway is cached"})
	s.aws.ClearFaults()
	s.waitFor("converged")
}

func (s *saga) repair() {
	s.startRewrapper(s.a, fastRewrap)
	// That run was under the key_id to which the short node will return.
	s.waitFor("rewrapped")
	s.aws.SetFault(fakeaws.KMS, spareRegion, fakeaws.ServerError())
	s.c.shutDown()
	s.c.loseState()
	s.c.boot()
	testbed.Must(s.t, s.traffic.create(s.c, "short"))
	short := func() int { return auditOf(s.t, nil, 0, "--endpoints", s.etcd.client).ShortOfSlots }
	if short() == 0 {
		s.t.Fatal("no object is short of a slot")
	}
	s.awaitRefusal([]string{"node node-c: its gateway is degraded"})

	s.aws.ClearFaults()
	s.waitFor("rewrapped")
	// The answer is no while that key writes, though nothing needs it.
	if found := s.audit(1, s.primary); found.Lost != 0 || found.ShortOfSlots != 0 || !found.SlotsChecked {
		s.t.Fatalf("after the repair, audit finds %+v", found)
	}
}

func (s *saga) replaceKey() {
	s.edit(s.primary, s.spare, s.fresh)
	s.roll(s.c, s.a)
	s.vault.Deny(s.c.name)
	s.awaitRefusal([]string{
		"node node-b: its gateway runs another config", "node node-c: its gateway is degraded: backend fresh",
	})
	s.wantNoRunToStart()
	s.wantLossWithout(s.primary, s.spare)
	s.allowVault(s.c.name)
	s.roll(s.b)
	s.waitFor("converged")

	s.edit(s.primary.ReadOnly(), s.spare.ReadOnly(), s.fresh)
	s.roll(s.b, s.c, s.a)
	s.waitFor("rewrapped")
	s.audit(0, s.primary, s.spare)
	testbed.Must(s.t, s.allUnder(s.a.status().GetKeyId()))

	s.edit(s.primary.Retire(), s.spare.Retire(), s.fresh)
	s.roll(s.a, s.c, s.b)
	s.waitFor("converged")
	s.aws.Deny(s.a.name, fakeaws.Decrypt)
	s.aws.Deny(s.b.name, fakeaws.Decrypt)
	s.aws.Deny(s.c.name, fakeaws.Decrypt)
}

func (s *saga) strayServers() {
	before := s.c.status()
	s.c.setInService(false)
	s.c.api.Kill()

	s.b.shutDown()
	s.b.setProviders(staticProvider(), s.kmsProvider(s.b))
	s.b.boot()
	testbed.Must(s.t, s.traffic.create(s.b, "around-the-gateway"))
	s.awaitRefusal([]string{
		"node node-b: its API server writes secrets through aescbc", "node node-c: its report is stale",
	})

	after := s.c.status()
	testbed.Must(s.t, errors.Join(
		testbed.Mentions(s.c.agent.Stdout(), "cannot publish the report"),
		s.c.gateway.Healthy(), testbed.Dial(s.t, s.c.socket()).RoundTrip(s.t.Context()),
		wantEqual("the phase", after.Phase, "serving"), wantEqual("the epoch", after.Epoch, before.Epoch),
	))

	// The same agent reports again. Its gateway has restarted, and so remembers no poll.
	s.c.shutDown()
	s.c.setProviders(s.kmsProvider(s.a), staticProvider())
	s.c.boot()
	s.awaitRefusal([]string{"node node-c: its API server does not poll this gateway"})
	s.wantNoRunToStart()
	if s.stored()["aescbc"] == 0 {
		s.t.Fatal("nothing went around the gateway")
	}
}

func (s *saga) coldStart() {
	for _, m := range []*member{s.c, s.a, s.b} {
		m.shutDown()
		m.setProviders(s.kmsProvider(m), staticProvider())
		m.boot()
		testbed.Must(s.t, s.traffic.readAll(m))
	}
	// No key has changed, yet what went around the gateway must be brought back.
	s.waitFor("rewrapped")
	testbed.Must(s.t, s.allUnder(s.a.status().GetKeyId()))
}

func (s *saga) rotation() {
	old := s.a.status().GetKeyId()
	s.vault.RotateKey(vaultKey)
	s.await("everything is under the new version", func() error {
		keyID := s.a.status().GetKeyId()
		if keyID == old {
			return errors.New("the key_id is the old one")
		}
		time.Sleep(time.Second) // An audit is dear.
		return s.allUnder(keyID)
	})
	s.waitFor("rewrapped")
	s.vault.Write("transit/keys/"+vaultKey+"/config", testbed.VaultParams{"min_decryption_version": 2})
	s.audit(0)
}

func (s *saga) rollBack() {
	s.rewrappers[0].Stop()
	leader := s.startRewrapper(s.a, slowRewrap)
	kept, abandoned := s.a.status().GetKeyId(), s.newAWSKey("abandoned", fakeaws.Region)
	s.aws.Allow(s.a.name, fakeaws.Decrypt)
	s.aws.Allow(s.b.name, fakeaws.Decrypt)
	s.aws.Allow(s.c.name, fakeaws.Decrypt)
	// Every API server has restarted since the first keys were retired, so they may go.
	s.edit(s.fresh, abandoned.ReadOnly())
	s.roll(s.a, s.b, s.c)

	// A key that only decrypts is not probed, so no one sees that a node loses it.
	s.aws.Deny(s.c.name, fakeaws.Decrypt)
	s.c.setInService(false)
	s.edit(abandoned, s.fresh.ReadOnly())
	s.roll(s.a, s.b)
	s.awaitRefusal([]string{"node node-c: it cannot open the header of node-a"})
	byHand := testbed.Start(s.t, testbed.Binary(s.t, "kms-gatewayctl"),
		[]string{"rewrap", "--output=json", "--wait=0s"}, onNodeOf(s.t, s.a.api))
	wantRewrap(s.t, byHand, 1, rewrap.Count{}, "not started", "node node-c: it cannot open what this node writes")
	s.aws.Allow(s.c.name, fakeaws.Decrypt)
	s.roll(s.c)
	s.waitFor("converged")
	s.c.setInService(true)
	// Its name is the last, so the slow runs never reach it.
	testbed.Must(s.t, s.traffic.create(s.c, "under-the-abandoned-key"))
	s.awaitRun(cluster.Running, 3)

	s.edit(s.fresh, abandoned.ReadOnly())
	s.roll(s.b)
	stopped := s.awaitRun(cluster.Stopped, 3)
	testbed.Must(s.t, testbed.Mentions(stopped.Cause, "no longer converged", "node-b"))
	// Traffic only adds to what is under the kept key, and a run would take from it.
	left := s.stored()[kept]
	s.wantNoRunToStart()
	if now := s.stored(); left == 0 || now[kept] < left-1 || now[stopped.KeyID] < 3 {
		s.t.Fatalf("the run stopped with %d objects under %s, and now etcd holds %v", left, kept, now)
	}

	s.roll(s.c, s.a)
	testbed.Must(s.t, wantEqual("the key_id", s.waitFor("converged").Nodes[0].Gateway.KeyID, kept))
	s.awaitRun(cluster.Running, 7)
	heir := s.startRewrapper(s.b, fastRewrap)
	s.wantLossWithout(abandoned)
	leader.Kill()
	s.waitFor("rewrapped")
	s.audit(0, abandoned)
	testbed.Must(s.t, s.allUnder(kept))
	if strings.Contains(heir.Stdout(), fmt.Sprintf("under %s, with 0 objects done", kept)) {
		s.t.Error("the second leader began at the top")
	}
	heir.Await("has finished the run", func() error { return testbed.Mentions(heir.Stdout(), "RewrapComplete") })
}
