package install_test

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	machineKey  = "KEYSKEYSKEYSKEYSKEYSKEYSKEYSKEYS"
	aesResource = `{resources: [secrets], providers: [{aescbc: {keys: [{name: a, secret: ` + machineKey + `}]}}]}`
	aesFile     = "{apiVersion: apiserver.config.k8s.io/v1, kind: EncryptionConfiguration, resources: [" +
		aesResource + "]}"
	// encryptingSpec has an API server that sees the host's /host/enc as /enc.
	encryptingSpec = `clusterConfiguration: {apiServer: {
  extraArgs: [{name: encryption-provider-config, value: /enc/e.yaml}],
  extraVolumes: [{name: e, hostPath: /host/enc, mountPath: /enc/}]}},
  files: [{path: /host/enc/e.yaml, content: "` + aesFile + `"}]`
)

func controlPlane(api, version, spec string) string {
	return fmt.Sprintf("apiVersion: controlplane.cluster.x-k8s.io/%s\nkind: KubeadmControlPlane\n"+
		"metadata: {name: cp, namespace: ns}\nspec: {version: %s, kubeadmConfigSpec: {%s}}\n", api, version, spec)
}

type machineFile struct {
	Path, Content, Encoding string
	ContentFrom             struct{ Secret struct{ Name, Key string } }
}

// machineFiles returns what a patch puts on a machine, by path.
func machineFiles(t *testing.T, patch, secretFile []byte) map[string][]byte {
	t.Helper()
	var object struct {
		Spec struct{ KubeadmConfigSpec struct{ Files []machineFile } }
	}
	var secret corev1.Secret
	testbed.Must(t, yaml.Unmarshal(patch, &object))
	testbed.Must(t, yaml.UnmarshalStrict(secretFile, &secret))
	files := map[string][]byte{}
	for _, f := range object.Spec.KubeadmConfigSpec.Files {
		data := []byte(f.Content)
		if from := f.ContentFrom.Secret; from.Name != "" && from.Name == secret.Name && secret.Namespace == "ns" {
			data = secret.Data[from.Key]
		}
		if f.Encoding == "base64" {
			decoded, err := base64.StdEncoding.DecodeString(string(data))
			testbed.Must(t, err)
			data = decoded
		}
		if files[f.Path] != nil || len(data) == 0 || len(f.Content) > 10240 {
			t.Errorf("%s is there twice, empty or too long", f.Path)
		}
		files[f.Path] = data
	}
	return files
}

func TestClusterAPIKeepsTheObjectsOwnEntries(t *testing.T) {
	t.Parallel()
	const own = `files: [{path: /a, content: b, append: true, future: 1}],
  joinConfiguration: {nodeRegistration: {ignorePreflightErrors: [Swap]}},
  clusterConfiguration: {apiServer: {extraVolumes: [{name: v, hostPath: /h, mountPath: /m}], extraArgs: `
	plain := generate(t, "static-pod", plan.Options{Key: key})
	for api, args := range map[string][]string{
		"v1beta1": {`{v: "2"}`, `"v":"2"`, `"encryption-provider-config":"/etc/kubernetes/encryption/config.yaml"`},
		"v1beta2": {`[{name: v, value: "2"}]`, `[{"name":"v","value":"2"},{"name":"encryption-provider-config",`},
	} {
		object := controlPlane(api, "v1.34.1", own+args[0]+"}}")
		files := generate(t, "cluster-api", plan.Options{Key: key, ClusterFile: file(t, object)})
		if len(files) != 2 {
			t.Errorf("there are %d files", len(files))
		}
		for _, step := range []string{"-1-read.yaml", "-2-write.yaml"} {
			patch := files["patch"+step]
			mentions(t, patch, args[1:]...)
			mentions(t, patch, "cluster.x-k8s.io/"+api, `"metadata":{"name":"cp","namespace":"ns"}`,
				`{"append":true,"content":"b","future":1,"path":"/a"}`, `{"hostPath":"/h","mountPath":"/m","name":"v"}`,
				`"mountPath":"/var/run/kmsplugin"`, `"mountPath":"/etc/kubernetes/encryption"`,
				`["Swap","DirAvailable--etc-kubernetes-manifests"]`)
			if strings.Contains(string(patch), "null") || strings.Contains(string(patch), "v1.34.1") {
				t.Errorf("the patch deletes a field or sets the version: %s", patch)
			}
			machine := machineFiles(t, patch, nil)
			for path, name := range map[string]string{
				"/etc/kms-gateway/config.yaml":               "config.yaml",
				"/etc/kubernetes/manifests/kms-gateway.yaml": "kms-gateway.yaml",
				"/etc/kubernetes/encryption/config.yaml":     "encryption-config" + step,
			} {
				if string(machine[path]) != string(plain[name]) {
					t.Errorf("%s is %s", path, machine[path])
				}
			}
		}

		last := string(files["patch-2-write.yaml"])
		saved := strings.ReplaceAll("kind: Cluster\nspec: {version: 1}\n---\n"+object, "\n", "\r\n")
		saved, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(saved)
		testbed.Must(t, err)
		files = generate(t, "cluster-api", plan.Options{Key: key, ClusterFile: file(t, saved)})
		if string(files["patch-2-write.yaml"]) != last {
			t.Errorf("UTF-16 among other objects gave %s", files["patch-2-write.yaml"])
		}
		files = generate(t, "cluster-api", plan.Options{
			Key:                  key,
			ClusterFile:          file(t, strings.Replace(last, "\nspec:\n", "\nspec:\n  version: v1.34.1\n", 1)),
			EncryptionConfigFile: file(t, string(plain["encryption-config-2-write.yaml"])),
		})
		if string(files["patch.yaml"]) != last {
			t.Errorf("a second run gave %s", files["patch.yaml"])
		}
	}
}

