package install_test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/check/doctor"
	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const oldPlugin = `{resources: [secrets], ` +
	`providers: [{kms: {apiVersion: v2, name: old, endpoint: "unix:///run/old/s"}}]}`

// outcome is the error of a run, or else its files and notes. It has doctor's word too.
func outcome(target string, o plan.Options) string {
	o.Image = "i"
	out, err := install.Generate(target, o)
	if err == nil {
		err = doctor.Review(out)
	}
	if err != nil {
		return "refused: " + err.Error()
	}
	text := fmt.Sprint(out.Notes)
	for _, f := range out.Files {
		text += fmt.Sprintf("%s\n%s", f.Purpose, f.Data)
	}
	return text
}

// wantWords looks for each part of want, or for its absence after a "!".
func wantWords(t *testing.T, got, want string) {
	t.Helper()
	for word := range strings.SplitSeq(want, "|") {
		if word, absent := strings.CutPrefix(word, "!"); strings.Contains(got, word) == absent {
			t.Errorf("want %q (absent: %t) in:\n%s", word, absent, got)
		}
	}
}

func TestOutReplacesOnlyItsOwnFiles(t *testing.T) {
	t.Parallel()
	write := func(dir, target string, o plan.Options) error {
		o.Key = key
		out, err := install.Generate(target, o)
		testbed.Must(t, err)
		return install.Write(dir, out)
	}
	list := func(dir string) string {
		names, err := filepath.Glob(dir + "/[a-z]*")
		testbed.Must(t, err)
		return strings.ReplaceAll(strings.Join(names, " "), dir+"/", "")
	}
	dir := filepath.Dir(testbed.WriteFile(t, "mine", nil))
	testbed.Must(t, write(dir, "static-pod", plan.Options{Image: "i"}))
	testbed.Must(t, write(dir, "iam", plan.Options{}))
	wantWords(t, list(dir), "-1-read.yaml|kms-gateway.yaml")
	testbed.Must(t, write(dir, "systemd", plan.Options{EncryptionConfigFile: encryption(t, oldPlugin)}))
	const want = "config.yaml encryption-config.yaml iam-policy.json kms-gateway.service mine"
	if got := list(dir); got != want {
		t.Errorf("the directory has %s", got)
	}

	edited := filepath.Join(dir, "encryption-config.yaml")
	testbed.Must(t, os.WriteFile(edited, []byte("mine"), 0o600))
	for _, name := range []string{
		edited, testbed.WriteFile(t, "config.yaml", []byte("mine")),
		testbed.WriteFile(t, "patch-2-write.yaml", []byte("mine")),
	} {
		before := list(filepath.Dir(name))
		err := write(filepath.Dir(name), "systemd", plan.Options{})
		kept, _ := os.ReadFile(name)
		if !errors.Is(err, install.ErrInTheWay) || string(kept) != "mine" || list(filepath.Dir(name)) != before {
			t.Errorf("with %s in the way: %v", name, err)
		}
	}
}

func TestWhatAKeyAndANewClusterGet(t *testing.T) {
	t.Parallel()
	old := encryption(t, oldPlugin)
	for want, o := range map[string]plan.Options{
		"format: envelope|- secrets":         {},
		"format: envelope|aescbc":            {EncryptionConfigFile: encryption(t, aesResource)},
		"format: direct|listen: /run/old/s":  {EncryptionConfigFile: old},
		"format: envelope|/run/old/s":        {EncryptionConfigFile: old, Format: "envelope"},
		"format: direct":                     {Format: "direct"},
		"refused: --format":                  {Format: "plain"},
		"refused: who knows":                 {EncryptionUnknown: errors.New("who knows")},
		"- '*.*'|!- secrets":                 {Encrypt: []string{"*.*"}},
		"- secrets\n  - configmaps":          {Encrypt: []string{"configmaps"}},
		"refused: --encrypt":                 {Encrypt: []string{"*.*"}, EncryptionConfigFile: old},
		"would fail doctor: encryption-conf": {Encrypt: []string{"*.*", "secrets"}},
	} {
		o.Key = key
		wantWords(t, outcome("static-pod", o), want)
	}
	wantWords(t, outcome("kubeadm", plan.Options{
		Key: key, Encrypt: []string{"*.*"}, KubernetesVersion: "v1.26.1", KMSVersion: "v1",
	}), "refused: wildcards need")
	wantWords(t, outcome("kubeadm", plan.Options{Key: key, MetricsAddress: ":6443"}), "would fail doctor: port")
	wantWords(t, outcome("sidecar", plan.Options{Namespace: "a", Kube2IAMRole: "r", ConfigFile: file(t,
		`{version: 1, keyrings: [{listen: /run/kms/s, socketMode: "0600", backends: [{name: a, aws: {key: k}}]}]}`,
	)}), `socketMode: "0666"`)
}

