package cluster

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// scene is a converged and rewrapped cluster of the nodes a, b and c, until it is changed.
type scene struct {
	now time.Time
	Objects
	Census
	demand Demand
	// b is the report that the cases change.
	b *Report
}

func newScene() *scene {
	s := &scene{now: time.Unix(1e9, 0), demand: Demand{ConfigHash: "config"}}
	s.Unusable = map[string]string{}
	secrets := []string{"secrets"}
	s.Record = Record{Version: Version, Resources: secrets, Complete: &Run{Resources: secrets}}
	for _, node := range []string{"a", "b", "c"} {
		s.Servers = append(s.Servers, APIServer{"apiserver-" + node, node, s.now})
		s.Reports = append(s.Reports, Report{
			Version: Version, Node: node, Agent: node, At: s.now, ValidSeconds: 90,
			Gateway: Gateway{
				Release: "1", ConfigHash: "config", Phase: "serving", KeyID: "key", Epoch: "epoch-" + node,
				Header: []byte(node),
			},
			Server: Server{
				API: "v2", HasKeyID: true, Hash: servermetrics.Hash("apiserver-" + node),
				Encryption: Encryption{Hash: "file", Writers: Writers{Secrets: gateways()}},
			},
			Peers: Peers{Opened: []string{HeaderID([]byte("a")), HeaderID([]byte("b")), HeaderID([]byte("c"))}},
		})
	}
	s.b, s.Record.Complete.Epochs = &s.Reports[1], State{Nodes: s.Reports}.Epochs()
	return s
}

func gateways() Writer { return Writer{Kind: KMSv2, Name: "gateway", Ours: true, Reads: true} }

func (s *scene) judge() State { return Judge(s.now, s.Objects, s.Census, s.demand) }

// write gives a resource the same writer on every node.
func (s *scene) write(resource string, w Writer) {
	for _, r := range s.Reports {
		r.Server.Encryption.Writers[resource] = w
	}
}

func leaseOf(name, text string) coordinationv1.Lease {
	return coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{textAnnotation: text}},
	}
}

func headerOf(t *testing.T, keyID string) []byte {
	slot := envelope.Slot{Type: "fake", Wrapped: backends.Wrapped{Key: backends.Key{Name: "k"}, Ciphertext: []byte{1}}}
	key, err := envelope.NewKEK().Bind(keyID, []envelope.Slot{slot})
	if err != nil {
		t.Fatal(err)
	}
	return key.Header.Bytes()
}

