package autorewrap

import (
	"cmp"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

func converged(epoch string) cluster.State {
	node := cluster.Report{Node: "a", Gateway: cluster.Gateway{Epoch: epoch}, Server: cluster.Server{API: "v2"}}
	node.Server.Encryption = cluster.Encryption{Hash: "file", Writers: cluster.Writers{"secrets": {Ours: true}}}
	record := &cluster.Record{Resources: []string{"*.*"}}
	return cluster.State{Converged: true, Nodes: []cluster.Report{node}, Rewrap: record}
}

func TestWhatEndsACalm(t *testing.T) {
	t.Parallel()
	failedEncrypt := converged("1")
	failedEncrypt.Nodes[0].Server.EncryptFailures = 1
	for name, tc := range map[string]struct {
		between, last cluster.State
		want          time.Duration
	}{
		"nothing":          {converged("1"), converged("1"), 20 * time.Second},
		"a failed read":    {cluster.State{}, converged("1"), 0},
		"a new epoch":      {converged("2"), converged("2"), 10 * time.Second},
		"a failed Encrypt": {failedEncrypt, failedEncrypt, 10 * time.Second},
	} {
		var c calm
		c.note(time.Unix(100, 0), converged("1"))
		c.note(time.Unix(110, 0), tc.between)
		if got := c.note(time.Unix(120, 0), tc.last); got != tc.want {
			t.Errorf("%s: calm for %v, want %v", name, got, tc.want)
		}
	}
}

func TestAResumePointHoldsOnlyForTheSameWork(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		epoch, api, resource string
		resumes              bool
	}{
		"same":             {"1", "v2", "secrets", true},
		"a new epoch":      {"2", "v2", "secrets", false},
		"another resource": {"1", "v2", "configmaps", false},
		"KMS v1 shows":     {"1", "v1", "secrets", false},
	} {
		first, next := Term{Resources: []string{"secrets"}}, Term{Resources: []string{tc.resource}}
		stopped := first.Next(time.Unix(1, 0), converged("1"), Work{}).Start
		stopped.State, stopped.Continue = cluster.Stopped, "token"
		v := converged(tc.epoch)
		v.Rewrap.Latest, v.Nodes[0].Server.API = stopped, tc.api
		run := next.Next(time.Unix(2, 0), v, Work{}).Start
		if (run.Continue != "") != tc.resumes || run.Forced != (tc.api == "v1") || run.State != cluster.Running {
			t.Errorf("%s: %+v", name, run)
		}
		if stops := first.Next(time.Unix(2, 0), v, Work{}).Ended != nil; stops != (tc.epoch != "1") {
			t.Errorf("%s: stops is %t", name, stops)
		}
	}
}

func TestOnlyReportsMadeAfterARunConfirmIt(t *testing.T) {
	t.Parallel()
	term, v := Term{}, converged("1")
	term.Next(time.Unix(1, 0), v, Work{})
	for i, second := range []int64{1, 1, 2, 2, 3} {
		v.Nodes[0].Server.SeenAt = time.Unix(second, 0)
		step := term.Next(time.Unix(2, 0), v, Work{Ended: true})
		if got := step.Save.Complete != nil; got != (second == 3) {
			t.Errorf("look %d: %t", i, got)
		}
	}
}

func TestAServerThatARunDidNotKnowVoidsIt(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		report cluster.Report
		voids  bool
	}{
		"a new node":        {cluster.Report{Node: "b"}, true},
		"a twin":            {cluster.Report{Node: "a.x", Host: "a", Gateway: cluster.Gateway{Epoch: "2"}}, true},
		"a node that boots": {cluster.Report{Node: "a.x", Host: "a"}, false},
		"an agent with no file": {
			cluster.Report{Node: "a", Server: cluster.Server{Bypasses: map[string]string{"": "kms"}}}, false,
		},
	} {
		term, v := Term{Settle: time.Hour}, converged("1")
		v.Rewrap.Complete = &cluster.Run{Epochs: v.Epochs()}
		v.Nodes = append(v.Nodes, tc.report)
		saved := term.Next(time.Unix(1, 0), v, Work{}).Save
		if voids := saved != nil && saved.Complete.Epochs == nil; voids != tc.voids || v.Rewrap.Complete.Epochs == nil {
			t.Errorf("%s: saved %+v, and the look has %+v", name, saved, v.Rewrap.Complete)
		}
	}
}

func TestAWriteAroundTheGatewayVoidsEveryRun(t *testing.T) {
	t.Parallel()
	for resource, voids := range map[string]bool{"secrets": true, "": true, "configmaps": false} {
		term, v := Term{Settle: time.Hour}, converged("1")
		epochs := v.Epochs()
		v.Rewrap.Complete, v.Rewrap.Latest = &cluster.Run{Epochs: epochs}, &cluster.Run{Epochs: epochs}
		v.Nodes[0].Server.Bypasses = map[string]string{resource: "identity"}
		saved := term.Next(time.Unix(1, 0), v, Work{}).Save
		v.Rewrap = cmp.Or(saved, v.Rewrap)
		complete, latest := v.Rewrap.Complete, v.Rewrap.Latest
		if (saved != nil) != voids || complete.IsOf(epochs) == voids || latest.IsOf(epochs) == voids {
			t.Errorf("a bypass of %q left %+v and %+v", resource, complete, latest)
		}
		if term.Next(time.Unix(2, 0), v, Work{}).Save != nil {
			t.Errorf("a bypass of %q has the record stored again and again", resource)
		}
	}
}