func TestClusterAPIKeepsKeysInSecrets(t *testing.T) {
	t.Parallel()
	out, err := install.Generate("cluster-api", plan.Options{
		Key: key, Image: "i", EncryptionConfigFile: encryption(t, aesResource),
		ClusterFile: file(t, controlPlane("v1beta2", "v1.34.1", encryptingSpec)),
	})
	testbed.Must(t, err)
	if len(out.Files) != 4 {
		t.Fatalf("there are %d files", len(out.Files))
	}
	const ours = "kms-gateway@/var/run/kmsplugin/socket.sock"
	names := map[string]bool{}
	for i, want := range []string{machineKey + " " + ours, ours + " " + machineKey} {
		secret, patch := out.Files[2*i], out.Files[2*i+1]
		if !secret.Secret || strings.Contains(string(patch.Data), machineKey) {
			t.Errorf("%s or %s shows the key", secret.Name, patch.Name)
		}
		got := providers(t, machineFiles(t, patch.Data, secret.Data)["/host/enc/e.yaml"])
		if got != "[secrets] "+want {
			t.Errorf("%s has %s", patch.Name, got)
		}
		var object corev1.Secret
		testbed.Must(t, yaml.Unmarshal(secret.Data, &object))
		names[object.Name] = true
	}
	if len(names) != 2 {
		t.Error("the second step would overwrite the first one's Secret")
	}
	if notes := strings.Join(out.Notes, "\n"); strings.Contains(notes, "reload") {
		t.Errorf("the notes are for machines that stay: %s", notes)
	}
}

func TestClusterAPIDeliversAwkwardFilesWhole(t *testing.T) {
	t.Parallel()
	for _, value := range []string{"{{ ds.meta_data }}", "{% x", "{# x", strings.Repeat("x", 11000)} {
		o := plan.Options{Key: key, EncryptionContext: map[string]string{"a": value}}
		want := generate(t, "static-pod", o)["config.yaml"]
		o.ClusterFile = file(t, controlPlane("v1beta2", "v1.34.1", ""))
		files := generate(t, "cluster-api", o)
		machine := machineFiles(t, files["patch-1-read.yaml"], files["secret-1-read.yaml"])
		if strings.Contains(string(files["patch-1-read.yaml"]), value) ||
			string(machine["/etc/kms-gateway/config.yaml"]) != string(want) {
			t.Errorf("%.20s gave %s", value, files["patch-1-read.yaml"])
		}
	}
}

func TestClusterAPIFollowsTheVersionAndIgnoredChecks(t *testing.T) {
	t.Parallel()
	object := controlPlane("v1beta1", "v1.30.2",
		"joinConfiguration: {nodeRegistration: {ignorePreflightErrors: [all]}}")
	files := generate(t, "cluster-api", plan.Options{Key: key, KMSVersion: "v1", ClusterFile: file(t, object)})
	mentions(t, files["patch-1-read.yaml"], `"feature-gates":"KMSv1=true"`, `"ignorePreflightErrors":["all"]`)
}

func TestClusterAPIRefusals(t *testing.T) {
	t.Parallel()
	current := func(spec string) string { return controlPlane("v1beta2", "v1.34.1", spec) }
	fromClass := strings.Replace(current(""), "ns}", "ns, labels: {topology.cluster.x-k8s.io/owned: ''}}", 1)
	for _, c := range []struct{ want, object, resources string }{
		{"give the KubeadmControlPlane", "", ""},
		{"not 0", "kind: List", ""},
		{"not 2", current("") + "---\n" + current(""), ""},
		{"in YAML", current("files: [], files: []"), ""},
		{"v1beta1 or v1beta2", controlPlane("v1alpha4", "v1.34.1", ""), ""},
		{"spec.version", controlPlane("v1beta2", "VERSION", ""), ""},
		{"--kms-version v1", controlPlane("v1beta1", "v1.26.1", ""), ""},
		{"not in the form", current("clusterConfiguration: {apiServer: {extraArgs: {a: b}}}"), ""},
		{"ClusterClass", fromClass, ""},
		{"--encryption-config", current(encryptingSpec), ""},
		{"differs", current(encryptingSpec), "{resources: [secrets], providers: [{identity: {}}]}"},
		{"has a file at", current("files: [{path: /etc/kubernetes/encryption/config.yaml, content: x}]"), ""},
		{
			"uses the gateway's socket",
			current("files: [{path: /etc/kubernetes/manifests/p.yaml, content: /var/run/kmsplugin/socket.sock}]"), "",
		},
	} {
		o := plan.Options{Key: key, Image: "i"}
		if c.object != "" {
			o.ClusterFile = file(t, c.object)
		}
		if c.resources != "" {
			o.EncryptionConfigFile = encryption(t, c.resources)
		}
		_, err := install.Generate("cluster-api", o)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), machineKey) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
