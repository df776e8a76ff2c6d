//go:build e2e

package e2e_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func (e *etcd) connect(t testing.TB) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{e.url()}, Logger: zap.NewNop()})
	testbed.Must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// putObjects writes objects of one size, whose keys are folder and a number.
func putObjects(t testing.TB, client *clientv3.Client, folder string, objects, size int) {
	t.Helper()
	value := "k8s\x00" + strings.Repeat("x", size)
	for i := range objects {
		_, err := client.Put(t.Context(), fmt.Sprint(folder, i), value)
		testbed.Must(t, err)
	}
}

func readLive(t *testing.T, access etcdread.Access, visit func(etcdread.Record)) etcdread.Evidence {
	t.Helper()
	access.Timeout = testbed.Patience
	live, err := etcdread.Dial(access, func(int64, int64) {})
	testbed.Must(t, err)
	defer live.Close()
	testbed.Must(t, live.Each(t.Context(), func(r etcdread.Record) error { visit(r); return nil }))
	return live.Evidence()
}

func TestSourcesLogInWithAPassword(t *testing.T) {
	t.Parallel()
	const password = "correct-horse"
	store := startEtcd(t)
	client := store.connect(t)
	putObjects(t, client, "/registry/secrets/default/", 10, 1)
	putObjects(t, client, "/registry/secrets/default/", 1, 1)
	etcdctl := func(args ...string) {
		testbed.Start(t, tool(t, "etcdctl"), append([]string{"--endpoints=" + store.url()}, args...), nil).WantExit(0)
	}
	etcdctl("user", "add", "root:"+password)
	etcdctl("user", "grant-role", "root", "root")
	etcdctl("auth", "enable")

	file := testbed.WriteFile(t, "password", []byte(password+"\r\n"))
	got := auditOf(t, nil, 0, "--endpoints", store.url(), "--user", "root", "--password-file", file)
	if got.Objects != 10 || got.OldPlaintext != 1 {
		t.Errorf("got %+v", got)
	}
	for _, env := range [][]string{nil, {"ETCDCTL_USER=root:wrong-" + password}} {
		out := runCtl(t, env, 1, "audit", "--endpoints", store.url()).Output()
		if !strings.Contains(out, "--password-file") || strings.Contains(out, password) {
			t.Errorf("got %s", out)
		}
	}

	// A change of password ends every token, as time does in a long run.
	records := 0
	access := etcdread.Access{Endpoints: []string{store.url()}, User: "root", Password: password}
	readLive(t, access, func(etcdread.Record) {
		if records == 0 {
			root, err := clientv3.New(clientv3.Config{
				Endpoints: access.Endpoints, Username: "root", Password: password, Logger: zap.NewNop(),
			})
			testbed.Must(t, err)
			defer root.Close()
			_, err = root.UserChangePassword(t.Context(), "root", password)
			testbed.Must(t, err)
		}
		records++
	})
	if records != 11 {
		t.Errorf("got %d records", records)
	}
}

func TestSourcesIncludeTheEtcdForEvents(t *testing.T) {
	t.Parallel()
	objects, events := startEtcd(t), startEtcd(t)
	putObjects(t, objects.connect(t), "/registry/secrets/default/", 2, 1)
	putObjects(t, events.connect(t), "/registry/events/default/", 3, 1)
	out := runCtl(t, nil, 0, "audit", "--endpoints", objects.url(), "--other-endpoints", events.url()).Stdout()
	if !strings.Contains(out, objects.url()+": 2 objects") || !strings.Contains(out, events.url()+": 3 objects") {
		t.Errorf("got %s", out)
	}
}

func TestSourcesReadLargeValuesAfterSmallOnes(t *testing.T) {
	t.Parallel()
	store := startEtcd(t)
	client := store.connect(t)
	putObjects(t, client, "/registry/configmaps/default/", 20, 1)
	putObjects(t, client, "/registry/secrets/default/", 20, 1<<20)
	putObjects(t, client, "/registry/secrets/default/", 3, 1<<20)
	// One revision, whose history comes in several fragments.
	_, err := client.Txn(t.Context()).Then(clientv3.OpPut(secretKey("0"), ""), clientv3.OpPut(secretKey("1"), ""),
		clientv3.OpPut(secretKey("2"), "")).Commit()
	testbed.Must(t, err)
	isOld := map[bool]int{}
	access := etcdread.Access{Endpoints: []string{store.url()}}
	evidence := readLive(t, access, func(r etcdread.Record) { isOld[r.Old]++ })
	if isOld[false] != 40 || isOld[true] != 6 || evidence.Revision != 45 || evidence.ClusterID == "" {
		t.Errorf("got %v and %+v", isOld, evidence)
	}
}

// BenchmarkLiveAuditMemory audits 200 Secrets of 1 MiB, each with one old revision.
func BenchmarkLiveAuditMemory(b *testing.B) {
	const secrets = 200
	store := &etcd{dir: b.TempDir(), client: testbed.FreeAddress(b), peer: testbed.FreeAddress(b)}
	store.run(b, filepath.Join(os.Getenv("E2E_BIN"), "etcd"))
	client := store.connect(b)
	for range 2 {
		putObjects(b, client, "/registry/secrets/default/", secrets, 1<<20)
	}
	program := testbed.Binary(b, "kms-gatewayctl")
	var peakKiB int64
	for b.Loop() {
		audit := exec.CommandContext(b.Context(), program, "audit", "--endpoints", store.url())
		testbed.Must(b, audit.Run())
		if usage, ok := audit.ProcessState.SysUsage().(*syscall.Rusage); ok {
			peakKiB = max(peakKiB, usage.Maxrss)
		}
	}
	b.ReportMetric(float64(peakKiB)/1024, "peak-MiB")
	b.ReportMetric(float64(peakKiB)/1024/(2*secrets), "peak/stored")
}
