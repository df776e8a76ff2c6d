//go:build e2e

package e2e_test

import (
	"cmp"
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/chaos"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	// shortCampaign is long enough for any seed to deal every fault.
	shortCampaign = 50 * time.Second
	// shortOutages has two outages.
	shortOutages = 30 * time.Second
)

//nolint:gochecknoglobals // Test flags must exist before TestMain runs.
var (
	chaosSeed   = flag.Uint64("chaos.seed", 1, "the seed of a campaign's faults")
	chaosLength = flag.Duration("chaos.duration", 0, "how long a campaign injects faults, if not briefly")
)

func TestChaos(t *testing.T) {
	t.Parallel()
	length := cmp.Or(*chaosLength, shortCampaign)
	t.Logf("make chaos SEED=%d DURATION=%v", *chaosSeed, length)
	policies := []policy.OnDenied{chaos.SteadyNode: policy.Failover, policy.Exit, policy.Wait}
	h, v := runCampaign(t, campaignPlan{
		binary: testbed.Binary(t, "kms-gateway"), policies: policies, apiServers: true,
		backends: []chaos.Backend{chaos.AWS, chaos.Vault}, directories: true, leaks: true,
		steps: chaos.Schedule(*chaosSeed, length, len(policies)), converge: testbed.Patience,
	})
	broken := v.Broken()
	if broken != nil {
		t.Errorf("rules %v are broken", broken)
	}

	if v.UnderFault == 0 || v.Uncached == 0 || v.WhileLocked == 0 {
		t.Errorf("the run proves too little: it judged %d calls under a fault, %d of them uncached, "+
			"and %d under a lock",
			v.UnderFault, v.Uncached, v.WhileLocked)
	}
	if h.DeadCalls == 0 || v.InFlood == 0 || v.WhileLate == 0 {
		t.Errorf("the run proves too little: it judged %d calls among %d for dead data, and %d while replies were late",
			v.InFlood, h.DeadCalls, v.WhileLate)
	}
	for node := range policies {
		if !slices.ContainsFunc(h.Writes, func(w chaos.Write) bool { return w.Node == node && w.Secret && w.Acked }) {
			t.Errorf("the run proves too little: node %d stored no Secret", node)
		}
	}
	if length >= chaos.SoakLength {
		testbed.Must(t, chaos.MemoryLeak(h.Samples))
	}
}

func TestChaosWithOneBackend(t *testing.T) {
	t.Parallel()
	length := cmp.Or(*chaosLength, shortOutages)
	t.Logf("make chaos BACKENDS=1 SEED=%d DURATION=%v", *chaosSeed, length)
	policies := []policy.OnDenied{policy.Failover, policy.Exit, policy.Wait}
	_, v := runCampaign(t, campaignPlan{
		binary: testbed.Binary(t, "kms-gateway"), policies: policies,
		backends: []chaos.Backend{chaos.AWS}, directories: true,
		steps: chaos.Outages(*chaosSeed, length, len(policies)), converge: testbed.Patience,
	})
	broken := v.Broken()
	if broken != nil {
		t.Errorf("rules %v are broken", broken)
	}
	if v.RecalledDecrypts == 0 || v.RecalledEncrypts == 0 {
		t.Errorf("the run proves too little: it judged %d Decrypts and %d Encrypts after a restart in an outage",
			v.RecalledDecrypts, v.RecalledEncrypts)
	}
}
