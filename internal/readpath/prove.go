package readpath

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// ProbeText returns a plaintext for a round trip that no one keeps.
func ProbeText() []byte { return []byte("kms-gateway probe " + rand.Text()) }

// Wrap wraps plaintext at one location, past its breaker. plaintext must not be
// wiped, since an overdue attempt may still be sending it.
func Wrap(ctx context.Context, l *breaker.Location, plaintext []byte) (backends.Wrapped, error) {
	return breaker.Probe(ctx, l, "wrap", func(ctx context.Context, at backends.Backend) (backends.Wrapped, error) {
		return at.Wrap(ctx, plaintext)
	})
}

// Prove shows that the result of Wrap opens, and returns it with its key's version.
func Prove(
	ctx context.Context, l *breaker.Location, wrapped backends.Wrapped, plaintext []byte,
) (backends.Wrapped, error) {
	if l.Backend().Info().WrapOnly {
		return wrapped, nil
	}
	version, err := breaker.Probe(ctx, l, "unwrap", func(ctx context.Context, at backends.Backend) (string, error) {
		out, err := at.Unwrap(ctx, wrapped)
		defer clear(out.Plaintext)
		if err == nil && subtle.ConstantTimeCompare(out.Plaintext, plaintext) != 1 {
			err = badRequest(errors.New("the backend opened something other than what it encrypted"))
		}
		return out.Version, err
	})
	proven := wrapped
	if version != "" {
		proven.Key.Version = version
	}
	if err == nil && !l.Backend().Holds(proven.Key) {
		err = badRequest(fmt.Errorf("it answered for key %q, which its configuration does not cover", proven.Key.Name))
	}
	return proven, err
}

// RoundTrip is Wrap and Prove at the backend's home or, while that is in an outage, at a replica.
func (r Reader) RoundTrip(ctx context.Context, plaintext []byte) (wrapped backends.Wrapped, err error) {
	for _, l := range r.Locations() {
		wrapped, err = Wrap(ctx, l, plaintext)
		if err == nil {
			wrapped, err = Prove(ctx, l, wrapped, plaintext)
		}
		if err == nil || backends.AsError(err).Kind != backends.Outage {
			break
		}
	}
	return wrapped, err
}

// ErrUntold is from CheckUnwrap, for a backend that has no harmless question to ask.
var ErrUntold = errors.New("its service cannot be asked about a key without data under it")

// CheckUnwrap asks the service whether a backend that is not meant to write may unwrap.
func (r Reader) CheckUnwrap(ctx context.Context) error {
	home := r.Locations()[0]
	if checker, ok := r.home().(backends.UnwrapChecker); ok {
		_, err := breaker.Probe(ctx, home, "unwrap", func(ctx context.Context, _ backends.Backend) (bool, error) {
			return true, checker.CheckUnwrap(ctx)
		})
		return err
	}
	plaintext := ProbeText()
	wrapped, err := Wrap(ctx, home, plaintext)
	if err == nil {
		_, err = Prove(ctx, home, wrapped, plaintext)
		return err
	}
	// The right to wrap may be all that it lacks.
	if backends.AsError(err).MayStillUnwrap() {
		return fmt.Errorf("%w: %v", ErrUntold, err) //nolint:errorlint // It must not pass for a refusal.
	}
	return err
}
