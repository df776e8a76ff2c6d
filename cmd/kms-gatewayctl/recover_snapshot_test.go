package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// decryptedDump lists a snapshot's entries, with each KMS value that the files
// open replaced by its form and its object.
func decryptedDump(t *testing.T, path string, files unlock.Files) (lines []string) {
	t.Helper()
	keys, err := unlock.Load(files)
	testbed.Must(t, err)
	defer keys.Close()
	describe := func(value []byte) string {
		var kv mvccpb.KeyValue
		testbed.Must(t, proto.Unmarshal(value, &kv))
		etcdKey := string(kv.GetKey())
		v, _ := stored.Parse(kv.GetValue())
		object, err := keys.Open(t.Context(), etcdKey, v)
		if v.KMS() && err == nil {
			kv.Value = fmt.Appendf(nil, "%s %s seed=%t cbc=%t %x",
				v.Provider, v.Name, v.Seed, keys.UsesCBC(t.Context(), etcdKey, v), object)
		}
		return kv.String()
	}
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true})
	testbed.Must(t, err)
	defer db.Close()
	testbed.Must(t, db.View(func(tx *bolt.Tx) error {
		return tx.ForEach(func(name []byte, b *bolt.Bucket) error {
			return b.ForEach(func(key, value []byte) error {
				text := string(value)
				if string(name) == "key" {
					text = describe(value)
				}
				lines = append(lines, fmt.Sprintf("%s %x %q", name, key, text))
				return nil
			})
		})
	}))
	return lines
}

func wantFiles(t *testing.T, dir string, want int) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if err != nil || len(entries) != want {
		t.Errorf("%s holds %v, want %d entries: %v", dir, entries, want, err)
	}
}

func TestRecoverToSnapshotChangesOnlyTheKeys(t *testing.T) {
	t.Parallel()
	lost, fresh, store, node := newOfflineKeys(t), newOfflineKeys(t), fake.New(t), t.TempDir()
	seed := fake.KMS(t, "p", fake.Seed, lost.v2)
	store.Secret("v1-cbc", fake.KMS(t, "old", fake.CBC, lost.v1)).Secret("v2-key", fake.KMS(t, "q", fake.GCM, lost.v2)).
		Secret("static", fake.Static(t, fake.CBC, "key", bytes.Repeat([]byte{7}, 32))).
		Secret("deleted", seed).Delete("secrets/default/deleted").BumpRevision().
		Put("configmaps/default/plain", []byte(`{"apiVersion":"v1"}`))
	gcm := fake.KMS(t, "p:q", fake.GCM, lost.v1)
	for i := range 16 { // One of these is as long as a CBC value.
		store.Secret(strings.Repeat("n", i+1), gcm)
	}
	for range 1100 { // More than a batch.
		store.Secret("busy", seed)
	}
	text, err := os.ReadFile(fresh.config)
	testbed.Must(t, err)
	config := testbed.WriteFile(t, "new.yaml", fmt.Appendf(bytes.ReplaceAll(text, []byte("/run"), []byte(node)),
		"stateDir: %s/state\nkeyCacheDir: %[1]s/keys\n", node))
	in, out := store.Save(), filepath.Join(t.TempDir(), "new.db")
	args := []string{
		"recover", "--snapshot", in, "--escrow-identity", lost.identity, "--to-snapshot", out, "--new-config", config,
	}
	r := ctlJSON[recovery.SnapshotReport](t, 0, args...)
	if !r.OK || r.Written != out || r.Encrypted != 1119 || r.Static != 1 || r.Keyrings[0].Slots != 2 {
		t.Errorf("got %+v", r)
	}
	want := decryptedDump(t, in, unlock.Files{EscrowIdentities: []string{lost.identity}})
	if n := strings.Count(strings.Join(want, "\n"), "cbc=true"); n != 1 {
		t.Errorf("%d values seem to be under AES-CBC, want 1", n)
	}
	for _, files := range []unlock.Files{{EscrowIdentities: []string{fresh.identity}}, {Config: fresh.config}} {
		if !slices.Equal(decryptedDump(t, out, files), want) {
			t.Errorf("through %+v, the snapshots differ", files)
		}
	}
	written, err := os.ReadFile(out)
	testbed.Must(t, err)
	info, err := os.Stat(out)
	testbed.Must(t, err)
	if bytes.Contains(written, []byte(fake.Content)) || info.Mode() != 0o600 || len(written)%512 != 32 {
		t.Errorf("the file has plaintext, no hash (%d bytes) or mode %v", len(written), info.Mode())
	}
	_, problem := ctl(t, exitBadInput, args...)
	wantText(t, problem, "is never overwritten")
	wantFiles(t, filepath.Dir(out), 1)
	wantFiles(t, node, 0)
}

