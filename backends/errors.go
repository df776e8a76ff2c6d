package backends

import (
	"errors"
	"strings"
)

// Kind sorts a failure by what the gateway should do about it.
type Kind int

const (
	// Outage may pass by itself: it is retried, counted by the breaker and
	// failed over. Any failure that is not understood is an outage.
	Outage Kind = iota
	// BadRequest concerns one call's input and says nothing about health.
	BadRequest
	// Denied means that the credentials, or their permissions, were refused.
	Denied
	// KeyUnusable means that the key is disabled, being deleted or missing.
	KeyUnusable
)

// String returns the name used in logs and metric labels.
func (k Kind) String() string {
	switch k {
	case BadRequest:
		return "bad_request"
	case Denied:
		return "denied"
	case KeyUnusable:
		return "key_unusable"
	default:
		return "outage"
	}
}

// Error is a sorted failure. Only Kind and Err are required.
type Error struct {
	Kind Kind
	// Throttled marks an outage that calls for slower retries.
	Throttled bool
	// ClockSkew marks an outage that is due to a wrong clock.
	ClockSkew bool
	// BadCredentials marks a denial of the credentials themselves, rather than
	// of their permissions.
	BadCredentials bool
	// RisksLockout marks a denial whose repetition would shut other clients out
	// too. It locks a keyring but ends no process, since each new one would try again.
	RisksLockout bool
	// Retired marks a bad request for data under a version that the key's owner
	// has withdrawn. That revokes the data's key; the key itself still works.
	Retired bool
	// StillUnwraps marks a refusal of Wrap alone, as by a key that has expired.
	// It is no revocation, so reads go on.
	StillUnwraps bool
	// Missing marks an unusable key that does not exist.
	Missing bool
	// Code is the vendor's error code.
	Code string
	// Action is what was attempted, in the vendor's permission vocabulary.
	Action    string
	Key       string
	Principal string
	// Cure is the likely remedy, phrased as an instruction.
	Cure string
	Err  error
}

// Error joins the fields that are set into one sentence.
func (e *Error) Error() string {
	var b strings.Builder
	add := func(before, field, after string) {
		if field != "" {
			b.WriteString(before + field + after)
		}
	}
	if e.Action != "" {
		b.WriteString(e.Action)
		add(" on ", e.Key, "")
		add(" as ", e.Principal, "")
		b.WriteString(": ")
	}
	add("", e.Code, ": ")
	if e.Err != nil {
		b.WriteString(strings.TrimSuffix(e.Err.Error(), "."))
	}
	add("; ", e.Cure, "")
	return b.String()
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// MayStillUnwrap reports whether a key that met this error in Wrap may yet be fit to unwrap.
func (e *Error) MayStillUnwrap() bool {
	return e.StillUnwraps || e.Kind == BadRequest || (e.Kind == Denied && !e.BadCredentials)
}

// Reason says why a key fails in a word that programs may rely on, whatever the vendor. The list is fixed.
func (e *Error) Reason() string {
	switch {
	case e.Kind == Denied, e.BadCredentials:
		return "access_denied"
	case e.Kind == KeyUnusable && e.Missing:
		return "key_not_found"
	case e.Kind != Outage:
		return "key_disabled"
	case e.Throttled:
		return "throttled"
	default:
		return "unreachable"
	}
}

// AsError returns the first [*Error] in the chain of a non-nil err, or else an
// outage that wraps it.
func AsError(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	return &Error{Kind: Outage, Err: err}
}
