//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const monitoringDir = "../deploy/monitoring/"

type rule struct {
	Alert, Record, Expr string
	Annotations         struct{ Runbook string }
}

// decodeMonitoring reads a file of deploy/monitoring. JSON is YAML.
func decodeMonitoring[T any](t *testing.T, name string) (value T) {
	t.Helper()
	text, err := os.ReadFile(monitoringDir + name)
	testbed.Must(t, err)
	testbed.Must(t, yaml.Unmarshal(text, &value))
	return value
}

func readRules(t *testing.T) (rules []rule) {
	t.Helper()
	for _, group := range decodeMonitoring[struct{ Groups []struct{ Rules []rule } }](t, "rules.yaml").Groups {
		rules = append(rules, group.Rules...)
	}
	if len(rules) == 0 {
		t.Fatal("found no rules")
	}
	return rules
}

// dashboardQueries returns each query with its variables filled in, as by Grafana: with a cluster
// chosen, or with All for "".
func dashboardQueries(t *testing.T, cluster string) (queries []string) {
	t.Helper()
	dashboard := decodeMonitoring[struct {
		Templating struct {
			List []struct {
				Name, Type, Query string
				All               string `yaml:"allValue"`
			}
		}
		Panels []struct {
			Title, Description string
			Targets            []struct{ Expr string }
		}
	}](t, "dashboard.json")
	values := []string{"$__rate_interval", "1m"}
	if cluster != "" {
		values = append(values, "$cluster", cluster)
	}
	for _, variable := range dashboard.Templating.List {
		values = append(values, "$"+variable.Name, variable.All)
	}
	fill := strings.NewReplacer(values...).Replace
	for _, panel := range dashboard.Panels {
		if panel.Description == "" || len(panel.Targets) == 0 {
			t.Errorf("the panel %q needs a description and a query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(queries, fill(target.Expr))
		}
	}
	if len(queries) == 0 {
		t.Fatal("found no queries")
	}
	labelValues := regexp.MustCompile(`^label_values\((.+), (\w+)\)$`)
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" && (cluster == "" || variable.Name != "cluster") {
			queries = append(queries, labelValues.ReplaceAllString(fill(variable.Query), "group by ($2) ($1)"))
		}
	}
	return queries
}

// namedMetrics returns each metric that the rules or the runbook name.
func namedMetrics(t *testing.T) []string {
	t.Helper()
	runbook, err := os.ReadFile("../docs/troubleshooting.md")
	testbed.Must(t, err)
	text := string(runbook)
	for _, r := range readRules(t) {
		text += " " + r.Expr
	}
	return regexp.MustCompile(`kms_gateway_\w+`).FindAllString(text, -1)
}

func needsRewrapper(query string) bool {
	return strings.Contains(query, "kms_gateway_cluster_") || strings.Contains(query, "kms_gateway_rewrap_")
}

func TestAlertsAreTestedAndDocumented(t *testing.T) {
	t.Parallel()
	promtool := exec.CommandContext(t.Context(), tool(t, "promtool"), "test", "rules",
		monitoringDir+"rules_test.yaml", monitoringDir+"rules_week_test.yaml")
	if out, err := promtool.CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
	type check struct {
		Expr    string
		Samples []struct{} `yaml:"exp_samples"`
	}
	var firing, quiet string
	for _, test := range decodeMonitoring[struct {
		Tests []struct {
			Checks []check `yaml:"promql_expr_test"`
		}
	}](t, "rules_test.yaml").Tests {
		for _, c := range test.Checks {
			if len(c.Samples) > 0 {
				firing += c.Expr
			} else {
				quiet += c.Expr
			}
		}
	}
	runbook, err := os.ReadFile("../docs/troubleshooting.md")
	testbed.Must(t, err)
	for _, r := range readRules(t) {
		if r.Alert == "" {
			continue
		}
		if name := `"` + r.Alert + `"`; !strings.Contains(firing, name) || !strings.Contains(quiet, name) {
			t.Errorf("%s needs a test where it fires and one where it does not", r.Alert)
		}
		if r.Annotations.Runbook != "docs/troubleshooting.md#"+strings.ToLower(r.Alert) ||
			!strings.Contains(string(runbook), "\n### "+r.Alert+"\n") {
			t.Errorf("%s links to %q, which is not its runbook entry", r.Alert, r.Annotations.Runbook)
		}
	}
}

