package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestAuditFindsThatABackupStillNeedsAKey(t *testing.T) {
	t.Parallel()
	k := newOfflineKeys(t)
	p := fake.KMS(t, "gateway", fake.Seed, k.v2)
	backup := fake.New(t).Secret("a", fake.Plaintext).Secret("a", p).Secret("b", p).Save()
	today := fake.New(t).Secret("a", fake.Plaintext).Save()
	args := []string{"audit", "--config", k.config, "--without-key", "primary", "--snapshot", today}
	out, _ := ctl(t, exitFailed, args...)
	wantText(t, out, "backend primary still writes")

	args[2] = testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, `version: 1
keyrings:
  - listen: /run/kms.sock
    backends: [{name: next, local: {keyFile: %q}}, {name: primary, decryptOnly: true, local: {keyFile: %q}}]
`, newOfflineKeys(t).keyFile, k.keyFile))
	out, _ = ctl(t, 0, args...)
	if !strings.HasPrefix(out, "Verdict:") || strings.Contains(out, "Not ") || strings.Contains(out, ", 0 ") {
		t.Errorf("got %s", out)
	}
	wantText(t, out, "No object in these sources would be lost", "Backups need the keys")

	args = append(args, "--snapshot", backup, "--max-names=1")
	out, problem := ctl(t, exitFailed, args...)
	wantText(t, out, "2 decrypted as proof", "1 old revisions with plaintext", "kms-v2 gateway", "local:local@",
		"secrets/default/b", "and 1 more")
	wantText(t, problem, "keep the key: 2 objects would be lost")
	wantNoContent(t, out, problem)
	r := ctlJSON[audit.Report](t, exitFailed, args...)
	if r.OK || r.Sources[0].Lost != 0 || r.Sources[1].Lost != 2 || strings.Contains(out, "No object") {
		t.Errorf("got %+v", r)
	}
}

func TestAuditAndRecoverRefuseBadInput(t *testing.T) {
	t.Parallel()
	k, text := newOfflineKeys(t), testbed.WriteFile(t, "text", []byte("secret: "+fake.Content))
	snapshot, config := "--snapshot="+fake.New(t).Secret("a", fake.Plaintext).Save(), "--config="+k.config
	for _, c := range []struct {
		want string
		args []string
	}{
		{"give --snapshot", []string{"audit"}},
		{"--without-key is empty", []string{"audit", snapshot, "--without-key="}},
		{"--config is empty", []string{"audit", snapshot, "--config="}},
		{"not an etcd snapshot", []string{"audit", snapshot, "--snapshot", text}},
		{
			"no Kubernetes object under /other",
			[]string{"audit", snapshot, config, "--without-key=primary", "--etcd-prefix=/other"},
		},
		{"--cert and --key", []string{"audit", "--endpoints=127.0.0.1:1", "--cert", text}},
		{"not an EncryptionConfiguration", []string{"audit", snapshot, "--encryption-config", text}},
		{"give one --snapshot", []string{"recover", snapshot, snapshot, config}},
		{"give both", []string{"recover", snapshot, "--to-snapshot=new.db"}},
		{"not an etcd snapshot", []string{"recover", "--snapshot", text, config}},
		{"no Kubernetes object", []string{"recover", snapshot, config, "--etcd-prefix=/other"}},
		{"AGE-SECRET-KEY", []string{"recover", snapshot, "--escrow-identity", text}},
		{"[object out] were all set", []string{"recover", snapshot, config, "--object=a/b", "--out", t.TempDir()}},
		{"RESOURCE/NAMESPACE/NAME", []string{"recover", snapshot, config, "--object="}},
	} {
		out, problem := ctl(t, exitBadInput, c.args...)
		wantText(t, problem, c.want)
		wantNoContent(t, out, problem)
	}
}
