package cluster

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
)

// releasedReport is node b's, with each field that the release 41f5b21 stores.
const releasedReport = `{"version":1,"node":"b","at":"2001-09-09T01:46:40Z","validSeconds":100,
"gateway":{"release":"1","configHash":"config","phase":"serving","trouble":"slow","keyId":"key","epoch":"epoch-b",
	"slots":2,"configuredSlots":2,"unreadable":["foreign"],"header":"Yg==","seedHeader":"AQ=="},
"server":{"api":"v2","polledAt":"2001-09-09T01:46:30Z","hasKeyId":true,"encryptError":"e","encryptFailures":1,
	"metricsError":"m","hash":"h","bypasses":{"configmaps":"identity"}},
"peers":{"opened":["a"],"failed":{"c":"denied"},"error":"p"}}`

func TestAReportOfTheLastReleaseIsReadAndProvesNothing(t *testing.T) {
	t.Parallel()
	o := parseObjects([]coordinationv1.Lease{leaseOf("report-b", releasedReport)})
	if len(o.Reports) != 1 || string(o.Reports[0].Gateway.Header) != "b" {
		t.Fatalf("got %+v", o)
	}
	s := newScene()
	old := o.Reports[0]
	old.Server.EncryptError, old.Server.MetricsError, old.Server.Hash, old.Peers = "", "", s.b.Server.Hash, s.b.Peers
	*s.b = old
	if got := s.judge().Problems; len(got) != 1 || !got[0].Unknown || !strings.Contains(got[0].Cause, "too old") {
		t.Errorf("got %+v", got)
	}
	if next := newScene().b.Named(o.Reports); next.Node != "b" {
		t.Errorf("the upgraded agent reports as %s", next.Node)
	}
}

// That release passes over the fields that it does not know.
func TestAReportKeepsEachFieldOfTheLastRelease(t *testing.T) {
	t.Parallel()
	var r Report
	var released, written map[string]any
	decode := func(text []byte, into any) {
		if err := json.Unmarshal(text, into); err != nil {
			t.Fatal(err)
		}
	}
	decode([]byte(releasedReport), &released)
	decode([]byte(releasedReport), &r)
	r.Version = Version
	text, err := json.Marshal(r)
	if err != nil {
		t.Fatal(err)
	}
	decode(text, &written)
	if !reflect.DeepEqual(written, released) || ReportName("b") != "report-b" {
		t.Errorf("got %s", text)
	}
}

func TestARunOfTheLastReleaseIsMadeAgain(t *testing.T) {
	t.Parallel()
	run := `{"epochs":{"a":"epoch-a","b":"epoch-b","c":"epoch-c"},"resources":["secrets"],"finished":1}`
	text := fmt.Sprintf(`{"version":1,"resources":["secrets"],"complete":%s}`, run)
	s := newScene()
	s.Record = parseObjects([]coordinationv1.Lease{leaseOf(RecordName, text)}).Record
	if state := s.judge(); s.Record.Complete == nil || !state.Converged || state.Rewrapped {
		t.Errorf("got %+v", state)
	}
}
