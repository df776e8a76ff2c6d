package keyring

import (
	"bytes"
	"context"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
)

func wantSlots(t *testing.T, n *node, slots int) {
	t.Helper()
	if id := n.keyID(); !strings.HasPrefix(id, "slots"+strconv.Itoa(slots)+"-") {
		t.Fatalf("key_id %s, want %d slots", id, slots)
	}
}

func TestAnySubsetOfBackendsOpensTheData(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for size := 1; size <= 5; size++ {
		synctest.Test(t, func(t *testing.T) {
			all := fakes([]string{"a", "b", "c", "d", "e"}[:size]...)
			writer := start(t, over(all...))
			v1, _ := writer.tryWrite(true)
			v2 := writer.write()
			for mask := 1; mask < 1<<size; mask++ {
				// The others are either not configured, or configured and failing.
				var kept, mixed []*fakebackend.Backend
				for _, i := range random.Perm(size) {
					b := fakebackend.New(all[i].Key)
					mixed = append(mixed, b)
					if mask&(1<<i) != 0 {
						kept = append(kept, b)
					} else {
						b.Set([]fakebackend.Fault{outage(), fakebackend.Hang}[random.IntN(2)])
					}
				}
				for _, subset := range [][]*fakebackend.Backend{kept, mixed} {
					began := time.Now()
					reader := start(t, over(subset...))
					reader.mustRead(v1, v2, reader.write())
					if time.Since(began) > 2*time.Second {
						t.Fatalf("the first read took %v", time.Since(began))
					}
					reader.stop()
				}
			}
		})
	}
}

func TestNoChangedByteIsAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(2, 2))
		all := fakes("a", "b")
		warm, cold := start(t, over(all...)), start(t, over(all...))
		for _, v1 := range []bool{true, false} {
			good, _ := warm.tryWrite(v1)
			parts := [][]byte{good.Ciphertext, good.Annotations[envelope.Annotation], []byte(good.KeyID)}
			for p, part := range parts {
				for i := range part {
					flipped := bytes.Clone(part)
					flipped[i] ^= byte(1 + random.IntN(255)) //nolint:gosec // It is at most 255.
					for _, changed := range [][]byte{flipped, part[:i], append(bytes.Clone(part), flipped[i])} {
						bad := [][]byte{parts[0], parts[1], parts[2]}
						bad[p] = changed
						stored := backends.Stored{V1: v1, Ciphertext: bad[0], KeyID: string(bad[2])}
						if !v1 {
							stored.Annotations = map[string][]byte{envelope.Annotation: bad[1]}
						}
						for _, n := range []*node{warm, cold} {
							if err := n.read(stored); err == nil || backends.AsError(err).Kind != backends.BadRequest {
								t.Fatalf("v1 %v, part %d, byte %d: %v", v1, p, i, err)
							}
						}
					}
				}
			}
			cold.mustRead(good)
		}
		if cold.Report().CachedKeys != 2 {
			t.Fatalf("%d cached keys, want the node's own and the writer's", cold.Report().CachedKeys)
		}
	})
}

func TestAWrongAnswerFallsThroughToTheNextSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		stored, reader := start(t, over(all...)).write(), start(t, over(all...))
		all[0].Lie.Store(true)
		reader.mustRead(stored)
	})
}

func TestConcurrentMissesShareOneCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		stored, reader := start(t, over(all...)).write(), start(t, over(all...))
		all[0].Set(func(context.Context, string) error { time.Sleep(50 * time.Millisecond); return nil })
		before := all[0].Unwraps.Load() + all[1].Unwraps.Load()
		// The caller that starts the call gives up, and must not take it along.
		impatient, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, _, err := reader.Decrypt(impatient, stored); err == nil {
			t.Fatal("answered too early")
		}
		var wg sync.WaitGroup
		for range 200 {
			wg.Go(func() {
				if err := reader.read(stored); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if calls := all[0].Unwraps.Load() + all[1].Unwraps.Load() - before; calls != 1 {
			t.Fatalf("%d calls", calls)
		}
	})
}

