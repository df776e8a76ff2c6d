package keyring

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
)

func TestAKeyThatOnlyUnwrapsServesPastTheLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		old := writeApart(t, 2, over(b))
		cfg := over(b)
		cfg.OutageLease = time.Hour
		n := start(t, cfg)
		n.mustRead(old[0])
		own := n.write()

		b.Set(fakebackend.Expired)
		advance(2 * cfg.OutageLease)
		n.wantPhase(Cached)
		n.mustRead(own, old[0], old[1], n.write())
		if n.keyID() != own.KeyID {
			t.Error("key_id changed")
		}
		n.wantEndangered(Expired, 0)

		b.Set(nil)
		advance(time.Minute)
		n.wantPhase(Serving)
	})
}

func TestARestartUnderAKeyThatOnlyUnwraps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		own := h.restart(over(b)).write()
		b.Set(fakebackend.Expired)

		remembering := h.restart(over(b))
		remembering.mustRead(own)
		if !sameKEK(remembering.write(), own) {
			t.Error("the KEK changed")
		}

		fresh := start(t, over(b))
		fresh.wantPhase(Unavailable)
		fresh.mustRead(own)
		_, err := fresh.tryWrite(false)
		wantWords(t, err, "injected expiry")
	})
}

func TestAKeyThatOnlyUnwrapsCanStillBeRevoked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		own := n.write()
		b.Set(fakebackend.Expired)
		advance(time.Minute)

		b.Set(func(ctx context.Context, operation string) error {
			if operation == "wrap" {
				return fakebackend.Expired(ctx, operation)
			}
			return &backends.Error{Kind: backends.Denied}
		})
		advance(time.Minute)
		n.wantPhase(Locked)
		n.wantUnopened(own)
	})
}

func TestAKeyThatOnlyUnwrapsKeepsItsSlotBesideAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		n := start(t, over(all...))
		before := n.write()
		all[0].Set(fakebackend.Expired)
		advance(time.Hour)
		n.wantPhase(Serving)
		if !sameKEK(n.write(), before) {
			t.Error("the KEK changed")
		}
	})
}
