//go:build e2e

package e2e_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const strictFIPS = "GODEBUG=fips140=only"

func TestStrictFIPSModeServesFromVault(t *testing.T) {
	t.Parallel()
	wantStrictFIPSServes(t, startServices(t).standby, nil)
}

func TestStrictFIPSModeServesFromAnHSM(t *testing.T) {
	t.Parallel()
	hsm := hsmVendor(t)
	wantStrictFIPSServes(t, hsm.backend, hsm.env)
}

func wantStrictFIPSServes(t *testing.T, backend testbed.Backend, env []string) {
	t.Helper()
	n := testbed.StartNode(t, append(env, strictFIPS), testbed.Ring(backend))
	n.AwaitSlots(1)
	sealed := n.Seal()
	n.Restart(testbed.Ring(backend))
	n.AwaitSlots(1)
	testbed.Must(t, n.Opens(sealed))
}

func TestStrictFIPSModeRefusesToJudgeObjects(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"audit", "recover"} {
		p := runCtl(t, []string{strictFIPS}, 78, command, "--snapshot", testbed.WriteFile(t, "backup.db", nil))
		testbed.Must(t, testbed.Mentions(p.Stderr(), "fips140=only forbids", "with fips140=on"))
	}
}
