package keyring

import (
	"os"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// These tests follow a key from writing to gone, and an operator who takes a short cut.

// withOldData returns a host whose keyring writes under all[0], and has data under all[1] alone.
func withOldData(t *testing.T, format policy.Format) (*host, Config, backends.Stored) {
	all, h := fakes("new", "old"), withKeyCache(t)
	former, cfg := over(all[1]), readOnly(over(all...), 1)
	former.Format, cfg.Format = format, format
	stored := h.restart(former).write()
	h.running.mustReload(cfg)
	advance(2 * time.Second)
	return h, cfg, stored
}

func withoutSecond(cfg Config) Config {
	cfg.Members = slices.Delete(slices.Clone(cfg.Members), 1, 2)
	return cfg
}

func forEachFormat(t *testing.T, test func(*testing.T, policy.Format)) {
	for _, format := range []policy.Format{policy.Envelope, policy.Direct} {
		t.Run(string(format), func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, format) }) })
	}
}

func TestTheLifeOfAKey(t *testing.T) {
	forEachFormat(t, func(t *testing.T, format policy.Format) {
		h, cfg, stored := withOldData(t, format)
		old := cfg.Members[1].Backend.(*fakebackend.Backend)
		wantWords(t, h.running.reload(withoutSecond(cfg)), "strands", "fake:old", "decryptOnly", "retired")

		h.running.mustReload(retired(cfg, 1))
		calls := old.Unwraps.Load() + old.Wraps.Load()
		advance(2 * time.Hour)
		n := h.restart(retired(cfg, 1))
		advance(2 * time.Hour)
		n.wantAlarms()
		if more := old.Unwraps.Load() + old.Wraps.Load() - calls; more > 0 || n.Report().GetCachedKeys() > 1 {
			t.Fatalf("the retired backend got %d calls, and %d KEKs are open", more, n.Report().GetCachedKeys())
		}
		wantWords(t, n.reload(withoutSecond(cfg)), "until kube-apiserver has restarted")

		n.restartAPIServer()
		n.mustRead(stored)
		n.wantAlarms(RetiredKeyNeeded)
		wantWords(t, n.reload(withoutSecond(cfg)), "strands")
		n = h.restart(retired(cfg, 1))
		n.restartAPIServer()
		n.wantAlarms(RetiredKeyNeeded)

		n.mustReload(cfg)
		n.mustRead(stored)
		n.mustReload(retired(cfg, 1))
		n.wantAlarms()
		n.restartAPIServer()
		n.mustReload(withoutSecond(cfg))
		h.restart(withoutSecond(cfg)).wantAlarms()
	})
}

func TestAStartThatStrandsOldDataServesAndSaysSo(t *testing.T) {
	forEachFormat(t, func(t *testing.T, format policy.Format) {
		h, cfg, stored := withOldData(t, format)
		for range 2 {
			n := h.restart(withoutSecond(cfg))
			n.mustRead(n.write())
			advance(time.Minute)
			if faults := n.Report().Faults(); len(faults) != 1 {
				t.Fatalf("the faults are %q", faults)
			}
		}
		h.running.mustReload(retired(cfg, 1))
		advance(time.Minute)
		if faults := h.running.Report().Faults(); len(faults) > 0 {
			t.Fatalf("with the backend back, the faults are %q", faults)
		}
		h.running.mustRead(stored)
	})
}

func TestARetiredNamesakeDoesNotCoverForAnotherKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("key", "key", "key")
		stored := writeApart(t, 1, over(all[1]))
		cfg := retired(readOnly(over(all...), 1), 2)
		for i := range cfg.Members {
			cfg.Members[i].Name = strconv.Itoa(i)
		}
		all[1].Key.Rotate()
		stored = append(stored, writeApart(t, 1, over(all[1]))...)
		n := start(t, cfg)
		n.mustRead(stored...)
		wantWords(t, n.reload(withoutSecond(cfg)), "strands")
		n.mustReload(retired(cfg, 1))
		advance(time.Minute)
		n.wantAlarms()
		n.mustRead(stored...)
		n.wantAlarms(RetiredKeyNeeded, RetiredKeyNeeded)
	})
}

func TestAStartThatLosesEveryKeyEnds(t *testing.T) {
	forEachFormat(t, func(t *testing.T, format policy.Format) {
		b, h := fakes("a")[0], withState(t)
		in := func(hash string, b *fakebackend.Backend) Config {
			cfg := over(b)
			cfg.Format, cfg.Hash = format, hash
			return cfg
		}
		stored := h.restart(in("first", b)).write()
		h.stop()
		for _, other := range fakes("b", "a") {
			n := launchWith(t, in("swapped", other), h.Options)
			wantWords(t, <-n.ended, "lost every key", "fake:a", "decryptOnly", h.StateDir)
			if other.Wraps.Load() > 0 {
				t.Error("the other key has wrapped")
			}
		}

		// An outage, a denial, another address and a copied folder prove nothing.
		for i, fault := range []fakebackend.Fault{outage(), denial(), nil} {
			moved := fakebackend.New(b.Key)
			moved.Set(fault)
			h.restart(in(strconv.Itoa(i), moved))
			advance(time.Minute)
		}
		h.running.mustRead(stored)
		clone := withState(t)
		testbed.Must(t, os.CopyFS(clone.StateDir, os.DirFS(h.StateDir)))
		clone.restart(in("swapped", fakes("b")[0])).write()
	})
}

