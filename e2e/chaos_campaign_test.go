//go:build e2e

package e2e_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/chaos"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Probes and the grace period are short, so that faults bite. Timeouts are long,
// so that a busy machine is no fault.
const (
	chaosProbe    = 500 * time.Millisecond
	chaosGrace    = time.Second
	chaosAttempt  = 4 * time.Second
	chaosDeadline = 20 * time.Second
	chaosRecovery = chaos.Recovery
	// Under chaos.Late a reply outlasts an attempt, and callers wait little longer.
	lateReply    = chaosAttempt + 500*time.Millisecond
	lateDeadline = lateReply + 2*time.Second
	// A try at a new KEK may wait 2.8 attempts for a backend that has begun to hang.
	chaosRekey = chaosRecovery + 3*chaosAttempt
)

type campaignPlan struct {
	binary string
	// policies has an entry for each node.
	policies []policy.OnDenied
	// backends has AWS, and then perhaps Vault.
	backends []chaos.Backend
	// directories gives each node stateDir and keyCacheDir.
	directories bool
	apiServers  bool
	// leaks compares chaos.SteadyNode at rest before the faults and after them.
	leaks bool
	steps []chaos.Step
	// converge is how long rule 5 waits.
	converge time.Duration
}

// campaign is the rig of docs/internals/architecture.md.
type campaign struct {
	campaignPlan
	t        *testing.T
	began    time.Time
	services *chaosServices
	nodes    []*chaosNode
	dead     []sealedValue
	// These say that a chaos.Flood or chaos.Late is in force.
	flooding, late atomic.Bool

	mu      sync.Mutex
	history chaos.History
	// gateways matches history.Processes.
	gateways []*testbed.Gateway
	stock    stock
}

func runCampaign(t *testing.T, plan campaignPlan) (*chaos.History, *chaos.Verdict) {
	c := &campaign{campaignPlan: plan, t: t, began: time.Now(), stock: newStock()}
	c.history.Setup = chaos.Setup{
		Policies: plan.policies, Backends: plan.backends, Directories: plan.directories,
		Grace: chaosGrace, Recovery: chaosRecovery, Rekey: chaosRekey,
	}
	var verdict *chaos.Verdict
	// The first cleanup runs last, so the output of processes does not bury it.
	t.Cleanup(func() { c.report(verdict) })
	c.services = startChaosServices(t)
	for i, onDenied := range plan.policies {
		c.nodes = append(c.nodes, c.newNode(i, onDenied))
	}
	c.each(func(n *chaosNode) { n.launch() })
	c.awaitKeys()
	c.storeForeignData()
	if plan.apiServers {
		store := startEtcd(t)
		c.each(func(n *chaosNode) { n.startAPIServer(store) })
	}

	wantNoLeak := c.watchForLeaks()
	stopSupervisors := c.background((*chaosNode).supervise)
	defer stopSupervisors()
	stopTraffic := c.background(c.traffic()...)
	defer stopTraffic()
	c.play()
	c.settle()
	stopTraffic()
	wantNoLeak()
	stopSupervisors()
	c.restartCold()
	c.each((*chaosNode).readBack)
	c.each((*chaosNode).kill)
	verdict = chaos.Check(&c.history)
	return &c.history, verdict
}

func (c *campaign) now() time.Duration { return time.Since(c.began) }

func (c *campaign) record(change func(h *chaos.History)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.history)
}

// each runs do on all nodes at once, and ends the test if that fails it.
func (c *campaign) each(do func(*chaosNode)) {
	var wg sync.WaitGroup
	for _, n := range c.nodes {
		wg.Go(func() { do(n) })
	}
	wg.Wait()
	if c.t.Failed() {
		c.t.FailNow()
	}
}

// worker runs on a node until ctx is done.
type worker func(n *chaosNode, ctx context.Context)

