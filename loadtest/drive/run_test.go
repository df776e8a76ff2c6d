package drive

import (
	"bytes"
	"context"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// stub echoes, after a delay for each Encrypt. It spoils every flip'th Decrypt.
type stub struct {
	delay              func(call int64) time.Duration
	flip               int64
	encrypts, decrypts atomic.Int64
}

func (s *stub) Encrypt(ctx context.Context, plaintext []byte) (Sealed, error) {
	select {
	case <-time.After(s.delay(s.encrypts.Add(1))):
		return Sealed{Ciphertext: bytes.Clone(plaintext)}, nil
	case <-ctx.Done():
		return Sealed{}, ctx.Err()
	}
}

func (s *stub) Decrypt(_ context.Context, sealed Sealed) ([]byte, error) {
	if s.flip > 0 && s.decrypts.Add(1)%s.flip == 0 {
		sealed.Ciphertext[0] ^= 1
	}
	return sealed.Ciphertext, nil
}

func always(d time.Duration) func(int64) time.Duration { return func(int64) time.Duration { return d } }

func TestWrongPlaintextIsCaught(t *testing.T) {
	r := Run(t.Context(), &stub{delay: always(0), flip: 10}, Load{Callers: 4, Pairs: 100, Size: 32, Timeout: time.Hour})
	if r.Pairs != 100 || r.Wrong != 10 || r.Failed != 10 || r.FirstError != ErrWrongPlaintext.Error() {
		t.Errorf("got %+v, want 10 wrong of 100", r)
	}
}

func TestOpenLoopCountsQueueing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stallOnce := func(call int64) time.Duration { return map[int64]time.Duration{1: time.Second}[call] }
		load := Load{Callers: 1, Pairs: 100, Size: 32, Timeout: time.Hour}
		if r := Run(t.Context(), &stub{delay: stallOnce}, load); r.P99 != 0 || r.Max != time.Second {
			t.Errorf("closed loop: got %+v, want one slow pair", r)
		}
		// All 100 fall due during the stall, and wait from 1 s down to 10 ms.
		load.Rate, load.Pairs, load.Duration = 100, 0, time.Second
		r := Run(t.Context(), &stub{delay: stallOnce}, load)
		if r.Pairs != 100 || r.P50.Round(time.Millisecond) != 500*time.Millisecond ||
			r.P99.Round(time.Millisecond) != 990*time.Millisecond {
			t.Errorf("open loop: got %+v, want 100 pairs, p50 500ms and p99 990ms", r)
		}
	})
}

func TestTimeoutsCountAndInterruptionsDoNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 7*time.Second)
		defer cancel()
		var shown int64
		r := Run(ctx, &stub{delay: always(time.Hour)}, Load{
			Callers: 1, Duration: time.Hour, Size: 1, Timeout: 2500 * time.Millisecond,
			Progress: func(_ time.Duration, _, failed int64) { shown = failed },
		})
		if r.Pairs != 2 || r.Failed != 2 || r.P50 != 2500*time.Millisecond || r.PerSecond != 0 || shown != 2 {
			t.Errorf("got %+v and progress of %d, want two timeouts", r, shown)
		}
	})
}

func TestCombine(t *testing.T) {
	got := Combine([]Result{{Pairs: 1, P50: 90, Max: 90}, {Pairs: 2, P50: 1, Wrong: 1}, {Pairs: 3, P50: 2}})
	if want := (Result{Pairs: 6, P50: 2, Max: 90, Wrong: 1}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestCheckRefusesBadLoads(t *testing.T) {
	good := Load{Callers: 1, Duration: 1, Size: 1, Timeout: 1}
	if err := good.Check(); err != nil {
		t.Fatal(err)
	}
	for _, spoil := range []func(*Load){
		func(l *Load) { l.Callers = 0 }, func(l *Load) { l.Rate = -1 }, func(l *Load) { l.Rate = math.NaN() },
		func(l *Load) { l.Duration = 0 }, func(l *Load) { l.Size = 0 }, func(l *Load) { l.Timeout = 0 },
	} {
		bad := good
		spoil(&bad)
		if bad.Check() == nil {
			t.Errorf("accepted %#v", bad)
		}
	}
}
