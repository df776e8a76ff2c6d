package pause

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v7"
)

// Retry repeats a tool's call, with growing pauses, while its error is passing and patience
// lasts. It returns the last call's result.
func Retry[T any](
	ctx context.Context, patience time.Duration, passing func(error) bool, call func() (T, error),
) (value T, err error) {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.Multiplier, pauses.MaxInterval = 250*time.Millisecond, 2, 10*time.Second
	value, _ = backoff.Retry(ctx, func() (T, error) {
		value, err = call()
		if err != nil && !passing(err) {
			return value, backoff.Permanent(err)
		}
		return value, err
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(patience))
	return value, err
}