func TestRecoverToSnapshotLosesNothingInSilence(t *testing.T) {
	t.Parallel()
	lost, earlier, fresh := newOfflineKeys(t), newOfflineKeys(t), newOfflineKeys(t)
	good, gone := fake.KMS(t, "p", fake.Seed, lost.v2), fake.KMS(t, "p", fake.Seed, earlier.v2)
	store := fake.New(t).Secret("a", gone).Secret("a", good).Secret("b", gone).Delete("secrets/default/b")
	dir := t.TempDir()
	args := func(in, out string, more ...string) []string {
		return append([]string{
			"recover", "--snapshot", in, "--escrow-identity", lost.identity,
			"--to-snapshot", filepath.Join(dir, out), "--new-config", fresh.config,
		}, more...)
	}
	out, _ := ctl(t, 0, args(store.Save(), "old")...)
	wantText(t, out, "OLD REVISIONS LEFT UNDER THE OLD KEYS (2)", "secrets/default/a@2", "secrets/default/b@4")

	in := store.Secret("c", gone).Put("secrets/default/torn", []byte("k8s:enc:kms:v2:p:\xff")).Save()
	out, problem := ctl(t, exitFailed, args(in, "current")...)
	wantText(t, out+problem, "/registry/secrets/default/c", "/registry/secrets/default/torn", "was not written")
	whole, err := os.ReadFile(in)
	testbed.Must(t, err)
	whole[len(whole)-1] ^= 1
	_, problem = ctl(t, exitFailed, args(testbed.WriteFile(t, "db", whole), "damaged", "--keep-unreadable")...)
	wantText(t, problem, "fails its SHA-256 check")
	wantFiles(t, dir, 1)

	_, problem = ctl(t, exitFailed, args(in, "current", "--keep-unreadable")...)
	wantText(t, problem, "2 objects stay under the old keys")
	if !slices.Equal(decryptedDump(t, in, unlock.Files{EscrowIdentities: []string{lost.identity}}),
		decryptedDump(t, filepath.Join(dir, "current"), unlock.Files{Config: fresh.config})) {
		t.Error("what did not open was not copied as it was")
	}
}

func TestRecoverToSnapshotGivesEachProviderItsKeyring(t *testing.T) {
	t.Parallel()
	lost, first, second := newOfflineKeys(t), newOfflineKeys(t), newOfflineKeys(t)
	store := fake.New(t).Secret("first", fake.KMS(t, "p", fake.Seed, lost.v2)).
		Secret("second", fake.KMS(t, "q", fake.GCM, lost.v1))
	config := testbed.WriteFile(t, "new.yaml", fmt.Appendf(nil, `version: 1
keyrings:
  - {listen: /run/a.sock, backends: [{name: a, local: {keyFile: %q}}]}
  - {listen: /run/b.sock, backends: [{name: b, local: {keyFile: %q}}]}
`, first.keyFile, second.keyFile))
	encryption := testbed.WriteFile(t, "encryption.yaml", []byte(`apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - kms: {name: q, endpoint: "unix:///run/b.sock"}
      - kms: {apiVersion: v2, name: p, endpoint: "unix:///run/a.sock"}
`))
	out := filepath.Join(t.TempDir(), "new.db")
	args := []string{"recover", "--config", lost.config, "--to-snapshot", out, "--new-config", config}
	_, problem := ctl(t, exitBadInput, append(args, "--snapshot", store.Save())...)
	wantText(t, problem, "give --encryption-config")

	args = append(args, "--encryption-config", encryption, "--snapshot")
	text, _ := ctl(t, exitFailed, append(args, fake.New(t).Secret("x", fake.KMS(t, "r", fake.Seed, lost.v2)).Save())...)
	wantText(t, text, `provider "r"`, "does not list it")
	ctl(t, 0, append(args, store.Save())...)
	ctl(t, 0, "recover", "--snapshot", out, "--config", first.config, "--object", "secrets/default/first")
	ctl(t, 0, "recover", "--snapshot", out, "--config", second.config, "--object", "secrets/default/second")
}

func TestRestoreAdviceNamesTheStateDir(t *testing.T) {
	t.Parallel()
	const rest = "version: 1\nkeyrings: [{listen: /run/kms.sock, backends: [{name: a, aws: {key: k}}]}]\n"
	for line, dir := range map[string]string{"": "/var/lib/kms-gateway", "stateDir: /data/kms\n": "/data/kms"} {
		wantText(t, restoreAdvice(testbed.WriteFile(t, "new.yaml", []byte(rest+line))), dir, "aside")
	}
}
