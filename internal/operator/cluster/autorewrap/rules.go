package autorewrap

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

// calm measures how long a cluster has been converged, with no new epoch and no failed Encrypt.
type calm struct {
	since time.Time
	state string
}

func (c *calm) note(now time.Time, v cluster.Verdict) time.Duration {
	state := ""
	for _, r := range v.Nodes {
		state += fmt.Sprintln(r.Node, r.Gateway.Epoch, r.Server.EncryptFailures)
	}
	if !v.Converged {
		c.reset()
		return 0
	}
	if c.since.IsZero() || state != c.state {
		c.since, c.state = now, state
	}
	return now.Sub(c.since)
}

func (c *calm) reset() { *c = calm{} }

// nextRun goes on from the latest run if that was for the same work, or else starts at the top.
func nextRun(now time.Time, v cluster.Verdict, resources []string, force bool) cluster.Run {
	// KMS v1 cannot tell an old key from the current one.
	force = force || slices.ContainsFunc(v.Nodes, func(r cluster.Report) bool { return r.Server.API == "v1" })
	run := cluster.Run{
		Epochs: v.Epochs(), KeyID: v.Nodes[0].Gateway.KeyID, Resources: resources, Forced: force, Began: now,
	}
	latest := v.Rewrap.Latest
	if latest.Covers(run.Epochs, nil) && slices.Equal(latest.Resources, resources) && (latest.Forced || !force) {
		run = *latest
	}
	run.State, run.Cause, run.Ended, run.Done = cluster.Running, "", time.Time{}, run.DoneBefore
	return run
}

// voidIfBypassed voids the record's runs while an API server writes around its gateway, which changes no epoch.
// It reports whether the record has changed.
func voidIfBypassed(record *cluster.Record, nodes []cluster.Report) (changed bool) {
	bypassed := slices.ContainsFunc(nodes, func(r cluster.Report) bool {
		return len(r.Server.BypassesOf(record.Resources)) > 0
	})
	for _, run := range []*cluster.Run{record.Complete, record.Latest} {
		if bypassed && run != nil && run.Epochs != nil {
			run.Epochs, changed = nil, true
		}
	}
	return changed
}

// reasonToStop returns "" while a run may go on.
func reasonToStop(run cluster.Run, v cluster.Verdict) string {
	switch {
	case !v.Converged:
		return "the cluster is no longer converged: " + v.Problems[0].String()
	case !maps.Equal(run.Epochs, v.Epochs()):
		return "a gateway's key changed, or a node came or went"
	}
	return ""
}

// newReports counts each node's reports, by their own times, so that no two clocks are compared.
type newReports map[string][]time.Time

// note reports whether each node has made a report since the first call. That takes
// three: the second may have been on its way already.
func (n newReports) note(v cluster.Verdict) bool {
	all := true
	for _, r := range v.Nodes {
		if !slices.ContainsFunc(n[r.Node], r.At.Equal) {
			n[r.Node] = append(n[r.Node], r.At)
		}
		all = all && len(n[r.Node]) >= 3
	}
	return all
}
