package keyring

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
)

// These tests are about passing trouble, which is neither an outage nor a revocation.

func inBothFormats(t *testing.T, test func(t *testing.T, format func(*fakebackend.Backend) Config)) {
	for name, format := range map[string]func(*fakebackend.Backend) Config{
		"direct": direct, "envelope": func(b *fakebackend.Backend) Config { return over(b) },
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, format) }) })
	}
}

// writeApart returns count values that share no KEK.
func writeApart(t *testing.T, count int, cfg Config) (all []backends.Stored) {
	for range count {
		writer := start(t, cfg)
		all = append(all, writer.write())
		writer.stop()
	}
	return all
}

// readAll reads at once, and returns how many reads failed.
func (n *node) readAll(all []backends.Stored) (failed int) {
	var wg sync.WaitGroup
	errs := make([]error, len(all))
	for i, stored := range all {
		wg.Go(func() { errs[i] = n.read(stored) })
	}
	wg.Wait()
	for _, err := range errs {
		if err != nil {
			failed++
		}
	}
	return failed
}

// wantEverySlot writes for a while, and demands all slots of each write that succeeds.
func (n *node) wantEverySlot(period time.Duration, slots string) {
	n.t.Helper()
	end := time.Now().Add(period)
	for time.Now().Before(end) {
		advance(20 * time.Millisecond)
		if stored, err := n.tryWrite(false); err == nil && !strings.HasPrefix(stored.KeyID, slots) {
			n.t.Fatalf("wrote under %s", stored.KeyID)
		}
	}
}

func TestDeadDataCostsOnlyItself(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format func(*fakebackend.Backend) Config) {
		b := fakes("a")[0]
		dead := writeApart(t, 1500, format(b))
		b.Key.Recreate()
		good := writeApart(t, 100, format(b))
		n := start(t, format(b))
		b.Set(fakebackend.Slow(20*time.Millisecond, nil))
		if failed := n.readAll(append(dead, good...)); failed != len(dead) {
			t.Errorf("%d reads failed, want %d", failed, len(dead))
		}
		n.wantPhase(Serving)
	})
}

func TestARefusalIsRememberedBriefly(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format func(*fakebackend.Backend) Config) {
		b := fakes("a")[0]
		dead := writeApart(t, 1, format(b))[0]
		b.Key.Recreate()
		n := start(t, format(b))
		asks := func() bool {
			advance(time.Millisecond)
			before := b.Unwraps.Load()
			if err := n.read(dead); backends.AsError(err).Kind != backends.BadRequest {
				t.Fatal(err)
			}
			return b.Unwraps.Load() > before
		}
		if !asks() || asks() {
			t.Error("want one call for two reads")
		}
		advance(refusalMemory)
		if !asks() {
			t.Error("the refusal is remembered for too long")
		}
		n.mustReload(format(b))
		if !asks() {
			t.Error("the refusal outlived a reload")
		}
	})
}

func TestHalfOfCallsAreThrottled(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format func(*fakebackend.Backend) Config) {
		b := fakes("a")[0]
		stored := writeApart(t, 800, format(b))
		b.Set(fakebackend.Share(0.5, 1, fakebackend.Throttle))
		n := start(t, format(b))
		if failed := n.readAll(stored); failed > 5 {
			t.Errorf("%d of 800 reads failed", failed)
		}
		for range 600 {
			advance(time.Second)
			n.wantPhase(Serving)
		}
	})
}

func TestAStartWhileNineCallsInTenAreThrottled(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format func(*fakebackend.Backend) Config) {
		for seed := range uint64(20) {
			b := fakes("a")[0]
			b.Set(fakebackend.Share(0.9, seed, fakebackend.Throttle))
			n, began := launch(t, format(b)), time.Now()
			for n.Report().GetPhase() != string(Serving) && time.Since(began) < 3*time.Minute {
				advance(time.Second)
			}
			n.wantPhase(Serving)
			n.stop()
		}
	})
}