func TestWhatAnEarlierReleaseStrandedBlocksNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, h := fakes("a", "gone"), withState(t)
		state := store.NewState(h.StateDir, h.Socket)
		header := start(t, over(all[1])).Report().GetHeader()
		testbed.Must(t, state.WriteKnown([]store.Known{{Header: header}}))
		state.Release()
		n := h.restart(over(all[0]))
		n.wantAlarms()
		n.mustReload(over(all[0], fakes("b")[0]))
	})
}

func TestTheDefaultExitIsNotHandedToAStandby(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		file := func(hash string, cfg Config) Config {
			cfg.Hash, cfg.Members = hash, slices.Clone(cfg.Members)
			for i := range cfg.Members {
				cfg.Members[i].OnAccessDenied = ""
			}
			cfg.Members = policy.WithPolicies(cfg.Members)
			return cfg
		}
		three := over(fakes("old", "standby", "new")...)
		n := start(t, file("three", three))
		next := file("two", readOnly(three, 0))
		wantWords(t, n.reload(next), "backend standby", "onAccessDenied")
		n.mustReload(file("one", readOnly(three, 0, 2)))

		next.Members[0].OnAccessDenied, next.Members[1].Defaulted = policy.Failover, false
		n.mustReload(next)
		n.mustReload(file("three", three)) // It was in force.
	})
}

func TestADisownedKEKIsRescued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		stored := writeApart(t, 2, over(b))
		n := h.restart(over(b))
		n.mustRead(stored...)
		stored = append(stored, n.write())
		b.Key.Recreate()
		advance(65 * time.Second)

		for range 2 {
			n = h.restart(over(b))
			n.restartAPIServer()
			n.mustRead(stored...)
			n.wantAlarms(KEKRescued)
			advance(25 * time.Hour)
		}
		n.restartAPIServer()
		n.wantAlarms()
		advance(23 * time.Hour)
		if files := filesIn(t, h.StateDir); len(files) != 2+len(stored) {
			t.Fatalf("within the day, stateDir has %v", files)
		}
		advance(3 * time.Hour)
		if files := filesIn(t, h.StateDir); len(files) != 2 {
			t.Fatalf("after the day, stateDir has %v", files)
		}
		n.wantUnopened(stored...)
	})
}

func TestARevocationOnAnySlotForbidsARescue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("new", "a", "b")
		stored := writeApart(t, 1, over(all[1:]...))
		n := start(t, readOnly(over(all...), 1, 2))
		n.mustRead(stored...)
		all[1].Key.Recreate()
		all[2].Set(denial())
		advance(26 * time.Hour)
		n.wantAlarms()
		n.wantUnopened(stored...)
	})
}

func TestASlowStartKeepsTheKeyCacheAndTheLock(t *testing.T) {
	for _, fault := range []fakebackend.Fault{outage(), denial()} {
		synctest.Test(t, func(t *testing.T) {
			b, h := fakes("a")[0], withKeyCache(t)
			stored := h.restart(over(b)).write()
			b.Set(fault)
			advance(time.Minute)
			locked := h.running.Report().GetLocked()
			h.stop()
			b.Set(outage())

			// The former process is slow to let go.
			former := store.NewState(h.StateDir, h.Socket)
			testbed.Must(t, former.Claim())
			time.AfterFunc(5*time.Second, former.Release)
			n := launchWith(t, over(b), h.Options)
			wantWords(t, n.read(stored), "reading stateDir")
			advance(10 * time.Second)
			if err := n.read(stored); (err != nil) != locked || n.Report().GetLocked() != locked {
				t.Errorf("locked before: %v; now %v", locked, err)
			}
		})
	}
}

func TestALockDoesNotPassToANamesake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, h := fakes("key", "key"), withState(t)
		cfg := over(all...)
		cfg.Members[1].Name, cfg.Members[1].OnAccessDenied = "elsewhere", policy.Wait
		h.restart(cfg)
		all[0].Set(denial())
		advance(time.Minute)
		h.stop()
		all[0].Set(nil)
		all[1].Set(outage())
		n := h.restart(cfg)
		advance(time.Minute)
		n.wantPhase(Serving)
	})
}

func TestPeersHeadersKeepTheirQuotaAcrossRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		for range 2 {
			n := h.restart(over(b))
			for range peerQuota {
				advance(time.Second)
				testbed.Must(t, n.openPeer(underNewKEK(t, b)))
			}
		}
		if known := h.running.Report().GetKnownKeys(); known != peerQuota+1 {
			t.Errorf("%d keys are known", known)
		}
	})
}

// The keeper is never woken here, so each wait for it lasts as long as on a disk that hangs.
func TestADiskThatHangsHoldsUpNoDecisionAndLetsNoWritePastALock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		cfg := over(b)
		cfg.ProbeInterval = 100 * time.Millisecond
		n := h.restart(cfg)
		n.write()
		advance(time.Second)
		n.mu.Lock()
		n.disk.stateRound = newRound()
		n.mu.Unlock()

		n.kek().messages.sealed.Store(2 * messageBlock)
		b.Set(denial())
		written := make(chan error)
		go func() {
			_, err := n.tryWrite(false)
			written <- err
		}()
		advance(2 * cfg.ProbeInterval)
		if n.snapshot.Load().phase != Locked {
			t.Error("the lock waits for the disk")
		}
		wantWords(t, <-written, "locked")
	})
}
