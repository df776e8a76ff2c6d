package main

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	cbor "k8s.io/apimachinery/pkg/runtime/serializer/cbor/direct"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// offlineKeys is a keyring of a local key and escrow, and the files that open it.
type offlineKeys struct {
	config, keyFile, identity string
	v1, v2                    fake.Plugin
}

func newOfflineKeys(t *testing.T) offlineKeys {
	identity, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	k := offlineKeys{
		keyFile:  testbed.WriteFile(t, "key", base64.StdEncoding.AppendEncode(nil, []byte(identity.String())[16:48])),
		identity: testbed.WriteFile(t, "identity", []byte(identity.String())),
	}
	primary, err := local.New(local.Config{KeyFile: k.keyFile})
	testbed.Must(t, err)
	offline, err := escrow.New(escrow.Config{Recipient: identity.Recipient().String()})
	testbed.Must(t, err)
	k.v1, k.v2 = fake.Envelope(t, true, primary, offline), fake.Envelope(t, false, primary, offline)
	k.config = testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, `version: 1
keyrings:
  - listen: /run/kms.sock
    socketGroup: only-on-the-node
    backends: [{name: primary, local: {keyFile: %q}}, {name: offline, escrow: {recipient: %s}}]
`, k.keyFile, identity.Recipient()))
	return k
}

func wantNoContent(t *testing.T, outputs ...string) {
	t.Helper()
	all := strings.Join(outputs, "")
	if strings.Contains(all, fake.Content) ||
		strings.Contains(all, base64.StdEncoding.EncodeToString([]byte(fake.Content))) {
		t.Errorf("a Secret's value was printed:\n%s", all)
	}
}

func TestRecoverReadsEveryStoredFormat(t *testing.T) {
	t.Parallel()
	k, static, store := newOfflineKeys(t), bytes.Repeat([]byte{7}, 32), fake.New(t)
	providers := map[string]fake.Provider{
		"plain":   fake.Plaintext,
		"v1-cbc":  fake.KMS(t, "p", fake.CBC, k.v1),
		"v1-gcm":  fake.KMS(t, "p:q", fake.GCM, k.v1),
		"v2-key":  fake.KMS(t, "p", fake.GCM, k.v2),
		"v2-seed": fake.KMS(t, "p", fake.Seed, k.v2),
	}
	encryption := "kind: EncryptionConfiguration\nresources:\n- resources: [secrets]\n  providers:\n"
	for _, cipher := range []fake.Cipher{fake.CBC, fake.GCM, fake.Secretbox} {
		providers[string(cipher)] = fake.Static(t, cipher, "key:1", static)
		encryption += fmt.Sprintf("  - %s: {keys: [{name: 'key:1', secret: %s}]}\n",
			cipher, base64.StdEncoding.EncodeToString(static))
	}
	for name, p := range providers {
		store.Secret(name, p)
	}
	args := []string{"recover", "--snapshot", store.Save(), "--config", k.config}
	out, problem := ctl(t, exitFailed, args...)
	wantText(t, out, "secrets/default/aescbc", "give --encryption-config", "5 objects open")
	wantNoContent(t, out, problem)

	args = append(args, "--encryption-config", testbed.WriteFile(t, "encryption.yaml", []byte(encryption)))
	for name := range providers {
		out, _ := ctl(t, 0, append(args, "--object", "secrets/default/"+name)...)
		var s corev1.Secret
		testbed.Must(t, yaml.UnmarshalStrict([]byte(out), &s))
		if s.Kind != "Secret" || s.Name != name || string(s.Data["value"]) != fake.Content || s.UID != "" ||
			s.OwnerReferences != nil {
			t.Errorf("%s came back as:\n%s", name, out)
		}
	}
	s := ctlJSON[corev1.Secret](t, 0, append(args, "--object=/registry/secrets/default/plain", "--keep-owners")...)
	if len(s.OwnerReferences) != 1 {
		t.Errorf("got %v", s.ObjectMeta)
	}

	testbed.Must(t, os.Remove(k.keyFile))
	out, problem = ctl(t, exitFailed, args...)
	wantText(t, out+problem, "going on without a backend", "it needs one of local:local@")
	args = append(args, "--escrow-identity", k.identity)
	out, _ = ctl(t, exitFailed, args...)
	wantText(t, out, "Verdict: unknown", "a backend was not tried")
	r := ctlJSON[recovery.Report](t, 0, append(args, "--out", filepath.Join(t.TempDir(), "out"))...)
	if r.Recovered != len(providers) {
		t.Errorf("got %+v", r)
	}
}

