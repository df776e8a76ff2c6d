package fakebackend

import (
	"context"
	"errors"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/share"
)

// Fault runs before each call, whose operation is "wrap", "unwrap" or
// "refresh". Its error, if any, is the call's.
type Fault func(ctx context.Context, operation string) error

// Hang blocks every call until its context is done.
func Hang(ctx context.Context, _ string) error {
	<-ctx.Done()
	return &backends.Error{Err: ctx.Err()}
}

// Fail fails every wrap and unwrap with an error of that kind.
func Fail(kind backends.Kind) Fault {
	return func(_ context.Context, operation string) error {
		if operation == "refresh" {
			return nil
		}
		cause := errors.New("injected " + kind.String())
		return &backends.Error{Kind: kind, Action: operation, Principal: "tester", Err: cause}
	}
}

// Throttle fails every call as a key service does past its quota.
func Throttle(context.Context, string) error {
	return &backends.Error{Throttled: true, Err: errors.New("injected throttling")}
}

// Expired fails every wrap, as a key does that still unwraps.
func Expired(_ context.Context, operation string) error {
	if operation != "wrap" {
		return nil
	}
	return &backends.Error{Kind: backends.KeyUnusable, StillUnwraps: true, Err: errors.New("injected expiry")}
}

// Slow delays every call, which then meets fault, if that is not nil.
func Slow(delay time.Duration, fault Fault) Fault {
	return func(ctx context.Context, operation string) error {
		switch {
		case !pause.For(ctx, delay):
			return &backends.Error{Err: ctx.Err()}
		case fault == nil:
			return nil
		}
		return fault(ctx, operation)
	}
}

// Share has a random share of calls meet fault.
func Share(part float64, seed uint64, fault Fault) Fault {
	calls := share.Of(part, seed)
	return func(ctx context.Context, operation string) error {
		if !calls.Picks() {
			return nil
		}
		return fault(ctx, operation)
	}
}

// Only has the calls of one operation meet fault.
func Only(operation string, fault Fault) Fault {
	return func(ctx context.Context, called string) error {
		if called != operation {
			return nil
		}
		return fault(ctx, called)
	}
}