func TestConvergence(t *testing.T) {
	t.Parallel()
	bypass := func(resource string) func(*scene) {
		return func(s *scene) { s.b.Server.Bypasses = map[string]string{resource: "identity"} }
	}
	// Each key is the start of the first problem. One that starts with "ok" has none.
	for want, change := range map[string]func(*scene){
		"ok":                          func(*scene) {},
		"ok, by a stated count":       func(s *scene) { s.Servers, s.demand.APIServers = nil, 3 },
		"ok, with a retired node":     func(s *scene) { s.Servers, s.Reports[2].At = s.Servers[:2], time.Time{} },
		"ok, with Leases in clear":    bypass("leases.coordination.k8s.io"),
		"ok, with a former seed":      func(s *scene) { s.b.Gateway.SeedHeader = headerOf(t, "former") },
		"ok, with unreadable data":    func(s *scene) { s.b.Gateway.Unreadable = []string{"foreign"} },
		"no API server holds":         func(s *scene) { s.Servers = nil },
		"only 2 of the 3":             func(s *scene) { s.Servers, s.demand.APIServers, s.b.At = nil, 3, time.Time{} },
		"only 3 of the 4":             func(s *scene) { s.demand.APIServers = 4 },
		"node c: it has an API":       func(s *scene) { s.Reports = s.Reports[:2] },
		"node b: its report is stale": func(s *scene) { s.b.At = s.now.Add(-91 * time.Second) },
		"node b: its report is":       func(s *scene) { s.b.At = s.now.Add(time.Hour) },
		"node b: its report":          func(s *scene) { s.b.At, s.b.ValidSeconds = s.now.Add(-time.Hour), 1e6 },
		"node b: its report cannot":   func(s *scene) { s.Unusable["report-b"] = "too large" },
		"node b: its agent reads":     func(s *scene) { s.b.Server.Hash = servermetrics.Hash("apiserver-a") },
		"node b: its API server's /m": func(s *scene) { s.b.Server.MetricsError = "forbidden" },
		"node b: its agent cannot re": func(s *scene) { s.b.Peers.Error = "forbidden" },
		"node b: its gateway does no": func(s *scene) { s.b.Gateway = Gateway{} },
		"node b: its gateway is of":   func(s *scene) { s.b.Gateway.Phase = "" },
		"node b: its gateway is degr": func(s *scene) { s.b.Gateway.Phase = "degraded" },
		"node b: its gateway is cach": func(s *scene) { s.b.Gateway.Phase = "cached" },
		"node b: its gateway runs":    func(s *scene) { s.b.Gateway.ConfigHash = "old" },
		"node a: its gateway runs":    func(s *scene) { s.demand.ConfigHash = "new" },
		"node b: its config is old":   func(s *scene) { s.demand.ConfigHash, s.b.Gateway.ConfigHash = "", "old" },
		"node a: its key_id is other": func(s *scene) { s.Reports[0].Gateway.KeyID = "other" },
		"node b: its API server does": func(s *scene) { s.b.Server.API = "" },
		"node b: its API server's":    func(s *scene) { s.b.Server.EncryptError = "timeout" },
		"node b: its API server has":  func(s *scene) { s.b.Server.HasKeyID = false },
		"node a: it has not opened":   func(s *scene) { s.b.Gateway.SeedHeader = headerOf(t, "key") },

		"the Service kubernetes has": func(s *scene) { s.Endpoints = 4 },
		"node c: its API server hol": func(s *scene) { s.Servers = s.Servers[:2] },
		"node b: its API server is":  func(s *scene) { s.b.Server.Unready = "500" },
		"node b: what its API":       func(s *scene) { s.b.Server.Encryption.Unknown = "it has changed" },
		"ok, with the Lease rule":    func(s *scene) { s.write("leases", Writer{Kind: Identity, Reads: true}) },

		"node b: its API server has written secrets through identity": bypass("secrets"),
		"node b: its API server has written objects":                  bypass(""),
		"node b: its report is stale, from": func(s *scene) {
			s.Servers[1].Renewed = s.now.Add(91 * time.Second)
		},
		"node c: its API server holds no": func(s *scene) {
			s.Servers, s.Reports[2].Server.MetricsError = s.Servers[:2], "401"
		},
		"ok, with an agent whose server is gone": func(s *scene) {
			s.Servers, s.Reports[2].Server = s.Servers[:2], Server{Down: true}
		},
		"ok, with a pod whose clock is behind": func(s *scene) {
			s.Servers[1].Renewed = s.now.Add(-time.Minute)
			s.Reports[0].InPod, s.Reports[1].InPod, s.Reports[2].InPod = true, true, true
		},
		"node b: its EncryptionConfiguration is": func(s *scene) {
			s.write("configmaps", Writer{Kind: KMSv2, Name: "gateway"})
			s.b.Server.Encryption.Writers["configmaps"] = gateways()
		},
		"node a: its API server writes secrets through identity": func(s *scene) {
			s.write(Secrets, Writer{Kind: Identity, Reads: true})
		},
		"node a: its API server writes configmaps through aescbc": func(s *scene) {
			s.write("configmaps", Writer{Kind: "aescbc", Reads: true})
		},
		"node b: two API servers have this host name": func(s *scene) {
			twin := *s.b
			twin.Agent, twin.Server.Started = "twin", 1 // A clone has the same epoch.
			s.Reports = append(s.Reports, twin.Named(s.Reports))
		},
		"node b: its gateway has the alarm stranded: put it back": func(s *scene) {
			s.b.Gateway.Alarms = []Alarm{{Kind: "stranded", Message: "put it back"}}
		},
		"node b: it cannot open the header of a: denied": func(s *scene) {
			s.b.Peers = Peers{Failed: map[string]string{HeaderID([]byte("a")): "denied"}}
		},
	} {
		s := newScene()
		change(s)
		v := s.judge()
		got := fmt.Sprint(v.Problems)
		if ok := strings.HasPrefix(want, "ok"); v.Converged != ok || (!ok && !strings.HasPrefix(got, "["+want)) {
			t.Errorf("want %q, got %s", want, got)
		}
		if v.Rewrapped && !v.Converged {
			t.Errorf("%s: rewrapped, and not converged", want)
		}
	}
}