func TestRepliesNearTheDeadline(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format func(*fakebackend.Backend) Config) {
		b := fakes("a")[0]
		stored := writeApart(t, 40, format(b))
		b.Set(fakebackend.Slow(2500*time.Millisecond, nil))
		n := launch(t, format(b))
		if failed := n.readAll(stored[:20]); failed > 0 {
			t.Errorf("%d reads failed at the start", failed)
		}
		synctest.Wait() // The first probe has its answer at this very time.
		for _, s := range stored[20:] {
			n.mustRead(s, n.write())
			n.wantPhase(Serving)
		}
	})
}

func TestDirectWritesFromTheStartThroughASlowBackend(t *testing.T) {
	for _, latency := range []time.Duration{1500 * time.Millisecond, 2500 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			b := fakes("a")[0]
			b.Set(fakebackend.Slow(latency, nil))
			launch(t, direct(b)).write()
		})
	}
}

func TestTheCauseComesBeforeTheDeadline(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format func(*fakebackend.Backend) Config) {
		b := fakes("a")[0]
		stored := writeApart(t, 2, format(b))
		n := start(t, format(b))
		b.Set(func(ctx context.Context, _ string) error {
			<-ctx.Done()
			return &backends.Error{Action: "acquire credentials", Err: ctx.Err()}
		})
		for i, reader := range []*node{n, launch(t, format(b))} {
			began := time.Now()
			err := reader.read(stored[i])
			if left := apiTimeout - time.Since(began); left < 150*time.Millisecond {
				t.Errorf("only %v were left", left)
			}
			wantWords(t, err, "acquire credentials")
		}
	})
}

func TestALateCallerOutlastsTheCallThatItJoined(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		stored, n := writeApart(t, 1, over(b))[0], start(t, over(b))
		b.Set(fakebackend.Hang)
		go func() { _ = n.read(stored) }()
		advance(2500 * time.Millisecond)
		b.Set(nil)
		n.mustRead(stored)
	})
}

func TestASlowStandbyHoldsASlotFromTheFirstWrite(t *testing.T) {
	for _, latency := range []time.Duration{700 * time.Millisecond, 1900 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			all := fakes("a", "b")
			all[1].Set(fakebackend.Slow(latency, nil))
			n := launch(t, over(all...))
			n.wantEverySlot(8*time.Second, "slots2")
			n.wantPhase(Serving)
		})
	}
}

func TestNoWriteLacksASlotAfterADenialIsLifted(t *testing.T) {
	for seed := range uint64(12) {
		synctest.Test(t, func(t *testing.T) {
			all := fakes("a", "b")
			cfg := over(all...)
			cfg.Members[0].OnAccessDenied = []policy.OnDenied{policy.Wait, policy.Failover}[seed%2]
			cfg.ProbeInterval = time.Second
			deny := func(share float64) {
				for i, b := range all {
					latency := time.Duration(1+40*i) * time.Millisecond
					b.Set(fakebackend.Slow(latency, fakebackend.Share(share, 2*seed+uint64(i), denial())))
				}
			}
			// A keyring that has never had a KEK is as after exit 77.
			if seed%4 == 0 {
				deny(1)
			}
			n := start(t, cfg)
			deny(1)
			advance(20 * time.Second)
			gradually := []float64{0.6, 0.4, 0.2}
			if seed >= 8 {
				gradually = nil
			}
			for _, share := range append(gradually, 0) {
				deny(share)
				n.wantEverySlot(2*time.Second, "slots2")
			}
			n.wantPhase(Serving)
		})
	}
}

func TestARevokedPrimaryThatIsSlowToSaySo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		stored := writeApart(t, 1, over(all...))[0]
		all[0].Set(fakebackend.Slow(1900*time.Millisecond, denial()))
		n := launch(t, over(all...))
		for range 40 {
			go func() {
				if _, err := n.tryWrite(false); err == nil || n.read(stored) == nil {
					t.Error("a call was served before the verdict")
				}
			}()
			advance(250 * time.Millisecond)
		}
		n.wantPhase(Locked)
	})
}

func TestAShareOfDenialsLosesNoSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		key := fakebackend.NewKey("a")
		var nodes []*node
		var links []*fakebackend.Backend
		for range 8 {
			cfg := over(fakebackend.New(key))
			cfg.Members[0].OnAccessDenied, cfg.ProbeInterval = policy.Wait, time.Second
			nodes, links = append(nodes, start(t, cfg)), append(links, cfg.Members[0].Backend.(*fakebackend.Backend))
		}
		id := nodes[0].keyID()
		for i, b := range links {
			b.Set(fakebackend.Only("unwrap", fakebackend.Share(0.5, uint64(i), denial())))
			time.AfterFunc(30*time.Second, func() { b.Set(nil) })
		}
		advance(35 * time.Second)
		for i, n := range nodes {
			if n.keyID() != id || n.slotsLost.Load() != 0 {
				t.Errorf("node %d: %d slots lost, %+v", i, n.slotsLost.Load(), n.Report())
			}
		}
		// A former KEK that was refused twice is tried again within as long as the denials lasted.
		advance(30 * time.Second)
		for _, n := range nodes {
			n.wantAllReadable()
		}
	})
}

func TestRaisingTheGenerationEndsInOneKeyID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		cfg := over(b)
		witness := start(t, cfg)
		b.Key.Recreate()
		advance(time.Minute)
		newcomer := start(t, cfg)
		if witness.keyID() == newcomer.keyID() {
			t.Fatal("the loss did not change key_id")
		}
		cfg.Generation++
		witness.mustReload(cfg)
		newcomer.mustReload(cfg)
		if witness.keyID() != newcomer.keyID() {
			t.Errorf("%s and %s", witness.keyID(), newcomer.keyID())
		}
	})
}

// brokenSlot fails with an outage for one ciphertext, as an external key store may.
type brokenSlot struct {
	*fakebackend.Backend
	mu     sync.Mutex
	broken string
}

func (b *brokenSlot) set(ciphertext []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.broken = string(ciphertext)
}

func (b *brokenSlot) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if string(wrapped.Ciphertext) == b.broken {
		return backends.Unwrapped{}, outage()(ctx, "unwrap")
	}
	return b.Backend.Unwrap(ctx, wrapped)
}

func TestAnOutageOfOneSlotIsNotOneOfItsBackend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &brokenSlot{Backend: fakes("a")[0]}
		cfg := over(b.Backend)
		cfg.Members[0].Backend = b
		n := start(t, cfg)
		b.set(n.kek().header.Slots[0].Ciphertext)
		advance(5 * time.Minute)
		n.wantPhase(Serving)
		n.wantAllReadable()
	})
}

func TestAChangeOfKeySaysWhatItWaitsFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		n := start(t, over(all...))
		all[1].Set(outage())
		all[0].Key.Rotate()
		advance(time.Minute)
		want := "a new KEK is due, since the key of backend a changed; it waits for backend b"
		if got := n.Report().GetPending(); got != want {
			t.Errorf("pending: %q", got)
		}
		all[1].Set(nil)
		advance(2 * time.Second)
		if got := n.Report().GetPending(); got != "" {
			t.Errorf("still pending: %q", got)
		}
	})
}

func TestADecryptOnlyBackendThatHangsMovesDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("old", "new")
		stored := writeApart(t, 10, over(all...))
		cfg := over(all...)
		cfg.Members[0].DecryptOnly = true
		n := start(t, cfg)
		all[0].Set(fakebackend.Hang)
		began := time.Now()
		n.mustRead(stored...)
		if took := time.Since(began); took != 200*time.Millisecond {
			t.Errorf("10 reads took %v, want one hedge delay", took)
		}
	})
}
