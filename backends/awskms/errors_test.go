package awskms_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
)

func TestKindOfEachCode(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	slot := roundTrip(t, b)
	for kind, codes := range map[backends.Kind][]string{
		backends.BadRequest: {"InvalidCiphertextException", "IncorrectKeyException", "ValidationException"},
		backends.Denied: {
			"AccessDeniedException",
			"ExpiredTokenException",
			"UnrecognizedClientException",
			"InvalidSignatureException",
		},
		backends.KeyUnusable: {
			"DisabledException", "NotFoundException", "InvalidArnException", "InvalidKeyUsageException",
		},
		backends.Outage: {
			"KMSInternalException", "DependencyTimeoutException", "KeyUnavailableException", "KMSInvalidStateException",
			"NeverHeardOf",
		},
	} {
		for _, code := range codes {
			fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ErrorCode(400, code, "why"))
			equal(t, "code", wantError(t, tryWrap(t, b), kind, "kms:Encrypt", key.ARN, "why").Code, code)
			equal(t, "code", wantError(t, tryUnwrap(t, b, slot), kind, "kms:Decrypt", key.ARN).Code, code)
		}
	}
}

func TestOutagesGetOneAttempt(t *testing.T) {
	for name, c := range map[string]struct {
		fault     fakeaws.Fault
		throttled bool
	}{
		"reset":     {fault: fakeaws.Reset()},
		"500":       {fault: fakeaws.ServerError()},
		"throttle":  {fakeaws.Throttle(), true},
		"429":       {fakeaws.ErrorCode(429, "", ""), true},
		"no fields": {fault: fakeaws.Malformed("{}")},
		"cut short": {fault: fakeaws.Malformed(`{"Plaintext":"` + plaintext)},
		"no base64": {fault: fakeaws.Malformed(`{"Plaintext":"` + plaintext + `"}`)},
	} {
		t.Run(name, func(t *testing.T) {
			fake, key := start(t)
			b := open(t, awskms.Config{Key: key.ARN})
			slot := roundTrip(t, b)
			fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, c.fault)
			equal(t, "throttled", wantError(t, tryWrap(t, b), backends.Outage).Throttled, c.throttled)
			equal(t, "throttled", wantError(t, tryUnwrap(t, b, slot), backends.Outage).Throttled, c.throttled)
			equal(t, "Encrypt calls", fake.Calls(fakeaws.Encrypt, fakeaws.AnyRegion), 2)
			equal(t, "Decrypt calls", fake.Calls(fakeaws.Decrypt, fakeaws.AnyRegion), 2)
			fake.ClearFaults()
			roundTrip(t, b)
		})
	}
}

func TestHangEndsWithTheDeadline(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	roundTrip(t, b)
	fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Hang())
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := b.Wrap(ctx, []byte(plaintext))
	wantError(t, err, backends.Outage)
	equal(t, "is the deadline", errors.Is(err, context.DeadlineExceeded), true)
}

func TestKeyStates(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	slot := roundTrip(t, b)
	for state, cure := range map[fakeaws.KeyState]string{
		fakeaws.Disabled:        "enable the key",
		fakeaws.PendingDeletion: "cancel the key's deletion",
		fakeaws.Deleted:         "check the key's name",
	} {
		fake.SetKeyState(key, state)
		wantError(t, tryWrap(t, b), backends.KeyUnusable, cure)
		wantError(t, tryUnwrap(t, b, slot), backends.KeyUnusable, cure)
	}
	fake.SetKeyState(key, fakeaws.Enabled)
	unwrap(t, b, slot)
}

func TestExternalKeyStoreFailuresAreOutages(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	slot := roundTrip(t, b)
	direct := backends.Stored{Ciphertext: append([]byte("1"), slot.Ciphertext...)}
	for because, throttled := range map[string]bool{
		"because the external key store proxy did not respond in time.":        false,
		"because the external key store proxy denied access to the operation.": false,
		"because the external key is pending activation.":                      false,
		"to the external key store proxy due to a very high request rate.":     true,
	} {
		fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ExternalKeyStore(because))
		_, directErr := b.(backends.LegacyReader).UnwrapLegacy(t.Context(), direct)
		for _, err := range []error{tryWrap(t, b), tryUnwrap(t, b, slot), directErr} {
			equal(t, "throttled "+because, wantError(t, err, backends.Outage, because[:20]).Throttled, throttled)
		}
	}
}

func TestClockSkewIsAnOutageThatHeals(t *testing.T) {
	for _, offset := range []time.Duration{20 * time.Minute, -20 * time.Minute} {
		fake, key := start(t)
		fake.SetClockOffset(offset)
		b := open(t, awskms.Config{Key: key.ARN, AssumeRole: fakeaws.RoleARN("kms"), AllowedRoles: []string{"kms"}})
		wantError(t, tryWrap(t, b), backends.Outage, "kms:Encrypt", "clock")
		roundTrip(t, b)
	}
}

func TestEchoedTokenIsWithheld(t *testing.T) {
	fake, key := start(t)
	c := fake.IssueCredentials("kms")
	setenv(t, c.Env()...)
	fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ErrorCode(400, "InvalidSignatureException",
		"No match for "+c.SessionToken+".\nThe Canonical String should have been\n"+plaintext))
	wantError(t, tryWrap(t, open(t, awskms.Config{Key: key.ARN})), backends.Denied, "No match for [token]")
}

func TestPlaintextSize(t *testing.T) {
	fake, key := start(t)
	b := open(t, awskms.Config{Key: key.ARN})
	for _, bad := range [][]byte{nil, {}, make([]byte, 4097)} {
		_, err := b.Wrap(t.Context(), bad)
		wantError(t, err, backends.BadRequest, "4096")
	}
	equal(t, "calls", fake.Calls(fakeaws.Encrypt, fakeaws.AnyRegion), 0)
	_, err := b.Wrap(t.Context(), make([]byte, 4096))
	must(t, err)
}
