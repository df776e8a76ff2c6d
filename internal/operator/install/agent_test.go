package install_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	gatewayProvider = "{kms: {apiVersion: v2, name: g, endpoint: 'unix:///run/kms/s'}}"
	localProvider   = "{aescbc: {keys: [{name: a, secret: HIDDENHIDDENHIDDENHIDDENHIDDENHI}]}}"
	plainProvider   = "{identity: {}}"
)

func entry(resources string, providers ...string) string {
	return fmt.Sprintf("{resources: [%s], providers: [%s]},", resources, strings.Join(providers, ","))
}

func TestAgentFollowsTheEncryptionConfiguration(t *testing.T) {
	t.Parallel()
	files := generate(t, "agent", plan.Options{Rewrap: true, EncryptionConfigFile: encryption(t,
		entry("events", plainProvider)+entry("pods", localProvider)+
			entry("secrets, events, widgets.example.com", gatewayProvider)+entry("'*.*'", plainProvider))})
	mentions(t, files["agent-08-daemonset.yaml"], `"--socket=/run/kms/s"`, `"path":"/run/kms"`)
	mentions(t, files["agent-18-deployment.yaml"],
		`"--namespace=kms-gateway","--resource=secrets","--resource=widgets.example.com"]`)
	mentions(t, files["agent-17-clusterrole.yaml"], `{"apiGroups":["example.com"],"resources":["widgets"]`)
}

func TestAgentValuesStayText(t *testing.T) {
	t.Parallel()
	files := generate(t, "agent", plan.Options{Namespace: "010", Socket: `/run/a", {{ b }} #/$(C)`})
	mentions(t, files["agent-08-daemonset.yaml"], `"--socket=/run/a\", {{ b }} #/$$(C)"`, `"namespace":"010"`,
		`"path":"/run/a\", {{ b }} #"`)
	if len(files) != 8 {
		t.Errorf("with no --rewrap there are %d files", len(files))
	}
}

func TestRewrapJobToleratesTheControlPlane(t *testing.T) {
	t.Parallel()
	mentions(t, generate(t, "rewrap-job", plan.Options{})["rewrap-5-job.yaml"],
		`{"effect":"NoSchedule","key":"node-role.kubernetes.io/control-plane","operator":"Exists"}`)
}

func TestAgentRefusals(t *testing.T) {
	t.Parallel()
	readFirst := encryption(t, entry("secrets", plainProvider, gatewayProvider))
	twoSockets := encryption(t, entry("secrets", gatewayProvider, "{kms: {name: o, endpoint: 'unix:///run/o/s'}}"))
	for word, o := range map[string]plan.Options{
		"--node-encryption-config": {NodeEncryptionConfig: "config.yaml"},
		"nothing to rewrap":        {Rewrap: true, EncryptionConfigFile: readFirst},
		"give --socket":            {EncryptionConfigFile: twoSockets},
		"or a wildcard":            {Rewrap: true, Resources: []string{"*"}},
		"add --rewrap":             {Settle: "1m"},
		"a duration":               {Rewrap: true, Settle: "3"},
		"0 or more":                {Rewrap: true, APIServers: -1},
		"is shared":                {Namespace: "kube-system"},
		"--node-server must":       {NodeServer: "127.0.0.1:443"},
		"absolute path":            {Socket: "run/kms@/s"},
		"control character":        {Socket: "/run/a\nb/s"},
		"a directory of its":       {Socket: "/s"},
		"no gateway":               {Key: key},
	} {
		o.Image = "i"
		_, err := install.Generate("agent", o)
		if !strings.Contains(fmt.Sprint(err), word) {
			t.Errorf("got %v, want %q", err, word)
		}
	}
}

func TestAgentMountsTheDirectoryOfTheNodesFile(t *testing.T) {
	t.Parallel()
	for dir, o := range map[string]plan.Options{
		"/etc/kubernetes/encryption": {EncryptionConfigFile: encryption(t, entry("secrets", gatewayProvider))},
		"/srv/k":                     {NodeEncryptionConfig: "/srv/k/config.yaml"},
	} {
		mentions(t, generate(t, "agent", o)["agent-08-daemonset.yaml"],
			`"--encryption-config=/host`+dir+`/config.yaml"`, `"mountPath":"/host`+dir+`"`, `"path":"`+dir+`"`)
	}
}

func TestRightsFollowWildcards(t *testing.T) {
	t.Parallel()
	o := plan.Options{EncryptionConfigFile: encryption(t, entry("leases.coordination.k8s.io", plainProvider)+
		entry("'*.apps'", localProvider)+entry("'*.'", gatewayProvider)+
		entry("'*.*'", strings.Replace(gatewayProvider, "name: g", "name: h", 1)))}
	job := generate(t, "rewrap-job", o)
	o.Rewrap = true
	agent := generate(t, "agent", o)
	for _, role := range [][]byte{job["rewrap-2-role.yaml"], agent["agent-17-clusterrole.yaml"]} {
		mentions(t, role, `{"apiGroups":[""],"resources":["*"],"verbs":["list","patch"]}`,
			`{"apiGroups":["*"],"resources":["*"],"verbs":["list","patch"]}`, "escalate")
		if strings.Contains(string(role), "apps") || strings.Contains(string(role), "leases") {
			t.Errorf("a rule names what the gateway does not write: %s", role)
		}
	}
	mentions(t, agent["agent-18-deployment.yaml"], `"--namespace=kms-gateway","--resource=*.","--resource=*.*"]`)
	if strings.Contains(string(job["rewrap-5-job.yaml"]), "--resource") {
		t.Error("the Job is narrowed, so it would pass over what is encrypted later")
	}
}

func TestAgentSeesNoneOfTheAPIServersKeys(t *testing.T) {
	t.Parallel()
	for file, kind := range map[string]string{
		"/srv/kubernetes/kube-apiserver/encryptionconfig.yaml":            `,"type":"File"}`,
		"/system/secrets/kubernetes/kube-apiserver/encryptionconfig.yaml": "}",
	} {
		mentions(t, generate(t, "agent", plan.Options{NodeEncryptionConfig: file})["agent-08-daemonset.yaml"],
			`"mountPath":"/host`+file+`"`, `{"path":"`+file+`"`+kind)
	}
}

func TestAgentLeavesItsNamespaceAlone(t *testing.T) {
	t.Parallel()
	for name, data := range generate(t, "agent", plan.Options{Namespace: "shop", Rewrap: true}) {
		if strings.Contains(string(data), "kind: Namespace") {
			t.Errorf("applying %s would relabel the namespace, and deleting it would delete all that it holds", name)
		}
	}
}
