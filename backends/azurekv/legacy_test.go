package azurekv_test

import (
	"encoding/base64"
	"net/http"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeazure"
)

func legacyError(t *testing.T, b backends.Backend, stored backends.Stored) error {
	t.Helper()
	plaintext, err := b.(backends.LegacyReader).UnwrapLegacy(t.Context(), stored)
	if (err == nil && string(plaintext) != dek) || (err != nil && plaintext != nil) {
		t.Errorf("got %q with the error %v", plaintext, err)
	}
	return err
}

func readOnly(b backends.Backend) bool { return b.Info().LegacyOnly }

func TestLegacyV2FindsTheVersionByItsHash(t *testing.T) {
	t.Parallel()
	fake, first := start(t)
	second, unlisted := fake.Rotate("k8s"), fake.Rotate("k8s")
	cfg := fake.Config("k8s")
	cfg.Key, cfg.LegacyVersions = strings.Replace(cfg.Key, "kms.", "KMS.", 1), []string{first, strings.ToUpper(second)}
	b := open(t, cfg)
	for _, version := range []string{first, second} {
		if err := legacyError(t, b, fake.Legacy("k8s", version, false, []byte(dek))); err != nil {
			t.Error(err)
		}
	}
	opens(t, b, wrap(t, b))
	if readOnly(b) {
		t.Error("v2 data must not bar slots")
	}

	before := fake.Requests(fakeazure.Vault)
	fails(t, legacyError(t, b, fake.Legacy("k8s", unlisted, false, []byte(dek))), backends.BadRequest, "legacyVersions")
	fails(t, legacyError(t, b, fake.Legacy("k8s", first, true, []byte(dek))), backends.BadRequest, "legacyV1Version")
	for name, value := range map[string]string{"algorithm.azure.akv.io": "RSA1_5", "version.azure.akv.io": "2"} {
		stored := fake.Legacy("k8s", first, false, []byte(dek))
		stored.Annotations[name] = []byte(value)
		fails(t, legacyError(t, b, stored), backends.BadRequest, "annotations")
	}
	for _, text := range []string{"", "vault:v1:AAAA", "AAAA", strings.Repeat("A", 1<<16)} {
		stored := fake.Legacy("k8s", first, false, []byte(dek))
		stored.Ciphertext = []byte(text)
		fails(t, legacyError(t, b, stored), backends.BadRequest, "not one of Azure's")
	}
	if sent := fake.Requests(fakeazure.Vault) - before; sent != 0 {
		t.Errorf("%d requests were sent for data that is not ours", sent)
	}
}

func TestAKeyThatIsReadWithRSA15HoldsNoSlots(t *testing.T) {
	t.Parallel()
	fake, version := start(t)
	slot := wrap(t, open(t, fake.Config("k8s")))
	fake.Rotate("k8s")
	defer fake.Deny("wrapKey", "unwrapKey")()
	cfg := fake.Config("k8s")
	cfg.LegacyV1Version, cfg.LegacyVersions = version, []string{version}
	b := open(t, cfg)
	for _, v1 := range []bool{true, false} {
		if err := legacyError(t, b, fake.Legacy("k8s", version, v1, []byte(dek))); err != nil {
			t.Error(err)
		}
	}
	if !readOnly(b) || b.Holds(slot.Key) {
		t.Error("the backend must be LegacyOnly and hold nothing")
	}
	fails(t, wrapError(t, b), backends.BadRequest, "decryptOnly")
	_, err := b.Unwrap(t.Context(), slot)
	fails(t, err, backends.BadRequest, "legacyV1Version")

	stored := fake.Legacy("k8s", version, true, []byte(dek))
	undo := fake.Fail(fakeazure.Vault, fakeazure.Unavailable())
	fails(t, legacyError(t, b, stored), backends.Outage, "HTTP 503")
	undo()
	defer fake.Deny("decrypt")()
	fails(t, legacyError(t, b, stored), backends.Denied, "grant decrypt")
}

func TestLegacyFailuresAllLookTheSame(t *testing.T) {
	t.Parallel()
	fake, version := start(t)
	cfg := fake.Config("k8s")
	cfg.LegacyV1Version = version
	b := open(t, cfg)
	good := fake.Legacy("k8s", version, true, []byte(dek))
	zeros := backends.Stored{V1: true, Ciphertext: base64.RawURLEncoding.AppendEncode(nil, make([]byte, 256))}
	want := fails(t, legacyError(t, b, zeros), backends.BadRequest, "damaged")
	same := func(what string, stored backends.Stored) {
		t.Helper()
		before := fake.Requests(fakeazure.Vault)
		got := fails(t, legacyError(t, b, stored), want.Kind, "")
		if sent := fake.Requests(fakeazure.Vault) - before; got.Error() != want.Error() || sent != 1 {
			t.Errorf("%s: %d requests, and %v\nwant one, and %v", what, sent, got, &want)
		}
	}
	for _, size := range []int{0, 1, 31, 33, 245} {
		same("good padding around no key", fake.Legacy("k8s", version, true, make([]byte, size)))
	}
	same("another version", fake.Legacy("k8s", fake.Rotate("k8s"), true, []byte(dek)))
	same("another length", backends.Stored{V1: true, Ciphertext: append([]byte("AAAA"), good.Ciphertext...)})
	defer fake.Fail(fakeazure.Vault, fakeazure.Fault{
		Status: http.StatusBadRequest,
		Body:   `{"error":{"code":"BadPadding","message":"Byte 2 is wrong."}}`,
	})()
	same("a talkative vault", good)
}
