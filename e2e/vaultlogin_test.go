//go:build e2e

package e2e_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// allowAppRole lets the role id "id" use a new key "k", and returns a secret id.
func allowAppRole(v *testbed.Vault) []byte {
	v.CreateKey("k")
	v.Allow("k")
	v.Write("sys/auth/approle", testbed.VaultParams{"type": "approle"})
	v.Write("auth/approle/role/r", testbed.VaultParams{"token_policies": "k", "role_id": "id"})
	return []byte(v.Write("auth/approle/role/r/secret-id", nil).Data.SecretID)
}

func TestAWrongSecretIDLocksWithoutAnExit(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	v.Provision("other")
	good, secretID := allowAppRole(v), testbed.WriteFile(t, "id", []byte("wrong"))
	config := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, `version: 1
stateDir: ""
accessDeniedGrace: 1ms
keyrings:
  - listen: %q
    backends: [{name: a, vault: {address: %q, key: k, appRole: {roleId: id, secretIdFile: %q}}}]
`, testbed.SocketPath(t), v.URL, secretID))
	g := testbed.StartGateway(t, testbed.Options{NoListen: true, Args: []string{"--config=" + config}})
	g.Await("locks", g.Logged("error", "keyring locked"))
	g.Await("outlasts as many probes as would lock the role", func() error {
		if denied := g.Metrics().Sum("kms_gateway_probes_total", "result=denied"); denied <= 5 {
			return fmt.Errorf("only %v were denied", denied)
		}
		return nil
	})
	testbed.Must(t, os.WriteFile(secretID, good, 0o600))
	g.Await("serves", g.Healthy)
}

func TestExitRevokesOnlyTheTokenOfALogin(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	tokenFile := v.Provision("other")
	secretID := testbed.WriteFile(t, "id", allowAppRole(v))
	config := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, `version: 1
stateDir: ""
healthAddress: ""
keyrings:
  - listen: %[1]q
    backends:
      - {name: login, vault: {address: %[2]q, key: k, appRole: {roleId: id, secretIdFile: %[3]q}}}
      - {name: file, vault: {address: %[2]q, key: other, tokenFile: %[4]q}}
`, testbed.SocketPath(t), v.URL, secretID, tokenFile))
	tokens := func(want int) func() error {
		return func() error {
			reply, err := v.Call("LIST", "auth/token/accessors", nil)
			if n := len(reply.Data.Keys) - 1; err == nil && n != want {
				return fmt.Errorf("%d tokens besides root's, want %d", n, want)
			}
			return err
		}
	}
	g := testbed.StartGateway(t, testbed.Options{NoListen: true, Args: []string{"--config=" + config}})
	g.Await("serves", g.Logged("info", `"phase":"serving"`))
	testbed.Must(t, tokens(2)())
	g.Stop()
	testbed.Must(t, tokens(1)())
}