// underNewKEK returns what a gateway on b would write after a restart.
func underNewKEK(t *testing.T, b *fakebackend.Backend) backends.Stored {
	kek := envelope.NewKEK()
	wrapped, err := b.Wrap(t.Context(), kek.Payload(b.Type))
	if err != nil {
		t.Fatal(err)
	}
	key, err := kek.Bind("id", []envelope.Slot{{Type: b.Type, Wrapped: wrapped}})
	if err != nil {
		t.Fatal(err)
	}
	return backends.Stored{V1: true, Ciphertext: key.Seal([]byte(secret), true)}
}

func TestTheCacheIsBoundedAndKeepsWhatIsUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		favourite := start(t, over(b)).write()
		for i := range maxRows + 10 {
			if i%1000 == 0 {
				n.mustRead(favourite)
			}
			n.mustRead(underNewKEK(t, b))
		}
		b.Set(outage())
		n.mustRead(favourite, n.write())
		if cached := n.Report().CachedKeys; cached > maxRows || cached < maxRows-evictAtOnce {
			t.Fatalf("%d cached keys", cached)
		}
	})
}

func TestTheLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		writer := start(t, over(all...))
		foreign := writer.write()
		writer.stop()
		// This is the shortest lease that is renewed hourly, as the default is. An outage costs a probe each second.
		cfg := over(all...)
		cfg.OutageLease = 3 * time.Hour
		n := start(t, cfg)
		n.mustRead(foreign)
		own, id := n.write(), n.keyID()
		advance(cfg.OutageLease + 6*time.Hour) // Both leases are renewed meanwhile.
		all[0].Set(outage())
		all[1].Set(outage())
		advance(cfg.OutageLease - 70*time.Minute)
		n.mustRead(own, foreign, n.write())
		if n.keyID() != id {
			t.Fatal("an outage changed key_id")
		}
		advance(71 * time.Minute)
		status, err := n.status()
		if err != nil || status.KeyID != id {
			t.Fatalf("%+v, %v", status, err)
		}
		_, writeErr := n.tryWrite(false)
		for _, err := range []error{status.Outage, writeErr, n.read(own), n.read(foreign)} {
			if err == nil || !strings.Contains(err.Error(), "lease") ||
				!strings.Contains(err.Error(), "injected outage") {
				t.Fatalf("after the lease: %v", err)
			}
		}
		all[1].Set(nil)
		advance(5 * time.Second)
		n.mustRead(own, foreign)
		if n.keyID() != id {
			t.Fatal("one backend's return changed key_id")
		}
	})
}

func TestACachedKeyThatIsRefusedIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "old")
		stored := start(t, over(all[1])).write()
		cfg := over(all...)
		cfg.Members[1].DecryptOnly, cfg.Members[1].OnAccessDenied = true, policy.Exit
		n := start(t, cfg)
		n.mustRead(stored)
		all[1].Set(denial())
		advance(62 * time.Minute)
		if err := n.read(stored); err == nil {
			t.Fatal("still served")
		}
		n.wantUnreadable("fake:old", "injected denied")
		n.wantEndangered(Revoked, 1)
		wantSlots(t, n, 1) // A decryptOnly backend locks nothing.
	})
}

func TestNodesAgreeAndRegainTheirSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		full := start(t, over(all...))
		id := full.keyID()
		all[0].Set(fakebackend.Hang)
		late := start(t, over(all[1], all[0]))
		wantSlots(t, late, 1)
		if out, _ := late.Encrypt(t.Context(), []byte(secret), false); !out.LacksSlot {
			t.Error("a short write is not marked")
		}
		short := late.write()
		advance(time.Hour)
		all[0].Set(nil)
		advance(6 * time.Second)
		full.mustRead(short)
		if late.keyID() != id || full.keyID() != id {
			t.Fatalf("%s and %s, want %s", late.keyID(), full.keyID(), id)
		}
	})
}

