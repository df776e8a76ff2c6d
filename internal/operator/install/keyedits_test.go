package install_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	kopsSpec = "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nmetadata: {name: c}\n" +
		"spec: {fileAssets: [{name: t, path: /etc/token, content: " + machineKey + "}]}\n"
	talosMachine = "version: v1alpha1\nmachine:\n  type: controlplane # Ours.\n  nodeLabels: {a: on}\ncluster:\n" +
		"  aescbcEncryptionSecret: AAAAAAAAAAAAAAAAAAAAAA==\n  clusterName: c\n" +
		"  secretboxEncryptionSecret: BBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBA=\n" +
		"---\napiVersion: v1alpha1\nkind: HostnameConfig\nhostname: cp1\n"
)

// nextSpec returns the operator's spec once all of an output is applied.
func nextSpec(t *testing.T, out plan.Output) string {
	t.Helper()
	for _, f := range slices.Backward(out.Files) {
		if strings.HasPrefix(f.Name, "patch") {
			return strings.Replace(string(f.Data), "\nspec:\n", "\nspec:\n  version: v1.34.1\n", 1)
		} else if strings.HasPrefix(f.Name, "machine") || f.Name == "cluster.yaml" {
			return string(f.Data)
		}
	}
	t.Fatal("there is no spec")
	return ""
}

func TestKeysChangeOneStageAtATime(t *testing.T) {
	t.Parallel()
	const a, b = "{name: a, aws: {key: old-key}", "{name: b, aws: {key: new-key}}"
	edits := []string{a + "}", a + "}, " + b, a + ", decryptOnly: true}, " + b, a + ", retired: true}, " + b, b}
	for target, spec := range map[string]string{
		"kops": kopsSpec, "cluster-api": controlPlane("v1beta2", "v1.34.1", ""), "talos": talosMachine,
	} {
		o := plan.Options{Image: "i"}
		edit := func(backends string) (plan.Output, error) {
			o.ClusterFile, o.ConfigFile = file(t, spec), configOf(t, "@kms", backends)
			return install.Generate(target, o)
		}
		for i, backends := range edits {
			for _, tooFar := range edits[min(i+1, len(edits)):] {
				if _, err := edit(tooFar); i > 0 && !strings.Contains(fmt.Sprint(err), "cannot follow") {
					t.Errorf("%s: skipping %s for %s: %v", target, backends, tooFar, err)
				}
			}
			out, err := edit(backends)
			testbed.Must(t, err)
			spec = nextSpec(t, out)
			for _, word := range []string{"key: new-key", "decryptOnly: true", "retired: true"} {
				if strings.Contains(spec, word) != strings.Contains(backends, word) {
					t.Errorf("%s: with %s the spec is\n%s", target, backends, spec)
				}
			}
			if i > 0 && !slices.ContainsFunc(out.Files, func(f plan.File) bool { return f.Name == "config.yaml" }) {
				t.Errorf("%s: there is no config to wait for", target)
			}
			if i == 0 && target == "cluster-api" {
				files := machineFiles(t, []byte(spec), nil)
				o.EncryptionConfigFile = file(t, string(files["/etc/kubernetes/encryption/config.yaml"]))
			}
		}
	}
}

func TestClusterAPIRefusesKeysThatItCannotSee(t *testing.T) {
	t.Parallel()
	for _, entry := range []string{
		"{path: /etc/kms-gateway/config.yaml, contentFrom: {secret: {name: a, key: b}}}",
		"{path: /etc/kubernetes/manifests/kms-gateway.yaml, content: a}",
	} {
		object := file(t, controlPlane("v1beta2", "v1.34.1", "files: ["+entry+"]"))
		_, err := install.Generate("cluster-api", plan.Options{Key: key, Image: "i", ClusterFile: object})
		testbed.Must(t, testbed.Mentions(fmt.Sprint(err), "does not show", "keys"))
	}
}

