package agent

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/observe"
)

func TestAnAlarmIsNewsAndItsWordingIsNot(t *testing.T) {
	t.Parallel()
	reportOf := func(second int64, alarms ...cluster.Alarm) cluster.Report {
		at := time.Unix(second, 0)
		return cluster.Report{
			At: at, Gateway: cluster.Gateway{Alarms: alarms}, Server: cluster.Server{PolledAt: at, SeenAt: at},
		}
	}
	raised := reportOf(1, cluster.Alarm{Kind: "stranded", Message: "1 KEK"})
	reworded := reportOf(1, cluster.Alarm{Kind: "stranded", Message: "2 KEKs"})
	if !differs(reportOf(1), raised) || differs(raised, reworded) || differs(reportOf(1), reportOf(2)) {
		t.Error("want a new report for a new alarm, and none for new words or for time alone")
	}
	if got := fmt.Sprint(raised.Gateway.Alarms); got != "[{stranded 1 KEK}]" {
		t.Errorf("the comparison left the alarms %s", got)
	}
}

func TestOpenedHeadersCountOnlyForTheKeyringThatOpenedThem(t *testing.T) {
	t.Parallel()
	for epoch, want := range map[string]int{"": 1, "former": 0} {
		a := &Agent{node: &observe.Node{}, peers: cluster.Peers{Opened: []string{"peer"}}}
		a.peersFor = cluster.Gateway{Epoch: epoch}.Keyring()
		if got := a.report().Peers.Opened; len(got) != want {
			t.Errorf("opened in the epoch %q, the report has %q", epoch, got)
		}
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

// leaseServer stores the Leases of the reports, and lists them in pages. Only the node "down" has an API server.
type leaseServer struct {
	mu     sync.Mutex
	leases map[string]coordinationv1.Lease
}

func (s *leaseServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list coordinationv1.LeaseList
	var lease coordinationv1.Lease
	var reply any = &list
	switch {
	case r.Method == http.MethodPatch && json.NewDecoder(r.Body).Decode(&lease) == nil:
		s.leases[lease.Name], reply = lease, lease
	case r.Method == http.MethodDelete:
		delete(s.leases, path.Base(r.URL.Path))
	case strings.Contains(r.URL.Path, metav1.NamespaceSystem):
		lease.Labels = map[string]string{"kubernetes.io/hostname": "down"}
		list.Items = append(list.Items, lease)
	default:
		limit, _ := strconv.Atoi(r.FormValue("limit"))
		for _, name := range slices.Sorted(maps.Keys(s.leases)) {
			if name > r.FormValue("continue") && len(list.Items) < limit {
				list.Items, list.Continue = append(list.Items, s.leases[name]), name
			}
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(reply)
}

func TestTheReportsOfDepartedServersAreCollected(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(&leaseServer{leases: map[string]coordinationv1.Lease{}})
	defer server.Close()
	client, err := cluster.NewClient(&rest.Config{Host: server.URL, QPS: -1}, cluster.DefaultNamespace)
	if err != nil {
		t.Fatal(err)
	}
	stored := func() (nodes []string) {
		objects, err := client.List(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		for _, r := range objects.Reports {
			nodes = append(nodes, r.Node)
		}
		return nodes
	}
	now := time.Now()
	reports := []cluster.Report{
		{Node: "down"},
		{Node: "fresh", At: now, ValidSeconds: 100},
		{Node: "late", At: now.Add(-time.Hour), ValidSeconds: 100},
		{Node: "self.id", Host: "self", Agent: "id", At: now, ValidSeconds: 100},
	}
	for i := range 150 {
		reports = append(reports, cluster.Report{Node: fmt.Sprint("gone-", i)})
	}
	for _, r := range reports {
		if err := client.Publish(t.Context(), r); err != nil {
			t.Fatal(err)
		}
	}
	if got := len(stored()); got != len(reports) {
		t.Fatalf("%d of %d reports are listed", got, len(reports))
	}
	a := &Agent{cluster: client, id: "id", complaints: map[string]string{}}
	a.Log = slog.New(slog.NewTextHandler(t.Output(), nil))
	// A clock may be wrong, so the agent waits out each report's validity by its own.
	for i, want := range []string{"[down fresh late self]", "[down self]"} {
		at := now.Add(time.Duration(i) * 101 * time.Second)
		err = a.publish(t.Context(), cluster.Report{Node: "self", Agent: "id", At: at, ValidSeconds: 100})
		if got := fmt.Sprint(stored()); err != nil || got != want {
			t.Errorf("got %s, %v, want %s", got, err, want)
		}
	}
}
