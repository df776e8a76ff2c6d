package keyring

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
)

func hourly(all ...*fakebackend.Backend) Config {
	cfg := over(all...)
	cfg.RotationPeriod = time.Hour
	return cfg
}

func (n *node) untilTurn() time.Duration { return time.Until(n.Report().GetNextTurn().AsTime()) }

func TestNodesTurnTogetherWithNoTalk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, h := fakes("a", "b"), withState(t)
		first, timeless := start(t, hourly(all...)), start(t, over(all...))
		unturned, seen := timeless.keyID(), map[string]bool{}
		var stored []backends.Stored
		for range 4 {
			advance(first.untilTurn() - time.Second)
			before := first.keyID()
			if second := h.restart(hourly(all...)); second.keyID() != before || seen[before] {
				t.Fatalf("the key_ids are %s and %s, after %v", before, second.keyID(), seen)
			}
			seen[before], stored = true, append(stored, first.write(), h.running.write())
			advance(2 * time.Second)
			if first.keyID() == before || h.running.keyID() != first.keyID() ||
				time.Since(first.kek().header.Created) > 2*time.Second {
				t.Fatalf("%s has become %s and %s", before, first.keyID(), h.running.keyID())
			}
		}
		first.mustRead(stored...)
		timeless.mustRead(stored...)
		if timeless.keyID() != unturned || timeless.Report().GetNextTurn() != nil {
			t.Error("a keyring with no rotationPeriod has turned")
		}
	})
}

func TestATurnWaitsForABackendThatIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, h := fakes("a", "b"), withState(t)
		n := h.restart(hourly(all...))
		before := n.keyID()
		all[1].Set(outage())
		advance(n.untilTurn() + 10*time.Minute)
		for _, restarts := range []bool{false, true} {
			if restarts {
				n = h.restart(hourly(all...))
				advance(time.Minute)
			}
			n.mustRead(n.write())
			if r := n.Report(); r.GetKeyId() != before || r.GetSlots() != 2 || r.Pending == nil || n.untilTurn() > 0 {
				t.Fatalf("during the outage: %v", r)
			}
		}
		all[1].Set(nil)
		advance(2 * time.Minute)
		if peer := start(t, hourly(all...)); n.keyID() == before || n.keyID() != peer.keyID() {
			t.Errorf("%s has become %s, beside %s", before, n.keyID(), peer.keyID())
		}
	})
}
