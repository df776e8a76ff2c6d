package gcpkms_test

import (
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/gcpkms"
	"github.com/kmsgateway/kms-gateway/internal/testing/backendcall"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakegcp"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestConfig(t *testing.T) {
	fake, good := start(t)
	const ring = "projects/p/locations/global/keyRings/r/cryptoKeys/"
	for cfg, words := range map[gcpkms.Config]string{
		{}:                                     "projects/PROJECT/",
		{Key: "k8s"}:                           "projects/PROJECT/",
		{Key: ring}:                            "resource name",
		{Key: ring + ".."}:                     "resource name",
		{Key: ring + "k?alt=x"}:                "resource name",
		{Key: ring + "k:decrypt"}:              "resource name",
		{Key: "gcp-kms://" + ring + "k"}:       "resource name",
		{Key: ring + "k/cryptoKeyVersions/3"}:  "give " + ring + "k,",
		{Key: ring + strings.Repeat("k", 1e6)}: "resource name",
		{Key: strings.Replace(ring, "/p/", "/../", 1) + "k"}: "resource name",
		{Key: good.Key, Endpoint: "127.0.0.1:443"}:           "must be a URL",
		{Key: good.Key, Endpoint: "https://u:p@127.0.0.1"}:   "no user name",
	} {
		if _, err := gcpkms.New(cfg); err == nil || !strings.Contains(err.Error(), words) || len(err.Error()) > 1000 {
			t.Errorf("%.100v: got %.200v, want %q", cfg, err, words)
		}
	}
	open(t, good).Info()
	open(t, gcpkms.Config{
		Key:             "projects/example.com:p/locations/us-east1/keyRings/R_1/cryptoKeys/k",
		CredentialsFile: "/not/yet",
	})
	if n := fake.Calls(fakegcp.Metadata) + fake.Calls(fakegcp.KMS); n != 0 {
		t.Errorf("New and Info made %d calls", n)
	}
	good.Endpoint += "/"
	backendcall.Wrap(t, open(t, good))

	t.Setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "TRUE")
	_, err := gcpkms.New(good)
	if err == nil || !strings.Contains(err.Error(), "unset GOOGLE_API_USE_CLIENT_CERTIFICATE") {
		t.Errorf("asked for a device certificate: got %v", err)
	}
}

func TestVersions(t *testing.T) {
	fake, cfg := start(t)
	b := open(t, cfg)
	old := backendcall.Wrap(t, b)
	fake.Rotate(cfg.Key)
	fresh := backendcall.Wrap(t, b)
	if fresh.Key != (backends.Key{Name: cfg.Key, Version: "2"}) || old.Key.Version != "1" || fresh.Data != nil {
		t.Fatalf("stored %+v, then %+v", old, fresh)
	}
	fake.SetState(cfg.Key, 1, fakegcp.Destroyed)
	wantKind(t, backendcall.TryUnwrap(t, b, old), backends.KeyUnusable, "destroyed")
	backendcall.WantReason(t, backendcall.TryUnwrap(t, b, old), "key_disabled")
	testbed.Must(t, backendcall.TryUnwrap(t, b, fresh))

	cfg.Key += "-missing"
	wantKind(t, backendcall.TryWrap(t, open(t, cfg)), backends.KeyUnusable, "NOT_FOUND", cfg.Key)
	backendcall.WantReason(t, backendcall.TryWrap(t, open(t, cfg)), "key_not_found")
}

func TestChecksums(t *testing.T) {
	fake, cfg := start(t)
	b := open(t, cfg)
	wrapped := backendcall.Wrap(t, b)
	for _, damage := range []fakegcp.Damage{
		fakegcp.FlipRequest, fakegcp.FlipReply, fakegcp.DropRequestChecksum, fakegcp.DropReplyChecksum,
	} {
		fake.SetFault(fakegcp.KMS, fakegcp.Damaged(damage))
		wantKind(t, backendcall.TryWrap(t, b), backends.Outage, "CRC32C")
		// Decrypt does not say whether it got a checksum: its cipher is check enough.
		if damage != fakegcp.DropRequestChecksum {
			wantKind(t, backendcall.TryUnwrap(t, b, wrapped), backends.Outage, "CRC32C")
		}
	}
}

func TestEncryptReplyNamesOurKey(t *testing.T) {
	fake, cfg := start(t)
	b := open(t, cfg)
	answerAs := func(name string) {
		// "123456789", with the check value of CRC-32C's specification.
		reply := `{"name":"` + name + `",` +
			`"ciphertext":"MTIzNDU2Nzg5","ciphertextCrc32c":"3808858755","verifiedPlaintextCrc32c":true}`
		fake.SetFault(fakegcp.KMS, fakegcp.Raw(200, reply))
	}
	answerAs(strings.Replace(cfg.Key, "/project/", "/123/", 1) + "/cryptoKeyVersions/7")
	if key := backendcall.Wrap(t, b).Key; key != (backends.Key{Name: cfg.Key, Version: "7"}) {
		t.Errorf("under the project's number: got %+v", key)
	}
	for _, name := range []string{
		"", cfg.Key, cfg.Key + "/cryptoKeyVersions/", cfg.Key + "/cryptoKeyVersions/x",
		cfg.Key + "0/cryptoKeyVersions/1",
	} {
		answerAs(name)
		wantKind(t, backendcall.TryWrap(t, b), backends.Outage, "not what Google would send")
	}
}

func TestLegacy(t *testing.T) {
	fake, cfg := start(t)
	ciphertext, version := fake.Encrypt(cfg.Key, []byte(plaintext))
	fake.Rotate(cfg.Key)
	reader := open(t, cfg).(backends.LegacyReader)
	for _, keyID := range []string{
		"", version, version + ":suffix", version + ":a/b:c", cfg.Key, cfg.Key + ":suffix",
		strings.Replace(version, "/project/", "/123/", 1),
	} {
		got, err := reader.UnwrapLegacy(t.Context(), backends.Stored{
			V1:         keyID == "",
			Ciphertext: ciphertext,
			KeyID:      keyID,
		})
		if err != nil || string(got) != plaintext {
			t.Errorf("key_id %q: got %q, %v", keyID, got, err)
		}
	}

	other := fake.CreateKey()
	foreign, foreignVersion := fake.Encrypt(other, []byte(plaintext))
	refuses := func(stored backends.Stored, calls int, words ...string) {
		t.Helper()
		before := fake.Calls(fakegcp.KMS)
		_, err := reader.UnwrapLegacy(t.Context(), stored)
		wantKind(t, err, backends.BadRequest, words...)
		if got := fake.Calls(fakegcp.KMS) - before; got != calls {
			t.Errorf("%v: made %d calls, want %d", err, got, calls)
		}
	}
	refuses(backends.Stored{Ciphertext: foreign, KeyID: foreignVersion}, 0, other, "decryptOnly")
	refuses(backends.Stored{Ciphertext: foreign, KeyID: "alias/k8s"}, 0, "names no Cloud KMS key")
	refuses(backends.Stored{Ciphertext: foreign, V1: true}, 1, "another key")
	refuses(backends.Stored{KeyID: version}, 0, "1 to 8192 bytes")
}
