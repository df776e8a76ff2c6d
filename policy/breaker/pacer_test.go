package breaker_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// quota is a key service's token bucket, which several clients share.
func quota(perSecond int) fakebackend.Fault {
	bucket := rate.NewLimiter(rate.Limit(perSecond), perSecond)
	return fakebackend.Slow(5*time.Millisecond, func(ctx context.Context, operation string) error {
		if bucket.Allow() {
			return nil
		}
		return fakebackend.Throttle(ctx, operation)
	})
}

// offer starts calls at a fixed rate for 15 s, and returns how many succeeded.
func offer(perSecond int, call func() error) int {
	var calls sync.WaitGroup
	var served atomic.Int32
	for range 15 * perSecond {
		time.Sleep(time.Second / time.Duration(perSecond))
		calls.Go(func() {
			if call() == nil {
				served.Add(1)
			}
		})
	}
	calls.Wait()
	return int(served.Load())
}

// threeClients has each offer 30 calls a second, and returns their successes and attempts.
func threeClients(service fakebackend.Fault) (served, sent int64) {
	var clients sync.WaitGroup
	var allServed, allSent atomic.Int64
	for range 3 {
		clients.Go(func() {
			fake, b := newBackend(breaker.Options{})
			fake.Set(service)
			allServed.Add(int64(offer(30, func() error {
				_, err := wrap(apiTimeout, b)
				return err
			})))
			allSent.Add(fake.Wraps.Load())
		})
	}
	clients.Wait()
	return allServed.Load(), allSent.Load()
}

func TestAQuotaIsUsedAndNotHammered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		served, sent := threeClients(quota(50))
		t.Logf("%d served, %d sent", served, sent)
		// The usual figure is 1.2 for each; aws-encryption-provider's is 2.5.
		if served < 15*50 || sent > 2*served {
			t.Errorf("%d calls were served for %d sent", served, sent)
		}
		served, sent = threeClients(fakebackend.Throttle)
		if served > 0 || sent > 15*90/2 {
			t.Errorf("with all throttled, %d calls were sent", sent)
		}
	})
}

func TestThrottlingThatNoPaceCuresStarvesNoCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		served, sent := threeClients(fakebackend.Share(0.5, 1, fakebackend.Throttle))
		t.Logf("%d served, %d sent", served, sent)
		// aws-encryption-provider serves two in three.
		if served < 15*90*7/10 {
			t.Errorf("%d calls were served", served)
		}
	})
}

func TestBackgroundWorkStopsAtTheFirstThrottling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{})
		fake.Set(quota(50))
		run := func(ctx context.Context, at backends.Backend) (backends.Wrapped, error) {
			return at.Wrap(ctx, []byte("x"))
		}
		served, began := 0, time.Now()
		for time.Since(began) < time.Minute {
			_, err := breaker.Do(
				breaker.InBackground(t.Context()),
				"wrap",
				breaker.Call[backends.Wrapped]{Backend: b, Run: run},
			)
			if err == nil {
				served++
			} else {
				time.Sleep(10 * time.Millisecond)
			}
		}
		if throttled := fake.Wraps.Load() - int64(served); served < 500 || throttled > 4 {
			t.Errorf("%d were served, and %d throttled", served, throttled)
		}
	})
}
