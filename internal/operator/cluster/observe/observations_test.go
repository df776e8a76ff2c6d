package observe

import (
	"fmt"
	"strings"
	"testing"
	"time"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

const (
	ours   = "k8s:enc:kms:v2:ours:"
	oursV1 = "k8s:enc:kms:v1:ours:"
)

// reading is an API server that has our key_id, and has written Secrets once through each prefix.
func reading(started float64, reloaded int64, prefixes ...string) servermetrics.View {
	view := servermetrics.View{
		Started: started, Writes: servermetrics.Writes{},
		KeyIDHashes: map[string]string{"ours": servermetrics.Hash("key"), "other": servermetrics.Hash("other")},
	}
	if reloaded > 0 {
		view.Reloaded = time.Unix(reloaded, 0)
	}
	for _, prefix := range prefixes {
		view.Writes[servermetrics.Writer{Resource: "secrets", Prefix: prefix}]++
	}
	return view
}

// fileOf has the gateway write Secrets through one API, and ConfigMaps through the next.
func fileOf(apis string) *encryptionfile.File {
	c := &apiv1.EncryptionConfiguration{}
	for i, api := range strings.Fields(apis) {
		kms := &apiv1.KMSConfiguration{APIVersion: api, Name: "ours", Endpoint: "unix:///ours"}
		c.Resources = append(c.Resources, apiv1.ResourceConfiguration{
			Resources: []string{"secrets", "configmaps"}[i : i+1], Providers: []apiv1.ProviderConfiguration{{KMS: kms}},
		})
	}
	return &encryptionfile.File{EncryptionConfiguration: c}
}

func isOurs(socket string) bool { return socket == "/ours" }

func TestHowTheAPIServerUsesTheGateway(t *testing.T) {
	t.Parallel()
	now := time.Unix(1e9, 0)
	type views = []servermetrics.View
	v2, v1 := &adminpb.Callers{StatusTime: adminpb.Time(now)}, &adminpb.Callers{V1Time: adminpb.Time(now)}
	both := &adminpb.Callers{StatusTime: adminpb.Time(now), V1Time: adminpb.Time(now)}
	silent := &adminpb.Callers{StatusTime: adminpb.Time(now.Add(-PollLimit))}
	former := &adminpb.Callers{StatusTime: adminpb.Time(now), Seeds: 1, SeedKeyId: "former"}
	for name, tc := range map[string]struct {
		file     string
		callers  *adminpb.Callers
		readings views
		// want is the API, whether it has the key_id, and the bypasses.
		want string
	}{
		"nothing written":    {"v2", v2, views{reading(1, 0)}, "v2 true map[]"},
		"through us":         {"v2", v2, views{reading(1, 0, ours)}, "v2 true map[]"},
		"never polled":       {"v2", &adminpb.Callers{}, views{reading(1, 0)}, " true map[]"},
		"no longer polled":   {"v2", silent, views{reading(1, 0)}, " true map[]"},
		"identity":           {"v2", v2, views{reading(1, 0, "")}, "v2 true map[secrets:identity]"},
		"identity, and idle": {"v2", v2, views{reading(1, 0, ""), reading(1, 0, "")}, "v2 true map[secrets:identity]"},
		"restarted since":    {"v2", v2, views{reading(1, 0, ""), reading(2, 0)}, "v2 true map[]"},
		"reloaded since":     {"v2", v2, views{reading(1, 0, ""), reading(1, 1, "")}, "v2 true map[]"},
		"v1":                 {"v1", v1, views{reading(1, 0, oursV1)}, "v1 true map[]"},
		"v1 only reads":      {"v2", both, views{reading(1, 0, ours)}, "v2 true map[]"},
		"v1 and v2":          {"v2 v1", both, views{reading(1, 0)}, "v1 true map[]"},
		"another's v1":       {"v2", v2, views{reading(1, 0, oursV1)}, "v2 true map[secrets:" + oursV1 + "]"},
		"a former seed":      {"v2", former, views{reading(1, 0)}, "v2 false map[]"},
		"a former key_id":    {"v2", v2, views{{Started: 1}}, "v2 false map[]"},
		"reloaded to identity": {
			"v2", v2, views{reading(1, 1, ours), reading(1, 1, ours, "")}, "v2 true map[secrets:identity]",
		},
		"another plugin": {
			"v2", v2, views{reading(1, 0, "k8s:enc:kms:v2:other:")}, "v2 true map[secrets:k8s:enc:kms:v2:other:]",
		},
	} {
		var o Observations
		o.NoteGateway(&adminpb.GetStatusResponse{KeyId: "key", Callers: tc.callers}, nil)
		o.NoteFile(fileOf(tc.file), nil, isOurs)
		for _, view := range tc.readings {
			o.NoteMetrics(now, now, view, nil)
		}
		s := o.Report(now).Server
		if got := fmt.Sprintf("%s %t %v", s.API, s.HasKeyID, s.Bypasses); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestMetricsFromBeforeAChangeOfTheFileProveNothing(t *testing.T) {
	t.Parallel()
	file := fileOf("v2")
	file.Changed = time.Unix(2, 0)
	for second, proves := range map[int64]bool{1: false, 3: true} {
		var o Observations
		o.NoteFile(file, nil, isOurs)
		o.NoteMetrics(time.Unix(second, 0), time.Time{}, servermetrics.View{ConfigHash: servermetrics.Hash("")}, nil)
		if unknown := o.Report(time.Unix(4, 0)).Server.Encryption.Unknown; (unknown == "") != proves {
			t.Errorf("read at %d: %q", second, unknown)
		}
	}
}

func TestTheSeedOutlastsARestartOfTheGateway(t *testing.T) {
	t.Parallel()
	var o Observations
	callers := &adminpb.Callers{Seeds: 1, SeedHeader: []byte("seed"), SeedKey: "key"}
	o.NoteGateway(&adminpb.GetStatusResponse{Epoch: "1", Callers: callers}, nil)
	alarms := []*adminpb.Alarm{{Kind: "stranded", Message: "1 KEK"}}
	changed := o.NoteGateway(&adminpb.GetStatusResponse{Epoch: "2", Alarms: alarms}, nil)
	g := o.Report(time.Unix(3, 0)).Gateway
	got := fmt.Sprintf("%s %s %v", g.SeedHeader, g.SeedKey, g.Alarms)
	if !changed || got != "seed key [{stranded 1 KEK}]" {
		t.Errorf("got %s, and changed is %t", got, changed)
	}
}

func TestAnAgentWithNoFileSaysThatItDoesNotKnow(t *testing.T) {
	t.Parallel()
	n := Node{Socket: t.TempDir() + "/none"}
	_, _ = n.LookAtGateway(t.Context())
	// The last release's judge reads only the bypasses.
	s := n.Report().Server
	if !strings.Contains(s.Encryption.Unknown, "--encryption-config") || s.Bypasses["secrets"] == "" {
		t.Errorf("got %+v", s)
	}
}
