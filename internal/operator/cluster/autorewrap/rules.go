package autorewrap

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const maxCause = 900

// Term holds a leader's decisions. It does no I/O.
type Term struct {
	// Resources narrows the runs, unless it is empty.
	Resources []string
	Force     bool
	// Settle is how long the cluster must have been calm before a run, and Rest comes on top after a failed one.
	Settle, Rest time.Duration

	calm calm
	// run is nil between runs.
	run *cluster.Run
	// record is the latest that was read.
	record cluster.Record
	// looks has the times at which each node's agent has seen its API server since the run's last write.
	looks map[string][]time.Time
}

// Work is how far the job of a run has come.
type Work struct {
	cluster.Place
	// Done and Total count this job's objects, and DoneBefore those before Place.
	Done, Total, DoneBefore int64
	Ended                   bool
	// Failure is empty unless it has ended badly.
	Failure string
}

// Step is what the leader must do.
type Step struct {
	// Save is a record to store, if it is set.
	Save *cluster.Record
	// Start is a run whose job begins now, and Ended one that is over.
	Start, Ended *cluster.Run
}

// Writing reports whether a job may be at work.
func (t *Term) Writing() bool { return t.run != nil && t.run.State == cluster.Running }

// Next takes a look at the cluster, which was made after work was read.
func (t *Term) Next(now time.Time, s cluster.State, work Work) (step Step) {
	if s.Rewrap != nil {
		t.record = *s.Rewrap
	}
	calmFor := t.calm.note(now, s)
	changed := s.Rewrap != nil && t.amend(s)
	switch {
	case t.run != nil:
		step.Ended = t.follow(now, s, work)
	case calmFor >= t.Settle && s.MayRewrap().Answer() == verdict.Yes && t.isDue(s):
		t.run = new(t.nextRun(now, s))
		step.Start, t.record.Latest = new(*t.run), new(*t.run)
	case !changed:
		return step
	}
	step.Save = new(t.record)
	return step
}

// amend keeps the record's resources current, and voids the runs that s undoes.
// It reports whether the record has changed.
func (t *Term) amend(s cluster.State) (changed bool) {
	resources := t.Resources
	if len(resources) == 0 {
		resources = []string{"*.*"}
	}
	changed = !slices.Equal(t.record.Resources, resources)
	t.record.Resources = resources
	for _, run := range []**cluster.Run{&t.record.Complete, &t.record.Latest, &t.run} {
		if *run != nil && (*run).Epochs != nil && s.Undoes((*run).Epochs) {
			void := **run // The metrics read the original.
			void.Epochs = nil
			*run, changed = &void, true
		}
	}
	return changed
}

// resourcesOf returns what a run would cover now.
func (t *Term) resourcesOf(s cluster.State) []string {
	if len(t.Resources) > 0 {
		return t.Resources
	}
	return s.Writers().Ours()
}

func (t *Term) isDue(s cluster.State) bool {
	complete := t.record.Complete
	return !complete.IsOf(s.Epochs()) || !slices.Equal(complete.Resources, t.resourcesOf(s))
}

// nextRun goes on from the latest run if that was for the same work, or else starts at the top.
func (t *Term) nextRun(now time.Time, s cluster.State) cluster.Run {
	run := cluster.Run{
		Epochs: s.Epochs(), KeyID: s.Nodes[0].Gateway.KeyID, Resources: t.resourcesOf(s),
		Forced: t.Force || s.NeedsForce(), Began: now,
	}
	latest := t.record.Latest
	if latest.IsOf(run.Epochs) && slices.Equal(latest.Resources, run.Resources) && (latest.Forced || !run.Forced) {
		run = *latest
	}
	run.State, run.Cause, run.Ended, run.Done = cluster.Running, "", time.Time{}, run.DoneBefore
	return run
}

// follow moves the run on, and returns it if it is over.
func (t *Term) follow(now time.Time, s cluster.State, work Work) (ended *cluster.Run) {
	run := t.run
	run.Place, run.Done, run.Total, run.DoneBefore = work.Place, work.Done, work.Total, work.DoneBefore
	switch may := s.MayRewrap(); {
	case may.Answer() != verdict.Yes:
		run.State, run.Cause = cluster.Stopped, "the cluster is no longer converged: "+may.Reasons()[0]
	case !maps.Equal(run.Epochs, s.Epochs()):
		run.State, run.Cause = cluster.Stopped, "a key or an EncryptionConfiguration changed, or a node came or went"
	case work.Failure != "":
		run.State, run.Cause = cluster.Failed, work.Failure
	case work.Ended && run.State == cluster.Running:
		run.State, t.looks = cluster.Confirming, map[string][]time.Time{}
	}
	if run.State == cluster.Confirming && t.isConfirmed(s) {
		run.State = cluster.Complete
	}
	run.Cause = text.Clip(run.Cause, maxCause)
	t.record.Latest = new(*run)
	if run.State == cluster.Running || run.State == cluster.Confirming {
		return nil
	}
	run.Ended, t.record.Latest, t.run = now, run, nil
	t.calm.since = now
	switch run.State {
	case cluster.Complete:
		t.record.Complete, t.record.Latest = run, nil
	case cluster.Failed:
		t.calm.since = now.Add(t.Rest)
	}
	return run
}

// isConfirmed reports whether each agent has seen its gateway and its API server since the last write. That
// takes three looks, since the second may have begun before it. No two clocks are compared.
func (t *Term) isConfirmed(s cluster.State) bool {
	all := true
	for _, r := range s.Nodes {
		if !slices.ContainsFunc(t.looks[r.Node], r.Server.SeenAt.Equal) {
			t.looks[r.Node] = append(t.looks[r.Node], r.Server.SeenAt)
		}
		all = all && len(t.looks[r.Node]) >= 3
	}
	return all
}

// calm measures how long a cluster has been converged, with no new epoch and no failed Encrypt.
type calm struct {
	since time.Time
	state string
}

func (c *calm) note(now time.Time, s cluster.State) time.Duration {
	state := ""
	for _, r := range s.Nodes {
		state += fmt.Sprintln(r.Node, r.Epoch(), r.Server.EncryptFailures)
	}
	if !s.Converged {
		*c = calm{}
		return 0
	}
	if c.since.IsZero() || state != c.state {
		c.since, c.state = now, state
	}
	return now.Sub(c.since)
}
