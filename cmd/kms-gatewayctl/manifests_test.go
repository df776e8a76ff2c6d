package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestManifestsExitStatusAndKeptKeys(t *testing.T) {
	t.Parallel()
	present := testbed.WriteFile(t, "present.yaml", []byte(
		"apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources: [{resources: [secrets], "+
			"providers: [{aescbc: {keys: [{name: a, secret: HIDDENHIDDENHIDDENHIDDENHIDDENHI}]}}]}]"))
	step := filepath.Join(t.TempDir(), "encryption-config-1-read.yaml")
	own := filepath.Dir(testbed.WriteFile(t, "config.yaml", nil))
	const systemd = "manifests systemd --encryption-config none --key k"
	for _, c := range []struct {
		args, want string
		status     int
	}{
		{"--version", "kms-gatewayctl ", 0},
		{"completion bash", "__start_kms-gatewayctl", 0},
		{"manifest", "Did you mean", exitBadInput},
		{"manifests", "name one target", exitBadInput},
		{"manifests iam --kye k", "--help", exitBadInput},
		{"manifests iam --key k", "kms:Decrypt", 0},
		{"manifests sidecar --key k --image i --namespace a", "--encryption-config none", exitBadInput},
		{"manifests kops --key k --image i --encryption-config=", "--encryption-config none", exitBadInput},
		{systemd, "--encrypt '*.*'", 0},
		{systemd + " --encrypt *.*", "- '*.*'\n", 0},
		{systemd + " --encrypt configmap", "would fail doctor: resource-name configmap", exitBadInput},
		{systemd + " --format direct --key-cache", "has no KEK to cache", exitBadInput},
		{systemd + " --encryption-context [a=b,c=d]", "a: b\n", 0},
		{systemd + " --encryption-context a=b,c", "must be key=value", exitBadInput},
		{systemd + " --encryption-context a=b --encryption-context c=d", "give it once", exitBadInput},
		{systemd + " --out " + present, "not a directory", exitFailed},
		{systemd + " --out " + own, "move it away", exitBadInput},
		{"manifests systemd --key k --encryption-config " + present, "give --out", exitBadInput},
		{"manifests systemd --key k --encryption-config " + present + " --out " + filepath.Dir(step), step, 0},
	} {
		var out strings.Builder
		status := run(t.Context(), strings.Fields(c.args), &out, &out)
		if status != c.status || !strings.Contains(out.String(), c.want) || strings.Contains(out.String(), "HIDDEN") {
			t.Errorf("%s: status %d and %q, want %d and %q", c.args, status, &out, c.status, c.want)
		}
	}
	info, err := os.Stat(step)
	testbed.Must(t, err)
	if info.Mode() != 0o600 || info.Size() == 0 {
		t.Errorf("the file with keys has mode %v and %d bytes", info.Mode(), info.Size())
	}
}

