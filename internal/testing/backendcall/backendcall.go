// Package backendcall makes and judges the calls that the tests of several backends have in common.
package backendcall

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// Plaintext is what every call wraps.
const Plaintext = "a key to keep secret"

// Wrap fails the test unless b wraps.
func Wrap(t *testing.T, b backends.Backend) backends.Wrapped {
	t.Helper()
	wrapped, err := b.Wrap(t.Context(), []byte(Plaintext))
	testbed.Must(t, err)
	return wrapped
}

// TryWrap returns the error of a Wrap.
func TryWrap(t *testing.T, b backends.Backend) error {
	_, err := b.Wrap(t.Context(), []byte(Plaintext))
	return err
}

// TryUnwrap returns the error of an Unwrap. A wrong plaintext fails the test, and so does one that comes with an error.
func TryUnwrap(t *testing.T, b backends.Backend, wrapped backends.Wrapped) error {
	t.Helper()
	got, err := b.Unwrap(t.Context(), wrapped)
	if (err == nil && string(got.Plaintext) != Plaintext) || (err != nil && got.Plaintext != nil) {
		t.Errorf("Unwrap returned %q, %v", got.Plaintext, err)
	}
	return err
}

// WantKind demands an error of this kind that has the words.
func WantKind(t *testing.T, err error, kind backends.Kind, words ...string) {
	t.Helper()
	if err == nil || backends.AsError(err).Kind != kind {
		t.Fatalf("got %v, want an error of kind %s", err, kind)
	}
	testbed.Must(t, testbed.Mentions(err.Error(), words...))
}

// WantReason demands the stable word for an error.
func WantReason(t *testing.T, err error, reason string) {
	t.Helper()
	if err == nil || backends.AsError(err).Reason() != reason {
		t.Fatalf("got %v, want the reason %s", err, reason)
	}
}
