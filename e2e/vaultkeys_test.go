//go:build e2e

package e2e_test

import (
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestVaultKeyIdentity(t *testing.T) {
	t.Parallel()
	testbed.Together(t, map[string]func(*testing.T){
		"deleted and re-created":    vaultKeyRecreated,
		"another address and Vault": vaultMoved,
	})
}

func vaultKeyRecreated(t *testing.T) {
	s := startServices(t)
	n := testbed.StartNode(t, s.aws.Env(), s.ring())
	old, before := n.AwaitSlots(2), n.Seal()
	s.vault.DeleteKey(vaultKey)
	s.vault.CreateKey(vaultKey)
	// One probe interval, and a moment for the probe that confirms it.
	testbed.Within(t, 35*time.Second, "another key_id", n.KeyID(isNot(old)))
	keyID, after := n.AwaitSlots(2), n.Seal()
	n.Await("raises the alarm", n.Logged("error", "no longer opens", "standby"))
	testbed.Must(t, n.Gauge(1, "kms_gateway_slots_lost_total", "backend=standby"))

	n.Restart(s.ring())
	testbed.Must(t, n.Opens(before, after))
	n.Await("keeps the new key_id", n.KeyID(is(keyID)))

	n.Restart(testbed.Ring(s.standby))
	testbed.Must(t, n.Opens(after))
	if n.Opens(before) == nil {
		t.Error("the re-created key opened the deleted one's data")
	}
}

func vaultMoved(t *testing.T) {
	s := startServices(t)
	n := testbed.StartNode(t, s.aws.Env(), s.ring())
	keyID, written := n.AwaitSlots(2), n.Seal()

	moved := s.standby.Named("moved")
	moved.Vault.Address = s.vault.URL
	testbed.Must(t, n.Reload(n.Config(testbed.Ring(moved, s.primary))))
	testbed.Must(t, n.KeyID(is(keyID))())
	n.Restart(testbed.Ring(moved, s.primary))
	n.Await("keeps its key_id", n.KeyID(is(keyID)))
	n.Restart(testbed.Ring(moved))
	testbed.Must(t, n.Opens(written))
	n.AwaitSlots(1)

	other := testbed.StartVault(t)
	namesake := s.standby
	namesake.Vault.Address, namesake.Vault.TokenFile = other.URL, other.Provision(vaultKey)
	err := n.Reload(n.Config(testbed.Ring(namesake)))
	if err == nil || !strings.Contains(err.Error(), "strands the data") {
		t.Errorf("a reload to another Vault alone gave %v, want a refusal", err)
	}

	n.Restart(s.ring())
	n.AwaitSlots(2)
	// It comes first, so it is offered the slot and must pass the read on.
	namesake.OnAccessDenied = "exit"
	swapped := testbed.Ring(namesake, s.primary)
	testbed.Must(t, n.Reload(n.Config(swapped)))
	n.Await("changes key_id", n.KeyID(isNot(keyID)))
	next := n.AwaitSlots(2)
	n.Restart(swapped)
	testbed.Must(t, n.Opens(written))
	n.Await("keeps the new key_id", n.KeyID(is(next)))
}
