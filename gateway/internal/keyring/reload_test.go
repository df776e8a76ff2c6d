package keyring

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
)

func TestAReloadKeepsTheSlotOfABackendInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		n := start(t, over(all...))
		stored, id := n.write(), n.keyID()
		moved := fakebackend.New(all[1].Key)
		moved.Set(fakebackend.Hang)
		cfg := over(moved, all[0])
		cfg.Members[1].Name, cfg.Generation = "renamed", 1
		n.mustReload(cfg)
		advance(time.Minute)
		n.mustRead(stored)
		if n.keyID() != id {
			t.Fatal("key_id changed during the outage")
		}
		moved.Set(nil)
		advance(5 * time.Second)
		wantSlots(t, n, 2)
		if n.keyID() == id || n.slotsLost.Load() != 0 {
			t.Fatal("the generation never took effect")
		}
	})
}

func TestAReloadInATotalOutageServesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		foreign, n := start(t, over(b)).write(), start(t, over(b))
		n.mustRead(foreign)
		b.Set(outage())
		advance(time.Minute)
		n.mustReload(over(b))
		n.mustRead(foreign, n.write())
	})
}

func TestChangingKeysByReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("old", "new")
		n := start(t, direct(all[0]))
		legacy := n.write()
		n.mustReload(over(all[0]))
		underOld := n.write()
		n.mustReload(over(all...))
		wantSlots(t, n, 2)
		underBoth := n.write()
		cfg := over(all[1], all[0])
		cfg.Members[1].DecryptOnly = true
		n.mustReload(cfg)
		wantSlots(t, n, 1)
		n.mustRead(legacy, underOld, underBoth)
		wantWords(t, n.reload(over(all[1])), "strands", "fake:old")
		n.mustReload(retired(cfg, 1))
		n.restartAPIServer()
		n.mustReload(over(all[1]))
		n.mustRead(underBoth)
		if n.read(underOld) == nil {
			t.Error("a cached key outlived its only backend")
		}
		n.mustReload(direct(all[1]))
		n.mustRead(underBoth, n.write())
		if n.keyID() != "new" {
			t.Error(n.keyID())
		}
	})
}

func TestGivingABackendAnotherKeyOfTheSameName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		n := start(t, over(all...))
		stored := n.write()
		namesake := fakes("b")[0]
		namesake.Key.Rotate()
		n.mustReload(over(all[0], namesake))
		advance(3 * time.Second)
		start(t, over(namesake)).mustRead(n.write())
		n.mustRead(stored)
		if n.slotsLost.Load() != 0 {
			t.Error("a deliberate change raised the alarm")
		}
	})
}

func TestReloadsThatAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "retired")
		cfg := over(all...)
		cfg.Members[1].DecryptOnly = true
		sealing, plain := start(t, cfg), start(t, direct(all[0]))
		denied, unreachable := fakes("denied")[0], fakebackend.New(all[0].Key)
		denied.Set(denial())
		unreachable.Set(outage())
		down, unwrapDenied := fakes("down")[0], fakes("next")[0]
		down.Set(outage())
		unwrapDenied.Set(fakebackend.Only("unwrap", denial()))
		advance(time.Second)
		noLegacy := over(all[0])
		noLegacy.Members[0].Legacy = false
		for name, c := range map[string]struct {
			from *node
			to   Config
			want string
		}{
			"another key":               {sealing, over(fakes("b")...), "strands"},
			"a namesake":                {sealing, over(fakes("a")...), "strands"},
			"only the retired key":      {sealing, over(all[1]), "strands"},
			"a wrong address":           {sealing, over(unreachable), "may strand"},
			"a new writer that is down": {sealing, readOnly(over(down, all[0]), 1), "cannot serve"},
			"a denied decryptOnly key":  {sealing, readOnly(over(all[0], unwrapDenied), 1), "is refused"},
			"a denied primary":          {sealing, over(denied, all[0]), "backend denied (fake:denied) is refused"},
			"direct, another key":       {plain, direct(fakes("b")[0]), "strands"},
			"direct data unread":        {plain, noLegacy, "strands"},
		} {
			stored := c.from.write()
			if err := c.from.reload(c.to); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%s: %v", name, err)
			}
			c.from.mustRead(stored, c.from.write())
		}
	})
}

func TestOnlyFailoverGetsAReloadPastALock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "b")
		cfg := over(all...)
		n := start(t, cfg)
		stored := n.write()
		all[0].Set(denial())
		advance(time.Minute)
		all[0].Set(outage())
		n.mustReload(cfg)
		if n.read(stored) == nil {
			t.Fatal("a reload lifted the lock")
		}
		cfg = over(all...)
		cfg.Members[0].OnAccessDenied = policy.Failover
		n.mustReload(cfg)
		n.mustRead(stored, n.write())
	})
}

func TestAReloadKeepsALockThatCameMeanwhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		stored := n.write()
		r, err := n.prepare(over(b))
		if err != nil {
			t.Fatal(err)
		}
		b.Set(denial())
		advance(31 * time.Second)
		r.Commit()
		wantWords(t, n.read(stored), "locked")
	})
}