func TestMinBackendsIgnoresEscrowAndTwins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b", "escrow")
		all[2].WrapOnly = true
		cfg := over(append(all, fakebackend.New(all[0].Key))...)
		cfg.MinBackends = 2
		all[1].Set(outage())
		n := start(t, cfg)
		if _, err := n.status(); err == nil {
			t.Fatal("serves with one key")
		}
		all[1].Set(nil)
		advance(2 * time.Second)
		wantSlots(t, n, 4)
		all[1].Set(denial())
		advance(time.Minute)
		_, err := n.tryWrite(false)
		if err == nil || !strings.Contains(err.Error(), "minBackends") || all[2].Unwraps.Load() != 0 {
			t.Fatalf("%v; %d unwraps by escrow", err, all[2].Unwraps.Load())
		}
	})
}

func TestAgeAndRotationWaitForABackendInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		cfg := over(all...)
		cfg.ProbeInterval = time.Hour
		n := start(t, cfg)
		header := func() string { return string(n.write().Annotations[envelope.Annotation]) }
		first, old, id := header(), n.write(), n.keyID()
		advance(kekLifetime + 2*time.Hour)
		second := header()
		if second == first || n.keyID() != id {
			t.Fatal("want a new KEK under the same key_id after its lifetime")
		}
		advance(kekLifetime - 3*time.Hour)
		all[1].Set(outage())
		all[0].Key.Rotate()
		advance(6 * time.Hour)
		if header() != second {
			t.Fatal("replaced the KEK while a backend was in an outage")
		}
		all[1].Set(nil)
		advance(5 * time.Second)
		wantSlots(t, n, 2)
		fresh := start(t, cfg)
		fresh.mustRead(old)
		if n.keyID() == id || n.keyID() != fresh.keyID() {
			t.Fatalf("after rotation: %s on the running node, %s on a new one, %s before", n.keyID(), fresh.keyID(), id)
		}
	})
}

func TestAKEKIsReplacedLongBeforeItsMessageLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := start(t, over(fakes("a")...))
		worn := n.kek()
		worn.messages.sealed.Store(maxMessages)
		if _, err := n.tryWrite(false); err == nil {
			t.Fatal("wrote past the limit")
		}
		worn.messages.sealed.Store(maxMessages/16 + 1)
		advance(time.Minute)
		if n.kek() == worn {
			t.Fatal("not replaced")
		}
	})
}

func TestFailoverGoesOnWithoutADeniedBackend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		onlyA := start(t, over(all[0])).write()
		cfg := over(all...)
		cfg.Members[0].OnAccessDenied = policy.Failover
		n := start(t, cfg)
		both, id := n.write(), n.keyID()
		n.mustRead(onlyA)
		all[0].Set(denial())
		advance(31 * time.Second)
		wantSlots(t, n, 1)
		n.mustRead(both, n.write())
		if n.read(onlyA) == nil {
			t.Error("a key that only the denied backend opens is still served")
		}
		all[1].Set(denial())
		advance(31 * time.Second)
		if _, err := n.status(); err == nil || n.read(both) == nil {
			t.Errorf("serves with every backend denied; Status: %v", err)
		}
		all[0].Set(nil)
		all[1].Set(nil)
		advance(5 * time.Second)
		if n.keyID() != id {
			t.Error("did not return to the full key_id")
		}
	})
}

func TestASlotThatNoLongerOpens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		before, id := n.write(), n.keyID()
		b.Key.Recreate()
		advance(32 * time.Second)
		if n.keyID() == id || n.slotsLost.Load() != 1 {
			t.Fatalf("key_id %s, %d alarms", n.keyID(), n.slotsLost.Load())
		}
		start(t, over(b)).mustRead(n.write())
		// This is the last copy, so it is rescued, and outlasts its lease.
		advance(25 * time.Hour)
		n.mustRead(before)
		n.wantAlarms(KEKRescued)
		n.wantEndangered(Unrecognised, 1)
		n.wantEndangered(Expired, 0)
	})
}