// showProcess puts a process in procs, which stands in for /proc. It starts after every file was written.
func showProcess(t *testing.T, procs, pid string, args ...string) {
	t.Helper()
	dir := filepath.Join(procs, pid)
	testbed.Must(t, os.Mkdir(dir, 0o700))
	for name, text := range map[string]string{
		"cmdline": strings.Join(args, "\x00") + "\x00",
		"environ": "AWS_REGION=eu-west-1\x00",
		"stat":    pid + " (a) S" + strings.Repeat(" 0", 18) + " 99999999999" + strings.Repeat(" 0", 30),
	} {
		testbed.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	testbed.Must(t, errors.Join(os.Symlink("/", dir+"/root"), os.Symlink("/proc/self/ns", dir+"/ns")))
}

func TestManifestsAndInitLookAtTheNode(t *testing.T) {
	procs, dir, socket := t.TempDir(), t.TempDir(), testbed.SocketPath(t)
	t.Setenv(node.ProcVariable, procs)
	t.Setenv("KUBECONFIG", os.DevNull)
	kubeadm := []string{"manifests", "kubeadm", "--image", "i", "--out", dir + "/kms"}
	_, problem := ctl(t, exitBadInput, append(kubeadm, "--key", "alias/a")...)
	wantText(t, problem, "no kube-apiserver", "--encryption-config none")

	present := testbed.WriteFile(t, "present.yaml", []byte(
		"apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources: [{resources: [secrets], "+
			"providers: [{aescbc: {keys: [{name: a, secret: KEPTKEPTKEPTKEPTKEPTKEPTKEPTKEPT}]}}, "+
			"{kms: {apiVersion: v2, name: aep, endpoint: 'unix://"+socket+"'}}]}]"))
	showProcess(t, procs, "7", "kube-apiserver", "--encryption-provider-config="+present)
	showProcess(t, procs, "8", "/aws-encryption-provider", "--key=alias/a", "--encryption-context=a=b",
		"--listen="+socket)
	_, problem = ctl(t, exitBadInput, append(kubeadm, "--key", "alias/a")...)
	wantText(t, problem, "with its encryption context", "init --from-aep")

	ctl(t, 0, "init", "--out", dir+"/elsewhere.yaml", "--listen", socket,
		"--key", "alias/a,region=us-east-1,encryptionContext.a=b")
	_, problem = ctl(t, exitBadInput, append(kubeadm, "--config", dir+"/elsewhere.yaml")...)
	wantText(t, problem, "region", "init --from-aep")

	ctl(t, 0, "init", "--from-aep", "--out", dir+"/config.yaml")
	ctl(t, 0, append(kubeadm, "--config", dir+"/config.yaml")...)
	for name, words := range map[string][]string{
		"config.yaml":                    {"format: direct", "region: eu-west-1", "a: b\n", socket},
		"encryption-config-1-read.yaml":  {"KEPTKEPT"},
		"encryption-config-2-write.yaml": {"KEPTKEPT"},
		"kubeadm.yaml":                   {"value: " + present},
	} {
		text, err := os.ReadFile(filepath.Join(dir, "kms", name))
		testbed.Must(t, err)
		wantText(t, string(text), words...)
	}

	t.Log("the server started before the file was written, and the clock has since stepped past both")
	testbed.Must(t, os.Chtimes(filepath.Join(procs, "7"), time.Time{}, time.Now().Add(-time.Hour)))
	_, problem = ctl(t, exitBadInput, append(kubeadm, "--config", dir+"/config.yaml")...)
	wantText(t, problem, "restart kube-apiserver")
}

func TestAConfigFromInitServesASidecar(t *testing.T) {
	t.Parallel()
	sidecar := func(status int, initFlags ...string) (output string) {
		config := filepath.Join(t.TempDir(), "config.yaml")
		ctl(t, 0, append([]string{"init", "--out", config, "--key", "alias/a,region=us-east-1"}, initFlags...)...)
		out, said := ctl(t, status, "manifests", "sidecar", "--config", config, "--encryption-config", "none",
			"--image", "i", "--namespace", "a", "--kube2iam-role", "r")
		return out + said
	}
	wantText(t, sidecar(0), "healthAddress: :8083", `socketMode: "0666"`, "where the kubelet probes it")
	wantText(t, sidecar(exitBadInput, "--health-port=127.0.0.1:9000"), "give --metrics-address")
}

func TestNoneIsRefusedOnANodeThatEncrypts(t *testing.T) {
	none := func(target string) []string {
		return []string{"manifests", target, "--key", "alias/a", "--image", "i", "--encryption-config", "none"}
	}
	procs := t.TempDir()
	t.Setenv(node.ProcVariable, procs)
	ctl(t, 0, none("static-pod")...)

	const k3s = "/var/lib/rancher/k3s/server/cred/encryption-config.json"
	onHost := filepath.Join(procs, "1", "root", k3s)
	testbed.Must(t, os.MkdirAll(filepath.Dir(onHost), 0o700))
	testbed.Must(t, os.WriteFile(onHost, nil, 0o600))
	_, problem := ctl(t, exitBadInput, none("static-pod")...)
	wantText(t, problem, k3s, "would become unreadable")

	present := testbed.WriteFile(t, "present.yaml", nil)
	showProcess(t, procs, "7", "kube-apiserver", "--encryption-provider-config="+present)
	_, problem = ctl(t, exitBadInput, none("kubeadm")...)
	wantText(t, problem, present, "would become unreadable")

	// This API server may be that of a management cluster.
	ctl(t, 0, append(none("sidecar"), "--namespace", "a", "--kube2iam-role", "r", "--out", t.TempDir())...)
}

func TestAnyBuildWritesFilesForAnHSM(t *testing.T) {
	t.Parallel()
	config := filepath.Join(t.TempDir(), "config.yaml")
	ctl(t, 0, "init", "--out", config, "--pkcs11-key", "k,token=t,moduleFile=/opt/hsm/m.so,pinFile=/etc/kms/pin")
	files, notes := ctl(t, 0, "manifests", "static-pod", "--config", config, "--image", "example/gateway:1",
		"--encryption-config", "none")
	wantText(t, files, "moduleFile: /opt/hsm/m.so")
	wantText(t, notes, "build with PKCS#11")
}
