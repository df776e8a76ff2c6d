package flood

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestAKeyringWhoseBackendHangsLeavesRoomForEachOther(t *testing.T) {
	var budget Budget
	call := newCaller(nil, &budget).Start()
	fill := func(a *Account) (calls int, releases []func()) {
		for {
			resume, release, err := call.Wait(a)
			if err != nil {
				return calls, releases
			}
			resume()
			calls, releases = calls+1, append(releases, release)
		}
	}
	first, releases := fill(new(Account))
	second, _ := fill(new(Account))
	if first < 1024 || second < 200 {
		t.Errorf("the first keyring has room for %d calls, and the second for %d", first, second)
	}
	for _, release := range releases {
		release()
	}
	if third, _ := fill(new(Account)); third < 1024 {
		t.Errorf("after the first has let go, there is room for %d calls", third)
	}
}

// stalled is a request that arrives when it is closed.
type stalled chan struct{}

func (s stalled) Read() (int, error) {
	<-s
	return 1, nil
}

func TestOnlyAConnectionPastItsPartLosesRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var budget Budget
		request := make(stalled)
		receive := func(c *Caller, calls int) chan error {
			errs := make(chan error, calls)
			for range calls {
				call := c.Start()
				go func() {
					defer call.End()
					errs <- call.Receive(request)
				}()
			}
			synctest.Wait()
			return errs
		}
		heavy, light := newCaller(nil, &budget), newCaller(nil, &budget)
		heavyErrs, lightErrs := receive(heavy, 100), receive(light, 100)

		heavy.arrivals.afterRead(&budget.arriving, arrivingShare-200*callCost)
		light.arrivals.afterRead(&budget.arriving, partOfBytes)
		synctest.Wait()
		if len(heavyErrs)+len(lightErrs) != 0 {
			t.Fatal("a call was refused within the share or its part")
		}
		heavy.arrivals.afterRead(&budget.arriving, 1)
		for range 100 - directReads {
			err := <-heavyErrs
			if _, ok := errors.AsType[Exceeded](err); !ok {
				t.Fatalf("past the share, a call gave %v", err)
			}
		}
		close(request)
		for range 100 {
			testbed.Must(t, <-lightErrs)
		}
		synctest.Wait()
		if left := budget.arriving.Load() + budget.running.Load(); left != 0 {
			t.Errorf("%d bytes are still charged", left)
		}
	})
}

func TestAReaderWaitsOnlyWhileTheBudgetIsShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCaller(nil, new(Budget))
		var calls []Call
		wantWait := func(starts int, want time.Duration) {
			t.Helper()
			began := time.Now()
			for range starts {
				calls = append(calls, c.Start())
			}
			if time.Since(began) != want {
				t.Fatalf("%d calls waited %v, want %v", starts, time.Since(began), want)
			}
		}
		wantWait(calmShare/callCost+1, 0)
		wantWait(1, paceLimit)
		ending := slices.Clone(calls)
		time.AfterFunc(time.Millisecond, func() {
			for _, call := range ending {
				call.End()
			}
		})
		wantWait(1, time.Millisecond)
	})
}
