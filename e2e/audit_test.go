//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// auditOf runs audit on one source, and returns what it found but for what names the source.
func auditOf(t *testing.T, env []string, status int, args ...string) audit.Source {
	t.Helper()
	var r audit.Report
	out := runCtl(t, env, status, append([]string{"audit", "--output=json"}, args...)...).Stdout()
	testbed.Must(t, json.Unmarshal([]byte(out), &r))
	r.Sources[0].Name, r.Sources[0].Evidence = "", etcdread.Evidence{}
	return r.Sources[0]
}

func TestAuditSeesTheSameInEtcdItsSnapshotAndItsFile(t *testing.T) {
	t.Parallel()
	store := startEtcd(t)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{store.url()}, Logger: zap.NewNop()})
	testbed.Must(t, err)
	defer client.Close()
	commit := func(ops ...clientv3.Op) int64 {
		reply, err := client.Txn(t.Context()).Then(ops...).Commit()
		testbed.Must(t, err)
		return reply.Header.GetRevision()
	}
	fill := func(objects int, p fake.Provider) (revision int64) {
		var ops []clientv3.Op
		for i := range objects {
			name := fmt.Sprint("secrets/default/", i)
			ops = append(ops, clientv3.OpPut("/registry/"+name, string(p(name, []byte("{}")))))
			if len(ops) == 100 {
				revision, ops = commit(ops...), nil
			}
		}
		return revision
	}
	compact := func(revision int64) {
		_, err := client.Compact(t.Context(), revision, clientv3.WithCompactPhysical())
		testbed.Must(t, err)
	}
	want := func(objects, oldPlaintext int) audit.Source {
		t.Helper()
		live := auditOf(t, nil, 0, "--endpoints", store.client)
		saved := auditOf(t, nil, 0, "--snapshot", store.snapshot())
		if live.Objects != objects || live.OldPlaintext != oldPlaintext || !reflect.DeepEqual(live, saved) {
			t.Fatalf("want %d objects and %d old revisions; etcd has %+v, its snapshot %+v",
				objects, oldPlaintext, live, saved)
		}
		return live
	}
	fill(1200, fake.Plaintext)
	rewritten := fill(1200, fake.Plaintext)
	fill(1000, fake.Static(t, fake.CBC, "key1", make([]byte, 32)))
	commit(clientv3.OpPut("compact_rev_key", "1"))
	deleted := commit(clientv3.OpDelete(secretKey("1100")))
	want(1199, 2201)
	compact(rewritten)
	want(1199, 1001)
	compact(deleted)
	last := want(1199, 0)
	if revision := commit(); revision != deleted {
		t.Errorf("etcd went from revision %d to %d", deleted, revision)
	}

	file := filepath.Join(store.dir, "member", "snap", "db")
	if p := runCtl(t, nil, 78, "audit", "--snapshot", file); !strings.Contains(p.Stderr(), "in use by a running etcd") {
		t.Errorf("got %s", p.Output())
	}
	store.Kill()
	if got := auditOf(t, nil, 0, "--snapshot", file); !reflect.DeepEqual(got, last) {
		t.Errorf("the member's file has %+v, want %+v", got, last)
	}
}

func TestAuditReachesEtcdWithAClientCertificate(t *testing.T) {
	t.Parallel()
	ca, serverKey := testbed.VaultCertificate(t)
	cert, key := testbed.VaultCertificate(t)
	secure, plain, peer := "https://"+testbed.FreeAddress(t), testbed.FreeAddress(t), "http://"+testbed.FreeAddress(t)
	store := testbed.Start(t, tool(t, "etcd"), []string{
		"--data-dir=" + t.TempDir(), "--listen-client-urls=" + secure + ",http://" + plain,
		"--advertise-client-urls=" + secure, "--listen-peer-urls=" + peer, "--initial-advertise-peer-urls=" + peer,
		"--initial-cluster=default=" + peer, "--cert-file=" + ca, "--key-file=" + serverKey, "--client-cert-auth",
		"--trusted-ca-file=" + cert,
	}, nil)
	store.Await("is healthy", func() error { return answersOK(plain, "/health") })
	testbed.Start(t, tool(t, "etcdctl"), []string{"--endpoints=" + plain, "put", secretKey("a"), "{}"}, nil).WantExit(0)

	got := auditOf(t, nil, 0, "--endpoints", secure, "--cacert", ca, "--cert", cert, "--key", key)
	if got.Objects != 1 {
		t.Errorf("got %+v", got)
	}
	p := runCtl(t, nil, 1, "audit", "--endpoints", secure, "--cacert", cert, "--cert", cert, "--key", key,
		"--command-timeout=5s")
	if !strings.Contains(p.Stderr(), "unknown authority") {
		t.Errorf("the wrong CA gave %s", p.Output())
	}
}
