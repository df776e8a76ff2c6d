//go:build e2e

package e2e_test

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const wholeChartYAML = "{rewrap: {enabled: true}, dashboard: {enabled: true}, " +
	"prometheusRule: {enabled: true, labels: {release: 'yes'}}, podMonitor: {enabled: true, gatewayPort: 9}}"

func chartDir(t *testing.T) string {
	t.Helper()
	dir, err := filepath.Abs("../deploy/chart")
	testbed.Must(t, err)
	return dir
}

// runHelm runs helm with a home of its own, and so with no cluster but one that args name.
func runHelm(t *testing.T, want int, args ...string) *testbed.Process {
	t.Helper()
	home := t.TempDir()
	p := testbed.Start(t, tool(t, "helm"), args, []string{"HOME=" + home, "KUBECONFIG=" + home + "/none"})
	p.WantExit(want)
	return p
}

// helmValues returns the flags for a text of values, on top of an image.
func helmValues(t *testing.T, values string) []string {
	return []string{
		"--namespace=kube-system",
		"--values=" + testbed.WriteFile(t, "image.yaml", []byte("image: "+sampleImage)),
		"--values=" + testbed.WriteFile(t, "values.yaml", []byte(values)),
	}
}

func helmTemplate(t *testing.T, want int, chart, values string) *testbed.Process {
	t.Helper()
	return runHelm(t, want, append([]string{"template", "kms", chart}, helmValues(t, values)...)...)
}

// objectsIn maps "KIND NAMESPACE/NAME" to each object of a stream, as JSON.
func objectsIn(t *testing.T, stream string) map[string]string {
	t.Helper()
	objects := map[string]string{}
	for document := range strings.SplitSeq("\n"+stream, "\n---\n") {
		text, err := yaml.YAMLToJSONStrict([]byte(document + "\n"))
		testbed.Must(t, err)
		var o metav1.PartialObjectMetadata
		testbed.Must(t, json.Unmarshal(text, &o))
		if o.Kind != "" {
			objects[o.Kind+" "+o.Namespace+"/"+o.Name] = string(text)
		}
	}
	return objects
}

// normalized takes each object through its Go type, strictly, so that empty fields and layout do not count.
func normalized(t *testing.T, objects map[string]string) map[string]string {
	t.Helper()
	decoder := serializer.NewCodecFactory(scheme.Scheme, serializer.EnableStrict).UniversalDeserializer()
	for name, text := range objects {
		object, _, err := decoder.Decode([]byte(text), nil, nil)
		testbed.Must(t, err)
		if configMap, ok := object.(*corev1.ConfigMap); ok {
			kubeconfig, err := yaml.YAMLToJSON([]byte(configMap.Data["kubeconfig"]))
			testbed.Must(t, err)
			configMap.Data["kubeconfig"] = string(kubeconfig)
		}
		encoded, err := json.Marshal(object)
		testbed.Must(t, err)
		objects[name] = string(encoded)
	}
	return objects
}

func TestChartEqualsManifestsAgent(t *testing.T) {
	t.Parallel()
	for values, flags := range map[string][]string{
		"{}":                        nil,
		"{rewrap: {enabled: true}}": {"--rewrap"},
		"{encryptionConfig: /etc/srv/kubernetes/kube-apiserver/e}": {
			"--node-encryption-config=/etc/srv/kubernetes/kube-apiserver/e",
		},
		"{encryptionConfig: /system/secrets/kubernetes/kube-apiserver/e}": {
			"--node-encryption-config=/system/secrets/kubernetes/kube-apiserver/e",
		},
		"{encryptionConfig: '/srv/$(A) \"b/c', rewrap: {enabled: true, resources: ['*.', '*.*', '*.apps']}}": {
			`--node-encryption-config=/srv/$(A) "b/c`, "--rewrap", "--resource=*.,*.*,*.apps",
		},
		"{socket: '@kms', server: 'https://[::1]:1', nodeServer: 'https://127.0.0.1:443'}": {
			"--socket=@kms", "--server=https://[::1]:1", "--node-server=https://127.0.0.1:443",
		},
		"{namespace: '010', server: 'https://a', rewrap: {enabled: true, resources: [a.example.com, 'no'], " +
			"settle: 90s, apiServers: 3}}": {
			"--namespace=010", "--server=https://a", "--rewrap", "--resource=no,a.example.com", "--settle=90s",
			"--api-servers=3",
		},
		`{socket: '/run/{{ .a }} "#, <no value>] é/$(A)'}`: {`--socket=/run/{{ .a }} "#, <no value>] é/$(A)`},
	} {
		got := normalized(t, objectsIn(t, helmTemplate(t, 0, chartDir(t), values).Stdout()))
		command := append([]string{"manifests", "agent", "--image", sampleImage}, flags...)
		want := normalized(t, objectsIn(t, runCtl(t, nil, 0, command...).Stdout()))
		if !maps.Equal(got, want) || len(got) < 8 {
			t.Errorf("with %s helm makes\n%v\nand manifests\n%v", values, got, want)
		}
	}
}