func TestWhatAUsersSpecHoldsStaysPrivate(t *testing.T) {
	t.Parallel()
	const args = "apiServer: {extraArgs: [{name: a, value: " + machineKey + "}]}"
	for target, spec := range map[string]string{
		"kops":        kopsSpec,
		"kubeadm":     "{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, " + args + "}",
		"cluster-api": controlPlane("v1beta2", "v1.34.1", "clusterConfiguration: {"+args+"}"),
		"talos":       "machine: {type: controlplane, token: " + machineKey + "}",
		"kamaji":      strings.Replace(tenantControlPlane, "--v=2", "--a="+machineKey, 1),
	} {
		o := plan.Options{Key: key, Image: "i", ClusterFile: file(t, spec)}
		if target == "kamaji" {
			o = kamajiOptions(t, spec)
		}
		out, err := install.Generate(target, o)
		testbed.Must(t, err)
		holders := slices.DeleteFunc(out.Files, func(f plan.File) bool {
			return !strings.Contains(string(f.Data), machineKey)
		})
		if len(holders) == 0 || slices.ContainsFunc(holders, func(f plan.File) bool { return !f.Secret }) {
			t.Errorf("%s: the secret is lost, or in a file that anyone may read", target)
		}
	}
}

func TestTalosKeepsItsKeysAndAdmitsTheAgent(t *testing.T) {
	t.Parallel()
	files := generate(t, "talos", plan.Options{Key: key, ClusterFile: file(t, talosMachine)})
	const present = `{"secretbox":{"keys":[{"name":"key2",` +
		`"secret":"BBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBA="}]}},` +
		`{"aescbc":{"keys":[{"name":"key1","secret":"AAAAAAAAAAAAAAAAAAAAAA=="}]}},{"identity":{}}`
	const ours = `{"kms":{"apiVersion":"v2","endpoint":"unix:///@kms-gateway","name":"kms-gateway","timeout":"3s"}}`
	for name, providers := range map[string]string{
		"machine-1-read.yaml": present + "," + ours, "machine-2-write.yaml": ours + "," + present,
	} {
		documents := strings.Split(string(files[name]), "---\n")
		if len(documents) != 5 || strings.Contains(documents[0], "Secret") ||
			strings.Contains(documents[3], "type: Dir") {
			t.Fatalf("%s is\n%s", name, files[name])
		}
		testbed.Must(t, testbed.Mentions(documents[0]+documents[1], "# Ours.", "{a: on}", "clusterName: c", "cp1"))
		mentions(t, []byte(documents[2]), `allowedUids:\n      - 0\n      - 65534\n`, "reloadOnChange: true")
		mentions(t, []byte(documents[3]), `"kind":"KubeStaticPodConfig"`, `{"path":"/etc/kms-gateway"}`)
		mentions(
			t,
			[]byte(documents[4]),
			`"config":{"resources":[{"providers":[`+providers+`],"resources":["secrets"]}]}`,
		)
	}
	last := string(files["machine-2-write.yaml"])
	if again := generate(t, "talos", plan.Options{ClusterFile: file(t, last)}); string(again["machine.yaml"]) != last {
		t.Errorf("a second run gave %s", again)
	}
}

func TestTalosRefusals(t *testing.T) {
	t.Parallel()
	const byHand = "\n---\nkind: KubeEtcdEncryptionConfig\nconfig: {resources: [{resources: [secrets], providers: [" +
		gatewayProvider + "]}]}"
	for want, c := range map[string]struct{ machine, listen string }{
		"controlplane":     {"machine: {type: worker}", "@k"},
		"several machines": {talosMachine + "---\n" + talosMachine, "@k"},
		"Talos refuses":    {talosMachine + byHand, "@k"},
		"does not show":    {"machine: {type: init}" + byHand, "@k"},
		"would not start":  {"{machine: {type: init}, cluster: {secretboxEncryptionSecret: '******'}}", "@k"},
		"cannot mount":     {talosMachine, "/run/kms/s"},
	} {
		_, err := install.Generate("talos", plan.Options{
			Image: "i", ClusterFile: file(t, c.machine), ConfigFile: configOf(t, c.listen, "{name: a, aws: {key: k}}"),
		})
		testbed.Must(t, testbed.Mentions(fmt.Sprint(err), want))
	}
}
