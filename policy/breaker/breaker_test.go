package breaker_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// All of these tests run on a simulated clock, so their durations are exact.

const apiTimeout = 3 * time.Second

func newBackend(options breaker.Options) (*fakebackend.Backend, *breaker.Backend) {
	fake := fakebackend.New(fakebackend.NewKey("k"))
	b := breaker.New(fake, options)
	if options.Probed {
		setVerdict(b, nil)
	}
	return fake, b
}

func setVerdict(b *breaker.Backend, result error) {
	b.Locations()[0].SetHealth(policy.Health{}.After(result, time.Now()))
}

func state(b *breaker.Backend) string { return b.Locations()[0].State() }

func wrap(timeout time.Duration, among ...*breaker.Backend) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	run := func(ctx context.Context, b backends.Backend) (backends.Wrapped, error) {
		return b.Wrap(ctx, []byte("x"))
	}
	var calls []breaker.Call[backends.Wrapped]
	for _, b := range among {
		calls = append(calls, breaker.Call[backends.Wrapped]{Backend: b, Run: run})
	}
	start := time.Now()
	_, err := breaker.Do(ctx, "wrap", calls...)
	return time.Since(start), err
}

// burst makes n calls at once, and returns how many succeeded.
func burst(n int, b *breaker.Backend) int {
	var wg sync.WaitGroup
	var served atomic.Int32
	for range n {
		wg.Go(func() {
			if _, err := wrap(apiTimeout, b); err == nil {
				served.Add(1)
			}
		})
	}
	wg.Wait()
	return int(served.Load())
}

func TestOnlyOutagesAreRetriedAndTripTheBreaker(t *testing.T) {
	for kind, attempts := range map[backends.Kind]int64{
		backends.Outage: 3, backends.BadRequest: 1, backends.Denied: 1, backends.KeyUnusable: 1,
	} {
		synctest.Test(t, func(t *testing.T) {
			fake, b := newBackend(breaker.Options{})
			fake.Set(fakebackend.Fail(kind))
			if _, err := wrap(apiTimeout, b); backends.AsError(err).Kind != kind || fake.Wraps.Load() != attempts {
				t.Errorf("%v: %d attempts and %v, want %d attempts", kind, fake.Wraps.Load(), err, attempts)
			}
			burst(10, b)
			if open := state(b) == "open"; open != (kind == backends.Outage) {
				t.Errorf("%v: breaker open is %v", kind, open)
			}
		})
	}
}

func TestErrorsAboutSomeDataOpenNoBreakerWhileProbesPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requested atomic.Bool
		fake, b := newBackend(breaker.Options{
			Probed:     true,
			NeedsProbe: func(*breaker.Location) { requested.Store(true) },
		})
		fake.Set(fakebackend.Fail(backends.Outage))
		burst(20, b)
		if state(b) != "closed" || !requested.Load() {
			t.Fatalf("the breaker is %s; a probe was requested: %v", state(b), requested.Load())
		}
		setVerdict(b, errors.New("down"))
		burst(5, b)
		if state(b) != "open" {
			t.Fatalf("once the probe agrees, the breaker is %s", state(b))
		}
	})
}

func TestAHangOpensTheBreakerAndAProbeClosesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{Probed: true})
		fake.Set(fakebackend.Hang)
		if took, err := wrap(apiTimeout, b); err == nil || took != apiTimeout || fake.Wraps.Load() != 2 {
			t.Fatalf("a hung call took %v and %d attempts, and gave %v", took, fake.Wraps.Load(), err)
		}
		burst(4, b)
		if took, err := wrap(apiTimeout, b); took != 0 || !strings.Contains(err.Error(), "breaker is open") {
			t.Fatalf("took %v, %v", took, err)
		}
		fake.Set(nil)
		setVerdict(b, nil)
		if _, err := wrap(apiTimeout, b); err != nil {
			t.Fatalf("after the backend returned: %v", err)
		}
	})
}

func TestImpatientCallersCannotOpenTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{})
		fake.Set(fakebackend.Slow(2500*time.Millisecond, nil))
		for range 20 {
			_, _ = wrap(time.Second, b)
		}
		if state(b) != "closed" {
			t.Fatalf("the breaker is %s", state(b))
		}
	})
}

func TestSlowIsNotDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{})
		fake.Set(fakebackend.Slow(2500*time.Millisecond, nil))
		burst(1, b)
		before := fake.Wraps.Load()
		if served := burst(50, b); served != 50 || state(b) != "closed" {
			t.Errorf("%d of 50 were served, and the breaker is %s", served, state(b))
		}
		if attempts := fake.Wraps.Load() - before; attempts != 50 {
			t.Errorf("%d attempts; a second one could not have answered in time", attempts)
		}
	})
}

func TestAnOverdueAttemptGetsAnotherBesideIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{})
		fake.Set(func(ctx context.Context, operation string) error {
			fake.Set(nil)
			return fakebackend.Hang(ctx, operation)
		})
		if took, err := wrap(apiTimeout, b); err != nil || took != 2*time.Second {
			t.Errorf("took %v, %v", took, err)
		}
	})
}

func TestThrottlingIsNotAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{})
		fake.Set(fakebackend.Share(0.5, 1, fakebackend.Throttle))
		if served := burst(800, b); served < 795 {
			t.Errorf("%d of 800 were served with half throttled", served)
		}

		fake.Set(fakebackend.Throttle)
		time.Sleep(time.Minute)
		before := fake.Wraps.Load()
		burst(800, b)
		if attempts := fake.Wraps.Load() - before; attempts > 800+500 || state(b) != "closed" {
			t.Errorf("with all throttled, 800 calls made %d attempts, and the breaker is %s", attempts, state(b))
		}
		fake.Set(nil)
		if took, err := wrap(apiTimeout, b); err != nil || took > 100*time.Millisecond {
			t.Errorf("after the throttling, a call took %v, %v", took, err)
		}
	})
}

func TestACallThatIsThrottledEndsSoonAfterTheThrottling(t *testing.T) {
	for lasts := 10 * time.Millisecond; lasts < 1200*time.Millisecond; lasts += 70 * time.Millisecond {
		synctest.Test(t, func(t *testing.T) {
			fake, b := newBackend(breaker.Options{})
			burst(1, b)
			fake.Set(fakebackend.Throttle)
			time.AfterFunc(lasts, func() { fake.Set(nil) })
			if took, err := wrap(apiTimeout, b); err != nil || took > lasts+200*time.Millisecond {
				t.Errorf("after %v of throttling, a call took %v, %v", lasts, took, err)
			}
		})
	}
}

func TestTheBudgetBoundsRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{Settings: policy.Settings{RetryTokens: 1, RetryCost: 1}})
		attempts := func() int64 {
			fake.Set(fakebackend.Fail(backends.Outage))
			before := fake.Wraps.Load()
			burst(1, b)
			return fake.Wraps.Load() - before
		}
		first, second := attempts(), attempts()
		fake.Set(nil)
		burst(1, b)
		if third := attempts(); first != 2 || second != 1 || third != 2 {
			t.Fatalf("attempts %d, %d, %d; want 2, 1 with the budget spent, and 2 after a success",
				first, second, third)
		}
	})
}

func TestFailover(t *testing.T) {
	for name, c := range map[string]struct {
		fault fakebackend.Fault
		first time.Duration
	}{
		"hang":      {fakebackend.Hang, 200 * time.Millisecond},
		"outage":    {fakebackend.Fail(backends.Outage), 0},
		"throttled": {fakebackend.Throttle, 0},
		"denied":    {fakebackend.Fail(backends.Denied), 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			primary, a := newBackend(breaker.Options{})
			_, b := newBackend(breaker.Options{})
			primary.Set(c.fault)
			if took, err := wrap(apiTimeout, a, b); err != nil || took != c.first {
				t.Errorf("%s: the first call took %v, %v", name, took, err)
			}
			// No probe runs here, as for a decryptOnly backend.
			if took, err := wrap(apiTimeout, a, b); err != nil || took != 0 {
				t.Errorf("%s: the second call took %v, %v", name, took, err)
			}
		})
	}
}

func TestAnOutageDecidesAMixedFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, a := newBackend(breaker.Options{Name: "a"})
		second, b := newBackend(breaker.Options{Name: "b"})
		first.Set(fakebackend.Fail(backends.BadRequest))
		second.Set(func(context.Context, string) error { return errors.New("unsorted") })
		_, err := wrap(apiTimeout, a, b)
		namesBoth := strings.Contains(err.Error(), "backend a") && strings.Contains(err.Error(), "backend b")
		if backends.AsError(err).Kind != backends.Outage || !namesBoth {
			t.Fatalf("got %v: %v", backends.AsError(err).Kind, err)
		}
	})
}

func TestCallsPastTheLimitWaitTheirTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{})
		fake.Set(fakebackend.Slow(100*time.Millisecond, nil))
		time.AfterFunc(50*time.Millisecond, func() {
			if n := fake.Wraps.Load(); n != 192 {
				t.Errorf("%d calls are in flight", n)
			}
		})
		if served := burst(1600, b); served != 1600 {
			t.Errorf("%d of 1600 were served", served)
		}
	})
}

func TestHealthAndBreakerOutliveNewOptions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake, b := newBackend(breaker.Options{Probed: true})
		fake.Set(fakebackend.Hang)
		burst(5, b)
		setVerdict(b, errors.New("down"))
		b.Configure(breaker.Options{Probed: true, Name: "renamed"})
		if state(b) != "open" || b.Locations()[0].Health().Err == nil {
			t.Errorf("the breaker is %s, and the health %+v", state(b), b.Locations()[0].Health())
		}
		b.Configure(breaker.Options{})
		if state(b) != "closed" || b.Locations()[0].Health().Err != nil {
			t.Error("a verdict outlived the probes that would correct it")
		}
	})
}
