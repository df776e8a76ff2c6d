package install_test

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"
	"k8s.io/apiserver/pkg/storage/value"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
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
	mentions(t, files["agent-07-daemonset.yaml"], `"--socket=/run/kms/s"`, `"path":"/run/kms"`)
	mentions(t, files["agent-16-deployment.yaml"],
		`"--namespace=kms-gateway","--resource=secrets","--resource=widgets.example.com"]`)
	mentions(t, files["agent-14-clusterrole.yaml"], `{"apiGroups":["example.com"],"resources":["widgets"]`)
}

func TestAgentValuesStayText(t *testing.T) {
	t.Parallel()
	files := generate(t, "agent", plan.Options{Namespace: "010", Socket: `/run/a", {{ b }} #/$(C)`})
	mentions(t, files["agent-07-daemonset.yaml"], `"--socket=/run/a\", {{ b }} #/$$(C)"`, `"namespace":"010"`,
		`"path":"/run/a\", {{ b }} #"`)
	if len(files) != 7 {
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
	wild := encryption(t, entry("'*.*'", gatewayProvider))
	readFirst := encryption(t, entry("secrets", plainProvider, gatewayProvider))
	twoSockets := encryption(t, entry("secrets", gatewayProvider, "{kms: {name: o, endpoint: 'unix:///run/o/s'}}"))
	for word, o := range map[string]plan.Options{
		`wildcard "*.*"`:     {Rewrap: true, EncryptionConfigFile: wild},
		"Leases under a kms": {Rewrap: true, EncryptionConfigFile: wild, Resources: []string{"secrets"}},
		"nothing to rewrap":  {Rewrap: true, EncryptionConfigFile: readFirst},
		"give --socket":      {EncryptionConfigFile: twoSockets},
		"no wildcards":       {Rewrap: true, Resources: []string{"*"}},
		"add --rewrap":       {Settle: "1m"},
		"a duration":         {Rewrap: true, Settle: "3"},
		"0 or more":          {Rewrap: true, APIServers: -1},
		"is shared":          {Namespace: "kube-system"},
		"--node-server must": {NodeServer: "127.0.0.1:443"},
		"absolute path":      {Socket: "run/kms@/s"},
		"control character":  {Socket: "/run/a\nb/s"},
		"a directory of its": {Socket: "/s"},
		"no gateway":         {Key: key},
	} {
		o.Image = "i"
		_, err := install.Generate("agent", o)
		if !strings.Contains(fmt.Sprint(err), word) {
			t.Errorf("got %v, want %q", err, word)
		}
	}
}

// leaseTransformer is what kube-apiserver would store Leases with.
func leaseTransformer(t *testing.T, path string) value.Transformer {
	t.Helper()
	loaded, err := encryptionconfig.LoadEncryptionConfig(t.Context(), path, false, "")
	testbed.Must(t, err)
	return encryptionconfig.StaticTransformers(loaded.Transformers).
		TransformerForResource(schema.GroupResource{Group: "coordination.k8s.io", Resource: "leases"})
}

func TestEachLeaseStepReadsWhatItsNeighboursWrite(t *testing.T) {
	t.Parallel()
	for _, resources := range []string{"'*.*'", "'*.coordination.k8s.io'", "secrets, leases.coordination.k8s.io"} {
		present := encryption(t, entry(resources, localProvider))
		files := generate(t, "agent", plan.Options{EncryptionConfigFile: present})
		last := file(t, string(files["encryption-config-2-write.yaml"]))
		steps := []value.Transformer{
			leaseTransformer(t, present),
			leaseTransformer(t, file(t, string(files["encryption-config-1-read.yaml"]))),
			leaseTransformer(t, last),
		}
		for i, writer := range steps {
			stored, err := writer.TransformToStorage(t.Context(), []byte("lease"), value.DefaultContext{})
			testbed.Must(t, err)
			if (string(stored) == "lease") != (i == 2) {
				t.Errorf("%s: step %d stores %q", resources, i, stored)
			}
			for _, reader := range steps[max(i-1, 0):] {
				read, _, err := reader.TransformFromStorage(t.Context(), stored, value.DefaultContext{})
				if err != nil || string(read) != "lease" {
					t.Errorf("%s: what step %d wrote reads as %q, %v", resources, i, read, err)
				}
			}
		}
		if generate(t, "agent", plan.Options{EncryptionConfigFile: last})["encryption-config-1-read.yaml"] != nil {
			t.Errorf("%s: the rule is added twice", resources)
		}
		out, err := install.Generate("agent", plan.Options{Image: "i", EncryptionConfigFile: present})
		testbed.Must(t, err)
		if !out.Files[0].Secret || !out.Files[1].Secret {
			t.Errorf("%s: a step with keys is not marked", resources)
		}
	}
}
