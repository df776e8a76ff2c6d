// Package fail makes each sort of [backends.Error]. A cause is in our own words, and a cure may be "".
package fail

import (
	"errors"

	"github.com/kmsgateway/kms-gateway/backends"
)

// During is the outage that err made of an action.
func During(action string, err error, cure string) *backends.Error {
	return &backends.Error{Action: action, Err: err, Cure: cure}
}

// Outage may pass by itself.
func Outage(cause, cure string) *backends.Error {
	return &backends.Error{Err: errors.New(cause), Cure: cure}
}

// Throttled is an outage that calls for slower retries.
func Throttled(cause, cure string) *backends.Error {
	return &backends.Error{Throttled: true, Err: errors.New(cause), Cure: cure}
}

// ClockSkew is an outage that is due to a wrong clock.
func ClockSkew(cause, cure string) *backends.Error {
	return &backends.Error{ClockSkew: true, Err: errors.New(cause), Cure: cure}
}

// BadRequest concerns one call's input.
func BadRequest(cause, cure string) *backends.Error {
	return &backends.Error{Kind: backends.BadRequest, Err: errors.New(cause), Cure: cure}
}

// Denied is a refusal of a permission.
func Denied(cause, cure string) *backends.Error {
	return &backends.Error{Kind: backends.Denied, Err: errors.New(cause), Cure: cure}
}

// BadCredentials is a refusal of the credentials themselves.
func BadCredentials(cause, cure string) *backends.Error {
	return &backends.Error{Kind: backends.Denied, BadCredentials: true, Err: errors.New(cause), Cure: cure}
}

// KeyUnusable is of a key that exists.
func KeyUnusable(cause, cure string) *backends.Error {
	return &backends.Error{Kind: backends.KeyUnusable, Err: errors.New(cause), Cure: cure}
}

// KeyMissing is of a key that does not exist.
func KeyMissing(cause, cure string) *backends.Error {
	return &backends.Error{Kind: backends.KeyUnusable, Missing: true, Err: errors.New(cause), Cure: cure}
}

// UnlessBadRequest returns err, or nil for a bad request: a service looks at junk only once rights and key have passed.
func UnlessBadRequest(err error) error {
	if err != nil && backends.AsError(err).Kind == backends.BadRequest {
		return nil
	}
	return err
}
