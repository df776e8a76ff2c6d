package autorewrap

import (
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

func converged(epoch string) cluster.Verdict {
	node := cluster.Report{Node: "a", Gateway: cluster.Gateway{Epoch: epoch}, Server: cluster.Server{API: "v2"}}
	return cluster.Verdict{Converged: true, Nodes: []cluster.Report{node}, Rewrap: &cluster.Record{}}
}

func TestWhatEndsACalm(t *testing.T) {
	t.Parallel()
	failedEncrypt := converged("1")
	failedEncrypt.Nodes[0].Server.EncryptFailures = 1
	for name, tc := range map[string]struct {
		between, last cluster.Verdict
		want          time.Duration
	}{
		"nothing":          {converged("1"), converged("1"), 20 * time.Second},
		"a failed read":    {cluster.Verdict{}, converged("1"), 0},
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
		stopped := nextRun(time.Unix(1, 0), converged("1"), []string{"secrets"}, false)
		stopped.State, stopped.Continue = cluster.Stopped, "token"
		v := converged(tc.epoch)
		v.Rewrap.Latest, v.Nodes[0].Server.API = &stopped, tc.api
		run := nextRun(time.Unix(2, 0), v, []string{tc.resource}, false)
		if (run.Continue != "") != tc.resumes || run.Forced != (tc.api == "v1") || run.State != cluster.Running {
			t.Errorf("%s: %+v", name, run)
		}
		if stops := reasonToStop(stopped, v) != ""; stops != (tc.epoch != "1") {
			t.Errorf("%s: stops is %t", name, stops)
		}
	}
}

func TestOnlyReportsMadeAfterARunConfirmIt(t *testing.T) {
	t.Parallel()
	seen, v := newReports{}, converged("1")
	for i, second := range []int64{1, 1, 2, 2, 3} {
		v.Nodes[0].At = time.Unix(second, 0)
		if got := seen.note(v); got != (second == 3) {
			t.Errorf("look %d: %t", i, got)
		}
	}
}

func TestAWriteAroundTheGatewayVoidsEveryRun(t *testing.T) {
	epochs := cluster.Epochs{"a": "1"}
	for resource, voids := range map[string]bool{"secrets": true, "": true, "configmaps": false} {
		record := &cluster.Record{
			Resources: []string{"secrets"},
			Complete:  &cluster.Run{Epochs: epochs}, Latest: &cluster.Run{Epochs: epochs},
		}
		nodes := []cluster.Report{{}, {Server: cluster.Server{Bypasses: map[string]string{resource: "identity"}}}}
		changed := voidIfBypassed(record, nodes)
		complete, latest := record.Complete.Covers(epochs, nil), record.Latest.Covers(epochs, nil)
		if changed != voids || complete == voids || latest == voids {
			t.Errorf("a bypass of %q left %+v and %+v", resource, record.Complete, record.Latest)
		}
		if voidIfBypassed(record, nodes) {
			t.Errorf("a bypass of %q has the record stored again and again", resource)
		}
	}
}
