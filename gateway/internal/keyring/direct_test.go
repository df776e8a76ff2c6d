package keyring

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
)

func TestDirectKeepsItsKeyIDInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, direct(b))
		if stored := n.write(); stored.KeyID != "a" || stored.Ciphertext[0] != '1' || stored.Annotations != nil {
			t.Fatalf("%+v", stored)
		}
		b.Set(outage())
		advance(time.Minute)
		if status, err := n.status(); err != nil || status.KeyID != "a" || status.Outage == nil {
			t.Fatalf("%+v, %v", status, err)
		}
	})
}

func TestCallsWaitTwoSecondsAtMostForTheFirstProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		b.Set(fakebackend.Hang)
		began := time.Now()
		n := start(t, over(b))
		if _, err := n.status(); err == nil || time.Since(began) > 2*time.Second {
			t.Fatalf("after %v: %v", time.Since(began), err)
		}
	})
}

func TestADenialLocksUntilAGoodProbe(t *testing.T) {
	for _, format := range []func(*fakebackend.Backend) Config{
		direct, func(b *fakebackend.Backend) Config { return over(b) },
	} {
		synctest.Test(t, func(t *testing.T) {
			b := fakes("a")[0]
			cfg := format(b)
			cfg.Members[0].OnAccessDenied = policy.Wait
			n := start(t, cfg)
			stored, id := n.write(), n.keyID()
			for _, fault := range []fakebackend.Fault{denial(), outage()} {
				b.Set(fault)
				advance(time.Minute)
				_, statusErr := n.status()
				_, writeErr := n.tryWrite(true)
				for _, err := range []error{statusErr, writeErr, n.read(stored)} {
					if err == nil || backends.AsError(err).Kind != backends.Denied ||
						!strings.Contains(err.Error(), "failover") {
						t.Fatalf("while locked: %v", err)
					}
				}
				locked, exit := n.Denial(0)
				if !locked || exit != nil || n.Report().CachedKeys != 0 || n.snapshot.Load().key != nil {
					t.Fatalf("locked %v, exit %v, %d cached keys", locked, exit, n.Report().CachedKeys)
				}
			}
			b.Set(nil)
			advance(time.Second)
			n.mustRead(stored, n.write())
			if n.keyID() != id {
				t.Fatal("key_id changed")
			}
		})
	}
}

func TestASlotCannotPassThroughTheDirectPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		sealing, n := start(t, over(b)), start(t, direct(b))
		slot := sealing.kek().header.Slots[0].Ciphertext
		for _, reader := range []*node{sealing, n} {
			for _, stored := range []backends.Stored{
				{Ciphertext: append([]byte("1"), slot...)},
				{V1: true, Ciphertext: append([]byte("1"), slot...)},
			} {
				plaintext, _, err := reader.Decrypt(t.Context(), stored)
				if !errors.Is(err, readpath.ErrSlotReplay) || plaintext != nil {
					t.Errorf("extracting a KEK: %v", err)
				}
			}
		}
		_, err := n.Encrypt(t.Context(), envelope.NewKEK().Payload(b.Type), false)
		if !errors.Is(err, readpath.ErrSlotReplay) {
			t.Errorf("planting a KEK: %v", err)
		}
		// Another gateway may use this one as a backend of another type.
		if _, err := n.Encrypt(t.Context(), envelope.NewKEK().Payload("plugin"), false); err != nil {
			t.Error(err)
		}
	})
}

func TestASlotCannotPassThroughAnotherWayToItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		both := fakes("a", "b")
		both[1].Type = "plugin"
		n := start(t, over(both...))
		wrapped, err := both[1].Wrap(t.Context(), envelope.NewKEK().Payload(both[0].Type))
		if err != nil {
			t.Fatal(err)
		}
		stored := backends.Stored{Ciphertext: append([]byte("1"), wrapped.Ciphertext...)}
		if plaintext, _, err := n.Decrypt(t.Context(), stored); !errors.Is(err, readpath.ErrSlotReplay) ||
			plaintext != nil {
			t.Errorf("extracting a KEK: %v", err)
		}
	})
}
