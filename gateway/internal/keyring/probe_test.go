package keyring

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
)

func TestFreshCredentialsHealADenial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		var fresh atomic.Bool
		b.Set(func(ctx context.Context, operation string) error {
			if operation == "refresh" || fresh.Load() {
				fresh.Store(true)
				return nil
			}
			return denial()(ctx, operation)
		})
		advance(31 * time.Second)
		n.wantPhase(Serving)
		if b.Refreshes.Load() != 1 {
			t.Fatalf("%d refreshes", b.Refreshes.Load())
		}
	})
}

func TestADenialNeedsFreshCredentialsToCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		b.Set(func(ctx context.Context, operation string) error {
			if operation == "refresh" {
				return &backends.Error{Err: errors.New("source unreachable")}
			}
			return denial()(ctx, operation)
		})
		advance(2 * time.Minute)
		n.wantPhase(Cached)
		if locked, exit := n.Denial(0); locked || exit != nil {
			t.Fatalf("locked %v, exit %v", locked, exit)
		}
	})
}

func TestProbePace(t *testing.T) {
	for name, c := range map[string]struct {
		fault  fakebackend.Fault
		settle time.Duration
		want   int64
	}{
		"healthy":             {nil, time.Minute, 2},
		"failing":             {outage(), time.Minute, 60},
		"throttled":           {fakebackend.Throttle, time.Minute, 20},
		"failing for minutes": {outage(), 10 * time.Minute, 20},
	} {
		synctest.Test(t, func(t *testing.T) {
			b := fakes("a")[0]
			start(t, over(b))
			b.Set(c.fault)
			advance(c.settle)
			before := b.Wraps.Load()
			advance(time.Minute)
			if got := b.Wraps.Load() - before; got != c.want {
				t.Errorf("%s: %d probes a minute, want %d", name, got, c.want)
			}
		})
	}
}

func TestMakingTheKEKIsTheFirstProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		start(t, over(b)).wantPhase(Serving)
		if b.Wraps.Load() != 1 || b.Unwraps.Load() != 1 {
			t.Errorf("%d wraps and %d unwraps", b.Wraps.Load(), b.Unwraps.Load())
		}
	})
}

func TestAProbeComparesThePlaintext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		b.Lie.Store(true)
		advance(time.Minute)
		n.wantPhase(Cached)
		if n.slotsLost.Load() != 0 {
			t.Error("a backend that does not work lost its slot")
		}
	})
}

func TestReplicas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home := fakes("a")[0]
		replica := fakebackend.New(home.Key)
		home.Others = []backends.Backend{replica}
		n := start(t, direct(home))
		given := func(homeFault, replicaFault fakebackend.Fault, want Phase) {
			t.Helper()
			home.Set(homeFault)
			replica.Set(replicaFault)
			advance(time.Minute)
			n.wantPhase(want)
		}
		given(fakebackend.Hang, nil, Serving)
		began := time.Now()
		n.mustRead(n.write())
		if took := time.Since(began); took != 0 {
			t.Errorf("calls through the replica took %v", took)
		}
		start(t, over(home)).wantPhase(Serving)
		given(nil, denial(), Serving)
		if n.Report().Backends[1].Problem == nil {
			t.Error("the replica's denial is not shown")
		}
		given(denial(), nil, Locked)
	})
}

func TestEachRoutineProbeNoticesARevocation(t *testing.T) {
	for _, operation := range []string{"wrap", "unwrap"} {
		for probes := range 4 {
			synctest.Test(t, func(t *testing.T) {
				b := fakes("a")[0]
				n := start(t, over(b))
				advance(time.Duration(probes) * 30 * time.Second)
				b.Set(fakebackend.Only(operation, denial()))
				advance(30 * time.Second)
				n.wantPhase(Locked)
				advance(15 * time.Second)
				if _, exit := n.Denial(15 * time.Second); exit == nil {
					t.Errorf("no exit 45 s after %s was denied", operation)
				}
			})
		}
	}
}

func TestKeyringsThatStartTogetherProbeApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		for range 256 {
			launch(t, over(b))
		}
		advance(time.Minute)
		for range 30 {
			before := b.Wraps.Load()
			advance(time.Second)
			if probes := b.Wraps.Load() - before; probes > 40 {
				t.Fatalf("%d probes in one second", probes)
			}
		}
	})
}
