//go:build e2e

package e2e_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// The two run in turn, to spare a small machine.
func TestClusterOfTwo(t *testing.T) {
	t.Parallel()
	t.Run("direct format and no identity Leases", func(t *testing.T) {
		f := newFleet(t, "v2", nil)
		f.format, f.serverFlags = "direct", []string{"--feature-gates=APIServerIdentity=false"}
		old := f.startUnderOneKey()
		f.awaitRefusal([]string{"no API server holds an identity Lease", "--api-servers"})
		f.awaitRefusal([]string{"only 2 of the 3 API servers"}, "--api-servers=3")
		f.countFlags = []string{"--api-servers=2"}
		testbed.Must(t, wantEqual("forced", f.moveOff(old).Forced, false))
	})
	t.Run("KMS v1", func(t *testing.T) {
		f := newFleet(t, "v1", nil)
		old := f.startUnderOneKey()
		testbed.Must(t, wantEqual("forced", f.moveOff(old).Forced, true))
	})
}

func (f *fleet) startUnderOneKey() testbed.Backend {
	key := f.newAWSKey("old", fakeaws.Region)
	f.edit(key)
	f.start("node-a", "node-b")
	return key
}

// moveOff replaces a key by another, and returns the run that made it safe to retire.
func (f *fleet) moveOff(old testbed.Backend) *cluster.Run {
	a, b := f.members[0], f.members[1]
	fresh := f.newAWSKey("fresh", fakeaws.Region)
	f.startRewrapper(a, fastRewrap)
	// The direct format has only one writing backend.
	f.edit(old, fresh.ReadOnly())
	f.roll(a, b)
	f.waitFor("rewrapped")
	f.wantLossWithout(old)

	f.edit(fresh, old.ReadOnly())
	f.roll(b)
	f.awaitRefusal([]string{"node node-a: its gateway runs another config"})
	f.roll(a)
	run := f.waitFor("rewrapped").Rewrap.Complete
	f.audit(0, old)

	f.edit(fresh, old.Retire())
	f.roll(a, b)
	f.waitFor("converged")
	f.audit(0)
	f.finish()
	return run
}