func startWithStateDir(t *testing.T, env []string, ring testbed.Keyring, dir string) *testbed.Node {
	t.Helper()
	socket := testbed.SocketPath(t)
	n := testbed.NewNode(t, socket, env)
	ring.StateDir = dir
	testbed.Must(t, os.WriteFile(n.ConfigFile(), n.Config(ring), 0o600))
	n.Gateway = testbed.StartHealthy(t, testbed.Options{
		Socket: socket, NoListen: true, Env: env, Args: []string{"--config=" + n.ConfigFile()},
	})
	n.Client = testbed.Dial(t, socket)
	return n
}

func TestDashboardAndRulesOnRealPrometheus(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	ring := s.ring()
	ring.ProbeInterval, ring.RotationPeriod = "1s", "60d"
	n := startWithStateDir(t, s.aws.Env(), ring, t.TempDir()+"/state")
	n.AwaitSlots(2)
	p := startPrometheus(t, n.Health)

	stop := testbed.Traffic(t, 1, 50*time.Millisecond, func() error { return n.RoundTrip(t.Context()) })
	for _, query := range slices.DeleteFunc(append(dashboardQueries(t, ""), namedMetrics(t)...), needsRewrapper) {
		p.await(query)
	}
	stop()
	for _, r := range readRules(t) {
		values, err := p.query(r.Expr)
		isBaseline := r.Record == "kms_gateway:key_holders:previous"
		if err != nil || (len(values) > 0 && !isBaseline) {
			t.Errorf("on a healthy gateway, %s gives %v, %v", r.Expr, values, err)
		}
	}

	// Pending counts here: promtool tests the delays.
	raised := func(alerts ...string) {
		t.Helper()
		for _, alert := range alerts {
			p.await(fmt.Sprintf(`ALERTS{alertname="KMSGateway%s"}`, alert))
		}
	}
	mended, err := os.ReadFile(n.ConfigFile())
	testbed.Must(t, err)
	if n.Reload([]byte("version: 0")) == nil {
		t.Fatal("a faulty config was accepted")
	}
	raised("ReloadRefused")
	testbed.Must(t, n.Reload(mended))
	p.await(`absent(ALERTS{alertname="KMSGatewayReloadRefused"})`)

	// The short write is over before Prometheus first sees this gateway.
	s.aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
	short := startWithStateDir(t, s.aws.Env(), ring, testbed.WriteFile(t, "not-a-directory", nil))
	short.AwaitSlots(1)
	short.Seal()
	p.Kill()
	p = startPrometheus(t, n.Health, short.Health)
	raised("BackendDown", "FewerSlots", "WroteWithFewerSlots", "DirectoryUnusable")
	s.proxy.Set(testbed.VaultFail)
	raised("NoUsableBackend")
	short.Kill()
	raised("Gone", "WroteWithFewerSlots")
}

// prometheus scrapes gateways and evaluates the shipped rules.
type prometheus struct {
	*testbed.Process
	address string
}

func startPrometheus(t *testing.T, targets ...string) *prometheus {
	t.Helper()
	list, err := json.Marshal(targets)
	testbed.Must(t, err)
	return startPrometheusWithJobs(t, fmt.Sprintf("[{job_name: kms-gateway, static_configs: [{targets: %s}]}]", list))
}

func startPrometheusWithJobs(t *testing.T, scrapeConfigs string) *prometheus {
	t.Helper()
	rules, err := filepath.Abs(monitoringDir + "rules.yaml")
	testbed.Must(t, err)
	config := testbed.WriteFile(t, "prometheus.yaml", fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: %s
`, rules, scrapeConfigs))
	p := &prometheus{address: testbed.FreeAddress(t)}
	p.Process = testbed.Start(t, tool(t, "prometheus"), []string{
		"--config.file=" + config, "--storage.tsdb.path=" + t.TempDir(), "--web.listen-address=" + p.address,
	}, nil)
	return p
}

// query returns the values of an instant query.
func (p *prometheus) query(expr string) (values []string, err error) {
	_, body, err := testbed.Get(p.address, "/api/v1/query?query="+url.QueryEscape(expr))
	if err != nil {
		return nil, err
	}
	var reply struct {
		Status string
		Data   struct {
			Result []struct{ Value [2]json.RawMessage }
		}
	}
	if json.Unmarshal([]byte(body), &reply) != nil || reply.Status != "success" {
		return nil, fmt.Errorf("the query failed: %s", body)
	}
	for _, series := range reply.Data.Result {
		values = append(values, strings.Trim(string(series.Value[1]), `"`))
	}
	return values, nil
}

// await waits until a query gives a number.
func (p *prometheus) await(expr string) {
	p.Await("has data for "+expr, func() error {
		values, err := p.query(expr)
		if err == nil && !slices.ContainsFunc(values, func(v string) bool { return v != "NaN" }) {
			err = fmt.Errorf("it gives %v", values)
		}
		return err
	})
}