func TestARewrapHoldsOnlyForItsEpochsAndResources(t *testing.T) {
	t.Parallel()
	if !newScene().judge().Rewrapped {
		t.Fatal("the scene is not rewrapped")
	}
	for name, change := range map[string]func(*scene){
		"a new epoch":    func(s *scene) { s.b.Gateway.Epoch = "next" },
		"a node is gone": func(s *scene) { s.Servers, s.Reports = s.Servers[:2], s.Reports[:2] },
		"a new resource": func(s *scene) { s.write("configmaps", gateways()) },
		"a wildcard":     func(s *scene) { s.write("*.*", gateways()) },
		"a new file":     func(s *scene) { s.b.Server.Encryption.Changed = s.now },
		"a moved alias": func(s *scene) {
			for i := range s.Reports {
				s.Reports[i].Gateway.AliasOf, s.Reports[i].Gateway.SeedKey = "new", "old"
			}
		},
		"not confirmed": func(s *scene) { s.Record.Latest, s.Record.Complete = s.Record.Complete, nil },
	} {
		s := newScene()
		change(s)
		if v := s.judge(); !v.Converged || v.Rewrapped {
			t.Errorf("%s: %+v", name, v)
		}
	}
}

func TestARewrapByHandHeedsTheAgents(t *testing.T) {
	t.Parallel()
	failsOn := func(header string) Peers { return Peers{Failed: map[string]string{HeaderID([]byte(header)): "denied"}} }
	for _, c := range []struct {
		name   string
		change func(*scene)
		want   verdict.Answer
	}{
		{"no agents", func(s *scene) { s.Reports = s.Reports[:1] }, verdict.Yes},
		{"b has another key_id, and reads a's", func(s *scene) { s.b.Gateway.KeyID = "other" }, verdict.Yes},
		{"b cannot read c's", func(s *scene) { s.b.Peers = failsOn("c") }, verdict.Yes},
		{"b cannot read a's", func(s *scene) { s.b.Peers = failsOn("a") }, verdict.No},
		{"b could not, and is gone", func(s *scene) { s.b.Peers, s.b.At = failsOn("a"), time.Time{} }, verdict.Yes},
	} {
		s := newScene()
		c.change(s)
		if v := JudgeAlone(s.now, s.Reports[:1], s.Reports[1:]).MayRewrap(); v.Answer() != c.want {
			t.Errorf("%s: got %v, want %s", c.name, v, c.want)
		}
	}
}

func TestWhichLeasesAreUsable(t *testing.T) {
	t.Parallel()
	huge, err := json.Marshal(Report{Version: Version, Node: "huge", Gateway: Gateway{Header: make([]byte, maxText)}})
	if err != nil {
		t.Fatal(err)
	}
	// The first two are what version 1 stores.
	o := parseObjects([]coordinationv1.Lease{
		leaseOf("report-a", `{"version":1,"node":"a","gateway":{"keyId":"k","epoch":"e","header":"AQ=="},"later":1}`),
		leaseOf(RecordName, `{"version":1,"complete":{"epochs":{"a":"e"},"resources":["secrets"]}}`),
		leaseOf(ReportName("Upper_Case"), `{"version":1,"node":"Upper_Case"}`),
		leaseOf("report-forged", `{"version":1,"node":"a"}`),
		leaseOf("report-later", `{"version":2,"node":"later"}`),
		leaseOf("report-junk", `{"version":1,"node":"junk","at":7}`),
		leaseOf("report-huge", string(huge)),
	})
	if len(o.Reports) != 2 || len(o.Unusable) != 4 || o.Reports[0].Gateway.Header[0] != 1 ||
		!o.Record.Complete.IsOf(Epochs{"a": o.Reports[0].Gateway.Epoch}) {
		t.Errorf("got %+v", o)
	}
}
