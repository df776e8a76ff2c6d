package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/starter"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// escrowed returns a snapshot of two Secrets, under a local key that is lost and under the recipients.
func escrowed(t *testing.T, recipients ...string) string {
	lost, err := local.New(local.Config{KeyFile: newOfflineKeys(t).keyFile})
	testbed.Must(t, err)
	ring := []backends.Backend{lost}
	for _, recipient := range recipients {
		b, err := escrow.New(escrow.Config{Recipient: recipient})
		testbed.Must(t, err)
		ring = append(ring, b)
	}
	p := fake.KMS(t, "p", fake.Seed, fake.Envelope(t, false, ring...))
	return fake.New(t).Secret("a", p).Secret("b", p).Save()
}

func newEscrow(t *testing.T, flags ...string) starter.Escrow {
	return ctlJSON[starter.Escrow](t, 0, append([]string{"escrow", "new", "--out", t.TempDir() + "/key"}, flags...)...)
}

func drill(snapshot string, identities ...starter.File) []string {
	args := []string{"recover", "--snapshot", snapshot}
	for _, file := range identities {
		args = append(args, "--escrow-identity", file.Path)
	}
	return args
}

func wantPrivateFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	testbed.Must(t, err)
	same := func(entry os.DirEntry, name string) bool {
		info, err := entry.Info()
		return err == nil && info.Name() == name && info.Mode() == 0o600
	}
	if !slices.EqualFunc(entries, want, same) {
		t.Errorf("got %v, want %q with mode 0600", entries, want)
	}
}

func TestEscrowNewPrintsTheRecipientOfItsKey(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	out, _ := ctl(t, 0, "escrow", "new", "--out", dir+"/key")
	_, problem := ctl(t, exitBadInput, "escrow", "new", "--out", dir+"/key")
	wantText(t, problem, "never overwritten")
	wantPrivateFiles(t, dir, "key")
	ctl(t, 0, "recover", "--snapshot", escrowed(t, out), "--escrow-identity", dir+"/key")
}

func TestEscrowNewWritesNothingOnBadInput(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	testbed.Must(t, os.WriteFile(dir+"/key.3", []byte("earlier"), 0o600))
	for flags, want := range map[string]string{
		"--shares 5 --threshold 3":   "never overwritten",
		"--shares 2":                 "threshold",
		"--threshold 2":              "shares",
		"--shares 0 --threshold 0":   "at least 2",
		"--shares 2 --threshold 1":   "at least 2",
		"--shares 2 --threshold 3":   "3 of 2",
		"--shares 256 --threshold 2": "255",
		"--out=":                     "give --out",
	} {
		args := append([]string{"escrow", "new", "--out", dir + "/key"}, strings.Fields(flags)...)
		out, problem := ctl(t, exitBadInput, args...)
		wantText(t, problem, want)
		wantPrivateFiles(t, dir, "key.3")
		if out != "" || contentOf(t, dir+"/key.3") != "earlier" {
			t.Errorf("%s printed %q, or replaced a file", flags, out)
		}
	}
}

func TestEscrowSharesProveTheKeyInADrill(t *testing.T) {
	t.Parallel()
	key := newEscrow(t, "--shares=5", "--threshold=3")
	wantPrivateFiles(t, filepath.Dir(key.Files[0].Path), "key.1", "key.2", "key.3", "key.4", "key.5")
	for _, file := range key.Files {
		if strings.Contains(contentOf(t, file.Path), "AGE-SECRET") {
			t.Errorf("%s has the whole key", file.Path)
		}
	}
	in := escrowed(t, key.Recipient)
	r := ctlJSON[recovery.Report](t, 0, drill(in, key.Files[2:]...)...)
	if len(r.Keys) != 1 || r.Keys[0].PublicKey != key.Recipient || r.Keys[0].Opened != 2 {
		t.Errorf("got %+v", r)
	}
	_, problem := ctl(t, exitBadInput, drill(in, key.Files[3:]...)...)
	wantText(t, problem, "too few shares", "give 1 more")

	other := newEscrow(t, "--shares=2", "--threshold=2")
	out, _ := ctl(t, exitFailed, drill(in, other.Files...)...)
	wantText(t, out, "Verdict: no", "is the wrong key")
	out, _ = ctl(t, exitFailed, drill(in, slices.Concat(key.Files, other.Files)...)...)
	wantText(t, out, "Verdict: no", "opens no object")
}

func TestEscrowSharesBesideTheConfigFailDoctor(t *testing.T) {
	t.Parallel()
	key := newEscrow(t, "--shares=2", "--threshold=2")
	dir := filepath.Dir(key.Files[0].Path)
	ctl(t, 0, "init", "--new-local-key", dir+"/local", "--escrow-recipient", key.Recipient, "--state-dir=",
		"--listen", testbed.SocketPath(t), "--health-port", testbed.FreeAddress(t), "--out", dir+"/config.yaml")
	out, _ := ctl(t, exitFailed, "doctor", "--config", dir+"/config.yaml")
	wantText(t, out, "escrow-key", key.Files[0].Path, key.Files[1].Path)
	testbed.Must(t, os.Remove(key.Files[0].Path))
	ctl(t, 0, "doctor", "--config", dir+"/config.yaml")
}

func TestEscrowIsReplacedInOneEdit(t *testing.T) {
	t.Parallel()
	primary := testbed.Backend{Name: "a", Local: testbed.LocalBackend{KeyFile: newOfflineKeys(t).keyFile}}
	ring := func(recipient string) testbed.Keyring {
		return testbed.Ring(primary, testbed.Backend{Name: "safe", Escrow: testbed.EscrowBackend{Recipient: recipient}})
	}
	n := testbed.StartNode(t, nil, ring(newEscrow(t).Recipient))
	before := n.AwaitSlots(2)
	earlier := n.Seal()

	next := newEscrow(t).Recipient
	testbed.Must(t, n.Reload(n.Config(ring(next))))
	n.Await("has a new key_id", n.KeyID(func(keyID string) bool { return keyID != before }))
	n.AwaitSlots(2)
	written, err := n.Encrypt(t.Context(), []byte("a seed"))
	testbed.Must(t, err)
	sealed, err := envelope.Split(written.GetCiphertext(), written.GetAnnotations(), false)
	testbed.Must(t, err)
	header, err := envelope.ParseHeader(sealed.Header)
	testbed.Must(t, err)
	public, err := escrow.New(escrow.Config{Recipient: next})
	testbed.Must(t, err)
	if !slices.ContainsFunc(header.Slots, func(slot envelope.Slot) bool { return public.Holds(slot.Key) }) {
		t.Error("there is no slot for the new escrow key")
	}
	testbed.Must(t, n.Opens(earlier))
	ctl(t, 0, "status", "--socket", n.Socket)
}
