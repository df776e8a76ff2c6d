package azurekv_test

import (
	"strings"
	"testing"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/azurekv"
	"github.com/kmsgateway/kms-gateway/backends/backendtest"
	"github.com/kmsgateway/kms-gateway/internal/testing/backendcall"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeazure"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	backendtest.Run(t, func(t *testing.T) backendtest.Subject {
		fake, _ := start(t)
		answer := func(fault fakeazure.Fault) func() func() {
			return func() func() { return fake.Fail(fakeazure.Vault, fault) }
		}
		return backendtest.Subject{
			New: func() (backends.Backend, error) { return azurekv.New(fake.Config("k8s")) },
			NewForeign: func() (backends.Backend, error) {
				fake.Rotate("other")
				return azurekv.New(fake.Config("other"))
			},
			Faults: map[backendtest.Fault]func() func(){
				backendtest.Outage:       answer(fakeazure.Unavailable()),
				backendtest.Throttled:    answer(fakeazure.Throttled()),
				backendtest.Hang:         answer(fakeazure.Fault{Hang: true}),
				backendtest.Denied:       func() func() { return fake.Deny("wrapKey", "unwrapKey") },
				backendtest.WrapDenied:   func() func() { return fake.Deny("wrapKey") },
				backendtest.UnwrapDenied: func() func() { return fake.Deny("unwrapKey") },
				backendtest.KeyUnusable:  func() func() { return fake.Disable("k8s") },
				backendtest.ErrorPage:    answer(fakeazure.ErrorPage()),
				backendtest.ReadOnly:     func() func() { return fake.SetDates("k8s", fakeazure.Expired) },
			},
			Rotate:       func() { fake.Rotate("k8s") },
			MaxPlaintext: 190,
		}
	})
}

func TestAKeyForAnotherPluginsDataIsCheckedForDecrypt(t *testing.T) {
	t.Parallel()
	fake, version := start(t)
	v1, v2 := fake.Config("k8s"), fake.Config("k8s")
	v1.LegacyV1Version, v2.LegacyVersions = version, []string{version}
	for _, cfg := range []azurekv.Config{v1, v2} {
		for denied, passes := range map[string]bool{"unwrapKey": true, "decrypt": false} {
			undo := fake.Deny(denied)
			if err := open(t, cfg).(backends.UnwrapChecker).CheckUnwrap(t.Context()); (err == nil) != passes {
				t.Errorf("without %s: %v", denied, err)
			}
			undo()
		}
	}
}

func TestASlotHoldsNameAndVersionHoweverTheKeyIsReached(t *testing.T) {
	t.Parallel()
	fake, version := start(t)
	defer fake.Deny("decrypt")()
	first := wrap(t, open(t, fake.Config("k8s")))
	for _, key := range []string{
		"https://" + strings.ToUpper(fakeazure.VaultHost) + "/keys/K8S/", "https://" + fakeazure.HSMHost + "/keys/k8s",
	} {
		cfg := fake.Config("")
		cfg.Key = key
		b := open(t, cfg)
		opens(t, b, first)
		got := wrap(t, b)
		if got.Key != (backends.Key{Name: "k8s", Version: version}) || got.Data != nil || len(got.Ciphertext) != 256 {
			t.Errorf("%s: %+v", key, got)
		}
	}
}

func TestStoredVersionsAreCheckedBeforeAnyRequest(t *testing.T) {
	t.Parallel()
	fake, version := start(t)
	b := open(t, fake.Config("k8s"))
	wrapped := wrap(t, b)
	before := fake.Requests(fakeazure.Vault)
	for _, wrapped.Key.Version = range []string{
		"", "..", "../other/" + version, version + "/decrypt?", version + "0", strings.Repeat("A", 32),
		"a/../" + version[5:], "a%2f" + version[4:], "a\n" + version[2:], strings.Repeat("a", 1<<16),
	} {
		_, err := b.Unwrap(t.Context(), wrapped)
		fails(t, err, backends.BadRequest, "not a key version")
	}
	_, err := b.Wrap(t.Context(), make([]byte, 447))
	fails(t, err, backends.BadRequest, "1 to 446 bytes")
	if sent := fake.Requests(fakeazure.Vault) - before; sent != 0 {
		t.Errorf("%d requests were sent", sent)
	}
}

func TestADeletedKeyIsUnusableUntilRecovered(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	b := open(t, fake.Config("k8s"))
	wrapped := wrap(t, b)
	undo := fake.Delete("k8s")
	fails(t, wrapError(t, b), backends.KeyUnusable, "recover the deleted key")
	backendcall.WantReason(t, wrapError(t, b), "key_not_found")
	undo()
	opens(t, b, wrapped)
}

func TestAKeyOutsideItsDatesStillUnwraps(t *testing.T) {
	t.Parallel()
	for name, dates := range map[string]fakeazure.Dates{
		"expired": fakeazure.Expired, "not yet valid": fakeazure.NotYetValid,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fake, version := start(t)
			cfg := fake.Config("k8s")
			cfg.LegacyVersions = []string{version}
			running := open(t, cfg)
			wrapped := wrap(t, running)
			stored := fake.Legacy("k8s", version, false, []byte(dek))

			fake.SetDates("k8s", dates)
			for _, b := range []backends.Backend{running, open(t, cfg)} {
				opens(t, b, wrapped)
				if e := fails(t, wrapError(t, b), backends.KeyUnusable, "dates"); !e.StillUnwraps {
					t.Errorf("not marked as StillUnwraps: %v", &e)
				}
				opens(t, b, wrapped)
				if got, err := b.(backends.LegacyReader).UnwrapLegacy(t.Context(), stored); string(got) != dek {
					t.Errorf("UnwrapLegacy: %q, %v", got, err)
				}
			}

			enable := fake.Disable("k8s")
			if e := fails(t, wrapError(t, running), backends.KeyUnusable, "enable it"); e.StillUnwraps {
				t.Errorf("a disabled key is marked as StillUnwraps: %v", &e)
			}
			enable()
			fake.Rotate("k8s")
			opens(t, running, wrap(t, running))
			opens(t, running, wrapped)
		})
	}
}

func TestTheChallengeIsMetOnceAndTheSpanGetsTheRequestID(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	b, spans := open(t, fake.Config("k8s")), tracetest.NewSpanRecorder()
	wrapped := wrap(t, b)
	ctx, span := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("").Start(t.Context(), "attempt")
	_, err := b.Unwrap(ctx, wrapped)
	testbed.Must(t, err)
	span.End()
	if got := spans.Ended()[0].Attributes(); len(got) != 1 || got[0].Key != "kms.request_id" {
		t.Errorf("attributes %v", got)
	}
	if got := fake.Requests(fakeazure.Vault); got != 3 || fake.Logins() != 1 {
		t.Errorf("%d requests and %d logins, want a challenge and two calls on one login", got, fake.Logins())
	}
}