func TestChartRefusesBadValues(t *testing.T) {
	t.Parallel()
	for values, word := range map[string]string{
		"{image: ''}":                  "set image",
		"{namespace: kube-public}":     "one of its own",
		"{socket: /s}":                 "socket",
		"{server: 'http://a'}":         "server",
		"{rewrap: {resources: ['*']}}": "resources",
		"{encryptionConfig: a/b}":      "encryptionConfig",
		"{rewrap: {enable: true}}":     "enable",
	} {
		testbed.Must(t, testbed.Mentions(helmTemplate(t, 1, chartDir(t), values).Stderr(), word))
	}
}

func TestPackagedChartHoldsTheRulesAndTheDashboard(t *testing.T) {
	t.Parallel()
	runHelm(t, 0, append([]string{"lint", "--strict", chartDir(t)}, helmValues(t, wholeChartYAML)...)...)
	dir := t.TempDir()
	runHelm(t, 0, "package", chartDir(t), "--version=1.0.0", "--destination", dir)
	objects := objectsIn(t, helmTemplate(t, 0, filepath.Join(dir, "kms-gateway-1.0.0.tgz"), wholeChartYAML).Stdout())

	rules, err := os.ReadFile("../deploy/monitoring/rules.yaml")
	testbed.Must(t, err)
	rules, err = yaml.YAMLToJSON(rules)
	testbed.Must(t, err)
	testbed.Must(t, testbed.Mentions(objects["PrometheusRule kms-gateway/kms-gateway"],
		`"spec":`+string(rules), `"release":"yes"`))
	testbed.Must(t, testbed.Mentions(objects["PodMonitor kms-gateway/kms-gateway"],
		`"replacement":"kms-gateway"`, `"replacement":"${1}:9"`))
	testbed.Must(t, testbed.Mentions(objects["PodMonitor kms-gateway/kms-gateway-rewrap"],
		`"replacement":"kms-gateway-rewrap"`))

	dashboard, err := os.ReadFile("../deploy/monitoring/dashboard.json")
	testbed.Must(t, err)
	var configMap corev1.ConfigMap
	testbed.Must(t, json.Unmarshal([]byte(objects["ConfigMap kms-gateway/kms-gateway-dashboard"]), &configMap))
	if configMap.Data["kms-gateway.json"] != string(dashboard) {
		t.Errorf("the ConfigMap's %q is not the dashboard", slices.Collect(maps.Keys(configMap.Data)))
	}
}

func TestHelmInstallsUpgradesAndUninstallsTheChart(t *testing.T) {
	t.Parallel()
	r := startRewrapRig(t, "v2", "secrets", "--authorization-mode=RBAC")
	cluster := "--kubeconfig=" + r.api.kubeconfig()
	const values = "{rewrap: {enabled: true}, dashboard: {enabled: true}}"
	runHelm(t, 0, append([]string{"install", "kms", chartDir(t), cluster}, helmValues(t, values)...)...)
	const apps = "/apis/apps/v1/namespaces/kms-gateway/"
	testbed.Must(t, testbed.Mentions(r.content(t, apps+"daemonsets"), "kms-gateway-agent"))

	upgrade := []string{"upgrade", "kms", chartDir(t), cluster, "--set=rewrap.settle=7m"}
	runHelm(t, 0, append(upgrade, helmValues(t, values)...)...)
	testbed.Must(t, testbed.Mentions(r.content(t, apps+"deployments"), "--settle=7m"))

	runHelm(t, 0, "uninstall", "kms", "--namespace=kube-system", cluster)
	if strings.Contains(r.content(t, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"), "kms-gateway") {
		t.Error("a binding is left")
	}

	testbed.Must(t, r.post(t, "/api/v1/namespaces", `{"metadata": {"name": "shop"}}`))
	inShop := append([]string{"install", "kms", chartDir(t), cluster}, helmValues(t, "{namespace: shop}")...)
	testbed.Must(t, testbed.Mentions(runHelm(t, 1, inShop...).Stderr(), "not this release's"))
	runHelm(t, 0, append(inShop, "--set=createNamespace=false")...)
	runHelm(t, 0, "uninstall", "kms", "--namespace=kube-system", cluster)
	for name, want := range map[string]string{"shop": "", "kms-gateway": "privileged"} {
		got, err := r.api.core.Namespaces().Get(t.Context(), name, metav1.GetOptions{})
		testbed.Must(t, err)
		if got.DeletionTimestamp != nil || got.Labels["pod-security.kubernetes.io/enforce"] != want {
			t.Errorf("the namespace is now %v", got)
		}
	}
}
