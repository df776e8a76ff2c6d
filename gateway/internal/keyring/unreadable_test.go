package keyring

import (
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestDataUnderAMissingKeyIsListedUntilItOpens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := fakes("a", "missing")
		stored := writeApart(t, 1, over(all[1]))[0]
		n := start(t, over(all[0]))
		id := n.keyID()
		wantWords(t, n.read(stored), "missing")
		n.wantUnreadable("fake:missing", "missing")
		if n.keyID() != id || n.Report().Error != nil {
			t.Error("one foreign object changed Status or readiness")
		}

		cfg := over(all...)
		cfg.Members[1].DecryptOnly = true
		n.mustReload(cfg)
		n.mustRead(stored)
		n.wantAllReadable()
	})
}

func TestTheUnreadableListIsBoundedAndEscaped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := start(t, over(fakes("a")...))
		wantWords(t, n.read(backends.Stored{Ciphertext: []byte("\xffKGW\x01 damaged")}), "")
		n.wantUnreadable(damagedData, "is damaged")
		for i := range 3 * maxUnreadableKeys {
			foreign := fakes(strconv.Itoa(i) + "\x1b[2J\n" + strings.Repeat("x", 600))[0]
			wantWords(t, n.read(underNewKEK(t, foreign)), "")
		}
		listed := n.Report().Unreadable
		if len(listed) != maxUnreadableKeys {
			t.Fatalf("%d are listed", len(listed))
		}
		if u := listed[0]; strings.ContainsAny(u.Key+u.Cause, "\x1b\n") || len(u.Key) > maxKeyName+10 {
			t.Errorf("listed %+v", u)
		}
	})
}

func TestAKEKThatIsNoLongerRecognisedServesOutItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		stored := writeApart(t, 1, over(b))[0]
		cfg := over(fakes("new")[0], b)
		cfg.Members[1].DecryptOnly = true
		n := start(t, cfg)
		n.mustRead(stored)
		// The one writer cannot take it, so there is no rescue.
		cfg.Members[0].Backend.(*fakebackend.Backend).Set(fakebackend.Expired)
		b.Key.Recreate()
		advance(23 * time.Hour)
		n.mustRead(stored)
		n.wantUnreadable("fake:a", "foreign or damaged")
		n.wantEndangered(Unrecognised, 1)
		advance(2*time.Hour + time.Minute)
		wantWords(t, n.read(stored), "foreign or damaged")
		n.wantEndangered(Expired, 1)
	})
}

func TestTenThousandKEKsRideOutAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := fakes("a")[0]
		n := start(t, over(b))
		stored := make([]backends.Stored, 10_000)
		for i := range stored {
			stored[i] = underNewKEK(t, b)
		}
		n.mustRead(stored...)
		b.Set(outage())
		advance(time.Minute)
		n.mustRead(stored...)
	})
}

// An idle gateway makes four calls a minute, and one an hour, less its jitter, for each further KEK.
func TestCallsADay(t *testing.T) {
	for keks, want := range map[int]int64{1: 5760, 1000: 30750} {
		synctest.Test(t, func(t *testing.T) {
			b := fakes("a")[0]
			n := start(t, over(b))
			for range keks - 1 {
				n.mustRead(underNewKEK(t, b))
			}
			advance(15*time.Minute + time.Second)
			before := b.Wraps.Load() + b.Unwraps.Load()
			advance(24 * time.Hour)
			if got := b.Wraps.Load() + b.Unwraps.Load() - before; got < want*99/100 || got > want+(want-5760)/100 {
				t.Errorf("%d KEKs cost %d calls, want %d", keks, got, want)
			}
		})
	}
}

// BenchmarkCacheMemory reports the live heap of 10,000 KEKs, each with a slot of the size of AWS's.
func BenchmarkCacheMemory(b *testing.B) {
	liveMiB := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc) / (1 << 20)
	}
	slot := envelope.Slot{Type: "aws", Wrapped: backends.Wrapped{
		Key:        backends.Key{Name: strings.Repeat("k", 75), Version: strings.Repeat("v", 16)},
		Ciphertext: make([]byte, 206),
	}}
	for b.Loop() {
		before, c := liveMiB(), New(over(fakes(slot.Key.Name)...), Options{})
		c.members[0].backend.backendType = slot.Type
		for range 10_000 {
			key, err := envelope.NewKEK().Bind(envelope.KeyID(0, 0, []envelope.Slot{slot}), []envelope.Slot{slot})
			testbed.Must(b, err)
			c.tell(c.addHeader(key.Header, table.Row{}), table.Event{Kind: table.Opened, Secret: new(key.Secret())})
		}
		b.ReportMetric(liveMiB()-before, "MiB")
		runtime.KeepAlive(c)
	}
}
