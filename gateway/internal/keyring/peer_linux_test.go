package keyring

import (
	"errors"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func (n *node) openPeer(stored backends.Stored) error {
	sealed, err := envelope.Split(stored.Ciphertext, stored.Annotations, stored.V1)
	testbed.Must(n.t, err)
	return n.OpenPeerHeader(n.t.Context(), sealed.Header)
}

func TestAPeersKEKIsReadInAnOutageAndNeverWrittenUnder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withKeyCache(t)
		peer := start(t, over(b))
		testbed.Must(t, h.restart(over(b)).OpenPeerHeader(t.Context(), peer.Report().Header))
		b.Set(outage())
		n := h.restart(over(b))
		n.mustRead(peer.write())
		if sameKEK(n.write(), peer.write()) {
			t.Error("wrote under the peer's KEK")
		}
	})
}

func TestPeersHeadersHaveAQuotaOfCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "a")
		n := start(t, over(all[0]))
		before := all[0].Unwraps.Load()
		var err error
		for range 10 * peerCallBurst {
			err = n.openPeer(underNewKEK(t, all[1]))
			wantWords(t, err, "")
		}
		if calls := all[0].Unwraps.Load() - before; calls != peerCallBurst || !errors.Is(err, ErrPeerQuota) {
			t.Errorf("%d calls, and then %v", calls, err)
		}
		wantWords(t, n.OpenPeerHeader(t.Context(), []byte("junk")), "")
		n.wantAllReadable()
		n.mustRead(underNewKEK(t, all[0]))
	})
}

func TestPeersHeadersEvictNoKeyThatServedData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		served := []backends.Stored{underNewKEK(t, b)}
		testbed.Must(t, n.openPeer(served[0]))
		for range maxRows - 2 {
			served = append(served, underNewKEK(t, b))
		}
		n.mustRead(served...)
		for range 2 * peerQuota {
			advance(time.Second)
			testbed.Must(t, n.openPeer(underNewKEK(t, b)))
		}
		if known := n.Report().KnownKeys; known != maxRows+peerQuota {
			t.Errorf("%d keys are known", known)
		}
		b.Set(outage())
		n.mustRead(served...)
	})
}

func TestTheEpoch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, h := fakes("a", "b"), withState(t)
		first := h.restart(over(all...)).Report()
		n := h.restart(over(all...))
		all[0].Set(outage())
		all[1].Set(outage())
		advance(time.Minute)
		if got := n.Report().Epoch; got != first.Epoch || got == "" {
			t.Errorf("a restart or an outage changed the epoch from %q to %q", first.Epoch, got)
		}

		all[0].Set(nil)
		all[1].Set(denial())
		advance(time.Minute)
		all[1].Set(nil)
		advance(time.Minute)
		back := h.restart(over(all...)).Report()
		if back.GetKeyId() != first.GetKeyId() || back.Epoch == first.Epoch {
			t.Errorf("A, B, A looks like no change: %s in epoch %s", back.GetKeyId(), back.Epoch)
		}

		h.stop()
		testbed.Must(t, os.RemoveAll(h.StateDir))
		if h.restart(over(all...)).Report().Epoch == back.Epoch {
			t.Error("the epoch outlived the history")
		}
	})
}
