package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func contentOf(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	testbed.Must(t, err)
	return string(content)
}

func TestADrillIsEvidence(t *testing.T) {
	t.Parallel()
	k := newOfflineKeys(t)
	in := fake.New(t).Secret("a", fake.KMS(t, "p", fake.Seed, k.v2)).
		Secret("b", fake.KMS(t, "q", fake.GCM, k.v1)).Save()
	identity, err := age.ParseX25519Identity(contentOf(t, k.identity))
	testbed.Must(t, err)
	public, hash := identity.Recipient().String(), fmt.Sprintf("%x", sha256.Sum256([]byte(contentOf(t, in))))
	args := []string{"recover", "--snapshot", in, "--escrow-identity", k.identity, "--config", k.config}
	r := ctlJSON[recovery.Report](t, 0, args...)
	if r.Verdict != verdict.Yes || r.Time.IsZero() || r.Snapshot.SHA256 != hash || len(r.Keys) != 2 ||
		r.Keys[0].PublicKey != public || r.Keys[0].Opened != 2 || r.Keys[1].Opened != 2 {
		t.Errorf("got %+v", r)
	}
	out, _ := ctl(t, 0, args...)
	wantText(t, out, public, hash, "Time:")
	if !strings.HasPrefix(out, "Verdict: yes") || strings.Contains(out, identity.String()) {
		t.Errorf("got:\n%s", out)
	}
}

func TestADrillProvesEachKeyByItself(t *testing.T) {
	t.Parallel()
	k, other := newOfflineKeys(t), newOfflineKeys(t)
	store := fake.New(t).Secret("a", fake.KMS(t, "p", fake.Seed, k.v2))
	in := store.Save()
	mixed := store.Secret("b", fake.KMS(t, "p", fake.Seed, other.v2)).Save()
	plain := fake.New(t).Secret("a", fake.Plaintext).Save()
	both := testbed.WriteFile(t, "both", []byte(contentOf(t, k.identity)+"\n"+contentOf(t, other.identity)))
	twoKeys := func(decryptOnly bool) string {
		return testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, "version: 1\nkeyrings: [{listen: /run/kms.sock, "+
			"backends: [{name: a, local: {keyFile: %q}}, {name: next, decryptOnly: %t, local: {keyFile: %q}}]}]",
			k.keyFile, decryptOnly, other.keyFile))
	}
	ctl(t, 0, "recover", "--snapshot", in, "--config", twoKeys(true))
	for _, c := range []struct{ snapshot, identity, config, answer, reason string }{
		{in, other.identity, k.config, "no", "opens no object"},
		{in, both, k.config, "no", "opens no object"},
		{plain, k.identity, k.config, "no", "opens no object"},
		{in, k.identity, other.config, "no", "primary fails on 1 objects"},
		{in, k.identity, twoKeys(false), "unknown", "next opened no object"},
		{mixed, k.identity, other.config, "no", "1 objects have no slot that --escrow-identity opens"},
	} {
		out, _ := ctl(t, exitFailed,
			"recover", "--snapshot", c.snapshot, "--escrow-identity", c.identity, "--config", c.config)
		wantText(t, out, "Verdict: "+c.answer, c.reason)
		if strings.Contains(out, "Verified") {
			t.Errorf("got:\n%s", out)
		}
	}
	ctl(t, 0, "recover", "--snapshot", mixed, "--escrow-identity", both)
}

func TestRecoverCountsFailuresThatAreTooManyToName(t *testing.T) {
	t.Parallel()
	store, p := fake.New(t), fake.KMS(t, "p", fake.Seed, newOfflineKeys(t).v2)
	store.Put("secrets/default/torn", []byte("k8s:enc:kms:v2:p:\xff"))
	for i := range recovery.MaxNames + 10 {
		store.Secret(fmt.Sprint(i), p)
	}
	r := ctlJSON[recovery.Report](t, exitFailed, "recover", "--snapshot", store.Save())
	if r.Failures != recovery.MaxNames+11 || len(r.Failed) != recovery.MaxNames+1 ||
		r.Causes[0].Count != recovery.MaxNames+10 || r.Causes[1].Objects[0] != "secrets/default/torn" {
		t.Errorf("%d failures, %d named, %d causes", r.Failures, len(r.Failed), len(r.Causes))
	}
}

func TestRecoverDropsOldUIDsOrWarns(t *testing.T) {
	t.Parallel()
	const uid = "11111111-2222-4333-8444-555555555555"
	store := fake.New(t)
	put := func(name, apiVersion, kind, rest string) {
		store.Put(name, fmt.Appendf(nil, `{"apiVersion":%q,"kind":%q,%s}`,
			apiVersion, kind, strings.ReplaceAll(rest, "UID", `"`+uid+`"`)))
	}
	put("persistentvolumes/v", "v1", "PersistentVolume", `"spec":{"claimRef":{"name":"kept","uid":UID}}`)
	put("snapshot.storage.k8s.io/volumesnapshotcontents/c", "snapshot.storage.k8s.io/v1", "VolumeSnapshotContent",
		`"spec":{"volumeSnapshotRef":{"name":"kept","uid":UID}}`)
	put("pods/default/p", "v1", "Pod", `"metadata":{"name":"kept","labels":{"controller-uid":UID}}`)
	put("jobs/default/j", "batch/v1", "Job",
		`"metadata":{"name":"kept"},"spec":{"selector":{"matchLabels":{"controller-uid":UID}}}`)
	put("a.b/ws/w", "a.b/v1", "W", `"spec":{"refs":[{"uid":UID}]},"status":{"uid":UID}`)
	in, dir := store.Save(), filepath.Join(t.TempDir(), "out")
	out, _ := ctl(t, 0, "recover", "--snapshot", in, "--out", dir)
	wantText(t, out, "WARNING (1): .spec.refs.uid may be the UID", "ws.a.b/w", "runs again")
	for _, name := range []string{
		"persistentvolumes/v", "volumesnapshotcontents.snapshot.storage.k8s.io/c", "pods/default/p", "jobs/default/j",
	} {
		printed, _ := ctl(t, 0, "recover", "--snapshot", in, "--object", name)
		written := contentOf(t, filepath.Join(dir, name+".yaml"))
		if printed != written || strings.Contains(written, uid) || !strings.Contains(written, "kept") {
			t.Errorf("%s came back as:\n%s\n%s", name, printed, written)
		}
	}
	out, warning := ctl(t, 0, "recover", "--snapshot", in, "--object", "ws.a.b/w")
	wantText(t, out, uid)
	wantText(t, warning, "ws.a.b/w", ".spec.refs.uid")
}

func TestRepairRefusesFlagsThatDoNotGoTogether(t *testing.T) {
	t.Parallel()
	in := fake.New(t).Secret("a", fake.Plaintext).Save()
	_, problem := ctl(t, exitBadInput, "recover", "--snapshot", in, "--dry-run")
	wantText(t, problem, "goes only with --repair")
	_, problem = ctl(t, exitBadInput, "recover", "--snapshot", in, "--object=a/b", "--object=a/c")
	wantText(t, problem, "give one --object")
}
