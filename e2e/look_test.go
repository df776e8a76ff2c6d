//go:build e2e

package e2e_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// onNodeOf returns the environment in which a tool sees these API servers, and no other test's.
func onNodeOf(t *testing.T, servers ...*apiServer) []string {
	t.Helper()
	procs := t.TempDir()
	for _, server := range servers {
		pid := strconv.Itoa(server.PID())
		testbed.Must(t, os.Symlink(filepath.Join("/proc", pid), filepath.Join(procs, pid)))
	}
	return []string{node.ProcVariable + "=" + procs, "KUBECONFIG=" + servers[0].kubeconfig()}
}

// Before 1.34 the time of the server's start is all the proof that there is.
func TestGateIsNotMisledByAClockThatStepsForward(t *testing.T) {
	t.Parallel()
	r := startRewrapRig(t, "v2", "secrets")
	api, err := kube.Target{Kubeconfig: r.api.kubeconfig()}.Client("test")
	testbed.Must(t, err)
	view, err := servermetrics.Read(t.Context(), api)
	testbed.Must(t, err)
	// A step adds itself to each start that is counted from the boot.
	started := node.StartOf(view).Add(time.Hour)
	want := func(answer verdict.Answer) {
		t.Helper()
		file, err := encryptionfile.Read(r.encryption)
		testbed.Must(t, err)
		if v := node.InForce(file, started, view); v.Answer() != answer {
			t.Errorf("want %v, got %v", answer, v)
		}
	}
	want(verdict.Yes)

	time.Sleep(time.Until(view.StartedBy.Add(time.Second)))
	text, err := os.ReadFile(r.encryption)
	testbed.Must(t, err)
	replaceFile(t, r.encryption, append(text, "# edited\n"...))
	want(verdict.Unknown)
}

func TestOnANodeTheToolsNeedNoFlag(t *testing.T) {
	t.Parallel()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	key := func(name string) testbed.Backend {
		return testbed.Backend{Name: name, AWS: testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}}
	}
	old, fresh, socket := key("old"), key("fresh"), testbed.SocketPath(t)
	n := testbed.NewNode(t, socket, append(aws.Env(), aws.IssueCredentials(fakeaws.NodeRole).Env()...))
	n.Restart(testbed.Ring(old, fresh))
	n.AwaitSlots(2)
	file := testbed.EncryptionConfig(t, "v2", socket)
	store := startEtcd(t)
	api := startAPIServer(t, store, file, "--etcd-prefix=/elsewhere")
	testbed.Must(t, api.createSecret("first"))
	// The tools have no AWS variable of their own.
	env := append(onNodeOf(t, api), "AWS_EC2_METADATA_DISABLED=true")
	want := func(status int, args []string, words ...string) {
		t.Helper()
		unaligned := strings.Join(strings.Fields(runCtl(t, env, status, args...).Output()), " ")
		testbed.Must(t, testbed.Mentions(unaligned, words...))
	}
	withoutOld := []string{"audit", "--without-key", "old"}

	want(0, []string{"doctor"}, "Passed", "Found --encryption-config "+file, "Found --etcd-prefix /elsewhere")
	want(0, []string{"audit"}, "Verdict: yes", "Found --endpoints "+store.url(), "Found --config")
	want(1, withoutOld, "Verdict: no", "decryptOnly")
	want(0, []string{"manifests", "systemd"}, "Found --encryption-config "+file, "need no change", fresh.AWS.Key)

	edited := n.Config(testbed.Ring(old.ReadOnly(), fresh))
	replaceFile(t, n.ConfigFile(), edited)
	want(1, withoutOld, "Verdict: unknown", "kms-gatewayctl reload")
	testbed.Must(t, n.Reload(edited))
	want(0, withoutOld, "Verdict: yes")

	text, err := os.ReadFile(file)
	testbed.Must(t, err)
	replaceFile(t, file, append(text, "# edited\n"...))
	want(1, withoutOld, "Verdict: unknown", "restart kube-apiserver")
	want(1, []string{"doctor"}, "in-force")
	want(78, []string{"manifests", "systemd"}, "restart kube-apiserver", "--encryption-config FILE")
	// The hash in /metrics proves what the file's age no longer can.
	replaceFile(t, file, text)
	want(0, withoutOld, "Verdict: yes")

	env = onNodeOf(t, api, startAPIServer(t, store, file))
	want(78, []string{"audit"}, "2 kube-apiserver processes", "--endpoints")
}