func TestKubeadmKeepsTheNodesFileInReach(t *testing.T) {
	t.Parallel()
	const flag = "extraArgs: [{name: encryption-provider-config, value: /in/e.yaml}]"
	const moved = flag + ", extraVolumes: [{name: e, hostPath: /srv/out, mountPath: /in}]"
	for _, c := range []struct{ server, onNode, want string }{
		{"", "", "refused|--node-encryption-config"},
		{"", "/etc/crypt/e.yaml", "install at /etc/crypt/e.yaml|value: /etc/crypt/e.yaml|mountPath: /etc/crypt\n"},
		{"", "/etc/kubernetes/e.yaml", "mountPath: /etc/kubernetes/e.yaml|pathType: File|crictl stop"},
		{"", "/etc/kubernetes/pki/e.yaml", "value: /etc/kubernetes/pki/e.yaml|!mountPath: /etc/kubernetes/pki"},
		{flag, "", "install at /in/e.yaml|mountPath: /in\n"},
		{moved, "", "install at /srv/out/e.yaml"},
		{moved, "/etc/other.yaml", "refused|correct encryption-provider-config"},
		{
			flag + ", extraVolumes: [{name: s, hostPath: /run/old/s, mountPath: /run/old/s, pathType: Socket}]", "",
			"!refused|!mountPath: /run/old/s|mountPath: /run/old\n    name: kms-gateway-2",
		},
	} {
		wantWords(t, outcome("kubeadm", plan.Options{
			Key: key, EncryptionConfigFile: encryption(t, oldPlugin), NodeEncryptionConfig: c.onNode,
			ClusterFile: file(t,
				"{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, apiServer: {"+c.server+"}}"),
		}), c.want)
	}
}

func TestClusterAPISeesTheOldPlugin(t *testing.T) {
	t.Parallel()
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write([]byte("--listen=/run/kmsplugin/socket.sock"))
	testbed.Must(t, errors.Join(err, w.Close()))
	const pod, refused = "path: /etc/kubernetes/manifests/p.yaml, ", "refused|uses the gateway's socket"
	for entry, want := range map[string]string{
		pod + "encoding: gzip+base64, content: " + base64.StdEncoding.EncodeToString(packed.Bytes()): refused,

		pod + `content: "hostPath: {path: /var/run/kmsplugin/}"`:                  refused,
		`path: /etc/systemd/system/a.service, content: aws-encryption-provider`:   refused,
		pod + `content: "/var/run/kmsplugin --listen=/var/run/kmsplugin/another"`: "!refused",
		pod + "contentFrom: {secret: {name: a, key: b}}":                          `!refused|content of "/etc/kub`,
	} {
		object := file(t, controlPlane("v1beta2", "v1.34.1", "files: [{"+entry+"}]"))
		wantWords(t, outcome("cluster-api", plan.Options{Key: key, ClusterFile: object}), want)
	}
}

// The manual gives the whole directory to "kubectl apply -f", which reads every file with one of these endings.
func TestOutAddsNoFileThatKubectlWouldRead(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	testbed.Must(t, install.Write(dir, plan.Output{Files: []plan.File{{Name: "a.yaml"}}}))
	entries, err := os.ReadDir(dir)
	testbed.Must(t, err)
	for _, entry := range entries {
		name := entry.Name()
		if name != "a.yaml" && slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(name)) {
			t.Errorf("kubectl would take %s for an object", name)
		}
	}
}
