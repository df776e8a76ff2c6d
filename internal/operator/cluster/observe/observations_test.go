package observe

import (
	"fmt"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

const (
	ours   = "k8s:enc:kms:v2:ours:"
	oursV1 = "k8s:enc:kms:v1:old:"
)

// reading is an API server that has our key_id, and has written Secrets once through each prefix.
func reading(started, reloads float64, prefixes ...string) servermetrics.View {
	view := servermetrics.View{
		Started: started, Reloads: reloads, Writes: servermetrics.Writes{},
		KeyIDHashes: map[string]string{"ours": servermetrics.Hash("key"), "other": servermetrics.Hash("other")},
	}
	for _, prefix := range prefixes {
		view.Writes[servermetrics.Writer{Resource: "secrets", Prefix: prefix}]++
	}
	return view
}

func TestHowTheAPIServerUsesTheGateway(t *testing.T) {
	t.Parallel()
	now := time.Unix(1e9, 0)
	type views = []servermetrics.View
	v2, v1 := &adminpb.Callers{StatusTime: adminpb.Time(now)}, &adminpb.Callers{V1Time: adminpb.Time(now)}
	both := &adminpb.Callers{StatusTime: adminpb.Time(now), V1Time: adminpb.Time(now)}
	for name, tc := range map[string]struct {
		callers  *adminpb.Callers
		readings views
		// want is the API, whether it has the key_id, and the bypasses.
		want string
	}{
		"nothing written":    {v2, views{reading(1, 0)}, "v2 true map[]"},
		"through us":         {v2, views{reading(1, 0, ours)}, "v2 true map[]"},
		"never polled":       {&adminpb.Callers{}, views{reading(1, 0)}, " true map[]"},
		"no longer polled":   {&adminpb.Callers{StatusTime: adminpb.Time(now.Add(-pollLimit))}, views{reading(1, 0)}, " true map[]"},
		"identity":           {v2, views{reading(1, 0, "")}, "v2 true map[secrets:identity]"},
		"identity, and idle": {v2, views{reading(1, 0, ""), reading(1, 0, "")}, "v2 true map[secrets:identity]"},
		"restarted since":    {v2, views{reading(1, 0, ""), reading(2, 0)}, "v2 true map[]"},
		"reloaded since":     {v2, views{reading(1, 0, ""), reading(1, 1, "")}, "v2 true map[]"},
		"v1":                 {v1, views{reading(1, 0, oursV1)}, "v1 true map[]"},
		"v1 only reads":      {both, views{reading(1, 0, ours)}, "v2 true map[]"},
		"v1 or v2":           {both, views{reading(1, 0)}, "v1 true map[]"},
		"another's v1":       {v2, views{reading(1, 0, oursV1)}, "v2 true map[secrets:" + oursV1 + "]"},
		"reloaded to identity": {
			v2, views{reading(1, 1, ours), reading(1, 1, ours, "")}, "v2 true map[secrets:identity]",
		},
		"another plugin": {
			v2, views{reading(1, 0, "k8s:enc:kms:v2:other:")}, "v2 true map[secrets:k8s:enc:kms:v2:other:]",
		},
		"a former seed": {
			&adminpb.Callers{StatusTime: adminpb.Time(now), Seeds: 1, SeedKeyId: "former"}, views{reading(1, 0)}, "v2 false map[]",
		},
	} {
		var o observations
		o.noteGateway(&adminpb.GetStatusResponse{KeyId: "key", Callers: tc.callers}, nil)
		for _, view := range tc.readings {
			o.noteMetrics(view, nil)
		}
		s := o.report(now).Server
		if got := fmt.Sprintf("%s %t %v", s.API, s.HasKeyID, s.Bypasses); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestWhatOutlastsAChangeOfTheGateway(t *testing.T) {
	t.Parallel()
	var o observations
	o.noteGateway(&adminpb.GetStatusResponse{Epoch: "1", Callers: &adminpb.Callers{Seeds: 1, SeedHeader: []byte("seed")}}, nil)
	o.peers, o.peersFor = cluster.Peers{Opened: []string{"peer"}}, o.keyring()
	before := o.report(time.Unix(1, 0))
	if differs(before, o.report(time.Unix(2, 0))) || len(before.Peers.Opened) != 1 {
		t.Errorf("time alone changes the report, or it is %+v", before)
	}
	changed := o.noteGateway(&adminpb.GetStatusResponse{Epoch: "2"}, nil)
	after := o.report(time.Unix(3, 0))
	if !changed || string(after.Gateway.SeedHeader) != "seed" || len(after.Peers.Opened) > 0 {
		t.Errorf("want the seed's header and no proof of reading, got %+v", after)
	}
}

func TestAnAlarmIsNewsAndItsWordingIsNot(t *testing.T) {
	t.Parallel()
	reportOf := func(alarms ...*adminpb.Alarm) cluster.Report {
		var o observations
		o.noteGateway(&adminpb.GetStatusResponse{Alarms: alarms}, nil)
		return o.report(time.Unix(1, 0))
	}
	raised := reportOf(&adminpb.Alarm{Kind: "stranded", Message: "1 KEK"})
	reworded := reportOf(&adminpb.Alarm{Kind: "stranded", Message: "2 KEKs"})
	if !differs(reportOf(), raised) || differs(raised, reworded) {
		t.Error("want a new report for a new alarm, and none for new words")
	}
	if got := fmt.Sprint(raised.Gateway.Alarms); got != "[{stranded 1 KEK}]" {
		t.Errorf("the report has the alarms %s", got)
	}
}

func TestFreshHeadersComeFirstAndAreBounded(t *testing.T) {
	t.Parallel()
	now := time.Unix(1e9, 0)
	var reports []cluster.Report
	for age := 2 * maxHeaders; age >= 0; age-- {
		name := fmt.Sprint(age)
		reports = append(reports, cluster.Report{
			Node: name, At: now.Add(-time.Duration(age) * time.Hour),
			Gateway: cluster.Gateway{Header: []byte(name), SeedHeader: []byte(name)},
		})
	}
	headers := headersToOpen(reports, "0", now)
	if len(headers) != maxHeaders || string(headers[0]) != "1" || string(headers[1]) != "2" {
		t.Errorf("got %q", headers)
	}
}