func (c *campaign) background(workers ...worker) (stop func()) {
	ctx, cancel := context.WithCancel(c.t.Context())
	var wg sync.WaitGroup
	for _, n := range c.nodes {
		for _, work := range workers {
			wg.Go(func() { work(n, ctx) })
		}
	}
	return func() { cancel(); wg.Wait() }
}

func (c *campaign) awaitKeys() {
	c.each(func(n *chaosNode) {
		testbed.Eventually(c.t, "a new gateway has all slots", func() error {
			state := n.state()
			if !c.history.Setup.Converged([]chaos.State{state}) {
				return fmt.Errorf("node %d is at %+v", n.index, state)
			}
			return nil
		})
	})
}

// settle records the states for rule 5. A gateway that starts only now knows the
// right key_id, whereas the nodes could agree on one that is out of date.
func (c *campaign) settle() {
	witness := c.newNode(len(c.nodes), policy.Failover)
	gateway := witness.start()
	defer gateway.end()
	var states []chaos.State
	deadline := time.Now().Add(c.converge)
	for time.Now().Before(deadline) {
		states = nil
		for _, n := range c.nodes {
			states = append(states, n.state())
		}
		states = append(states, gateway.state(c.t.Context()))
		if c.history.Setup.Converged(states) {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	c.record(func(h *chaos.History) { h.Settled = states })
}

// watchForLeaks samples the steady gateway at rest. The check that it returns waits for as small a sample.
func (c *campaign) watchForLeaks() (check func()) {
	if !c.leaks {
		return func() {}
	}
	before := c.atRest()
	return func() {
		testbed.Eventually(c.t, "nothing has leaked", func() error { return chaos.Leak(before, c.atRest()) })
	}
}

// atRest has the key services hang up on idle connections, and then reads the steady gateway's metrics.
func (c *campaign) atRest() chaos.Sample {
	keepAlive := func(on bool) {
		c.services.aws.SetKeepAlives(on)
		c.services.proxy.SetKeepAlives(on)
	}
	keepAlive(false)
	defer keepAlive(true)
	var readings []chaos.Sample
	for range 40 {
		time.Sleep(70 * time.Millisecond)
		s, ok := c.nodes[chaos.SteadyNode].read()
		if !ok {
			c.t.Fatal("the steady gateway gives no metrics")
		}
		readings = append(readings, s)
	}
	rest := chaos.AtRest(readings)
	c.t.Logf("at rest: %v goroutines, %v descriptors", rest.Goroutines, rest.Descriptors)
	return rest
}

// restartCold leaves no key in any memory or directory.
func (c *campaign) restartCold() {
	c.each(func(n *chaosNode) {
		n.kill()
		n.emptyDirectories()
		if n.api != nil {
			n.api.Kill()
		}
	})
	c.each(func(n *chaosNode) { n.launch() })
	c.awaitKeys()
	if c.apiServers {
		c.each((*chaosNode).restartAPIServer)
	}
}

// report logs the verdict, if the run got that far, and keeps the evidence of a failure.
func (c *campaign) report(v *chaos.Verdict) {
	if v != nil && len(c.nodes) > 1 {
		c.t.Logf("after %v:\n%s", c.now().Round(time.Second), chaos.Summary(&c.history, v))
	}
	if v != nil {
		c.t.Logf("broken rules: %v\n%s", v.Broken(), strings.Join(v.Examples, "\n"))
	}
	if !c.t.Failed() {
		return
	}
	dir, err := os.MkdirTemp("", "chaos")
	testbed.Must(c.t, err)
	text, err := json.Marshal(c.history)
	testbed.Must(c.t, err)
	testbed.Must(c.t, os.WriteFile(filepath.Join(dir, "history.json"), text, 0o600))
	for i, g := range c.gateways {
		testbed.Must(c.t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("process-%d.log", i)), []byte(g.Output()), 0o600))
	}
	c.t.Logf("the history and the gateways' logs are in %s; its times count from %s",
		dir, c.began.Format(time.RFC3339Nano))
}