func TestRecoverKeepsAwkwardTextAsItIs(t *testing.T) {
	t.Parallel()
	k := newOfflineKeys(t)
	for _, text := range []string{
		"yes", "0o17", "1e3", "<<", "~", " a\n\tb \n\n", "\u0085", "\x7f", "\u2028", "---\nkind: Evil", "2001-01-01",
	} {
		want := map[string]any{
			"kind":       "W",
			"apiVersion": "a.b/v1",
			"spec":       map[string]any{text: text, "big": int64(1<<63 - 1)},
		}
		asJSON, err := json.Marshal(want)
		testbed.Must(t, err)
		asCBOR, err := cbor.Marshal(want)
		testbed.Must(t, err)
		path := fake.New(t).Put("a.b/ws/json", asJSON).
			Put("a.b/ws/cbor", append([]byte("\xd9\xd9\xf7"), asCBOR...)).Save()
		for _, name := range []string{"json", "cbor"} {
			out, _ := ctl(t, 0, "recover", "--snapshot", path, "--config", k.config, "--object", "ws.a.b/"+name)
			var got unstructured.Unstructured
			testbed.Must(t, yaml.NewYAMLOrJSONDecoder(strings.NewReader(out), 4096).Decode(&got))
			if again, _ := json.Marshal(got.Object); !bytes.Equal(again, asJSON) {
				t.Errorf("%s came back as %s", asJSON, again)
			}
		}
	}
}

func TestRecoverStaysInItsFolderAndGoesOnPastDamage(t *testing.T) {
	t.Parallel()
	k, store := newOfflineKeys(t), fake.New(t)
	p := fake.KMS(t, "p", fake.Seed, k.v2)
	names := []string{
		"good", "../../../escaped", "..", ".", "", "%", "/abs", "a\\b\x00\x1b", strings.Repeat("n", 253),
		strings.Repeat("n", 252) + "m",
	}
	for _, name := range names {
		store.Secret(name, p)
	}
	store.Secret("deleted", p).Delete("secrets/default/deleted").
		Put("secrets/default/moved", p("secrets/default/good", []byte("{}"))).
		Put("secrets/default/iv-only", fake.KMS(t, "p", fake.CBC, k.v1)("", nil)).
		Put("secrets/default/torn", []byte(`{"data": `+fake.Content)).
		Put("future.k8s.io/things/a", fake.Protobuf(t, "future.k8s.io/v1", "Thing", nil))
	parent := t.TempDir()
	dir := filepath.Join(parent, "out")
	args := []string{"recover", "--snapshot", store.Save(), "--escrow-identity", k.identity}
	out, problem := ctl(t, exitFailed, append(args, "--out", dir)...)
	wantText(t, out, "Wrote 10 objects", "secrets/default/moved", "secrets/default/iv-only", "secrets/default/torn.bin",
		"does not know its protobuf type")
	wantNoContent(t, out, problem)
	manifests := 0
	testbed.Must(t, filepath.WalkDir(parent, func(path string, d fs.DirEntry, err error) error {
		testbed.Must(t, err)
		info, err := d.Info()
		if path != parent &&
			(!strings.HasPrefix(path, dir) || (info.Mode() != 0o600 && info.Mode() != fs.ModeDir|0o700)) {
			t.Errorf("wrote %s with mode %v", path, info.Mode())
		}
		if strings.HasPrefix(path, dir+"/secrets/default/") && filepath.Ext(path) == ".yaml" {
			manifests++
		}
		return err
	}))
	if manifests != len(names) {
		t.Errorf("wrote %d manifests, want %d", manifests, len(names))
	}
	_, problem = ctl(t, exitBadInput, append(args, "--out", dir)...)
	wantText(t, problem, "is not empty")
	for name, want := range map[string]string{
		"deleted": "was deleted before",
		"absent":  "holds no",
		"moved":   "damaged or was moved",
	} {
		_, problem = ctl(t, exitFailed, append(args, "--object", "secrets/default/"+name)...)
		wantText(t, problem, want)
	}
}

func TestAFlippedBitStopsAuditButNotRecover(t *testing.T) {
	t.Parallel()
	k := newOfflineKeys(t)
	p := fake.KMS(t, "p", fake.Seed, k.v2)
	whole, err := os.ReadFile(fake.New(t).Secret("hit", p).Secret("spared", p).Save())
	testbed.Must(t, err)
	whole[bytes.Index(whole, []byte("k8s:enc:"))+60] ^= 1
	path := testbed.WriteFile(t, "db", whole)
	r := ctlJSON[recovery.Report](t, exitFailed, "recover", "--snapshot", path, "--config", k.config)
	if r.Recovered != 1 || len(r.Failed) != 2 || r.Failed[1].Object != "secrets/default/hit" {
		t.Errorf("got %+v", r)
	}
	_, problem := ctl(t, exitBadInput, "audit", "--snapshot", path)
	wantText(t, problem, "fails its SHA-256 check")
}
