package awskms_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
)

// aliased is a backend that has made a round trip through an alias of former.
type aliased struct {
	backends.Backend
	fake         *fakeaws.Server
	former, next fakeaws.Key
	now          time.Time
}

func (a *aliased) move(deniedOnNext ...fakeaws.Op) {
	a.fake.DenyOnKey(a.next, deniedOnNext...)
	a.fake.SetAlias("alias/k8s", a.next)
}

func withEachAlias(t *testing.T, test func(*testing.T, *aliased)) {
	for _, form := range []string{"name", "ARN", "denials name no key"} {
		t.Run(form, func(t *testing.T) {
			fake, former := start(t)
			a := &aliased{fake: fake, former: former, next: fake.CreateKey(fakeaws.KeySpec{}), now: time.Now()}
			cfg := awskms.Config{Key: fake.SetAlias("alias/k8s", former)}
			cfg.EncryptionContext = map[string]string{"a": "b"}
			switch form {
			case "name":
				cfg.Key = "alias/k8s"
			case "denials name no key":
				fake.HideDeniedKeys()
			}
			a.Backend = openIn(t, func() time.Time { return a.now }, func(*http.Transport) {}, cfg)
			roundTrip(t, a)
			test(t, a)
		})
	}
}

func TestDenialAfterAMoveIsAnOutageForFiveMinutes(t *testing.T) {
	withEachAlias(t, func(t *testing.T, a *aliased) {
		a.move(fakeaws.Encrypt, fakeaws.Decrypt)
		wantError(t, tryWrap(t, a), backends.Outage, "AccessDeniedException", "alias has just moved")
		must(t, a.Refresh(t.Context()))
		a.now = a.now.Add(5*time.Minute - time.Second)
		wantError(t, tryWrap(t, a), backends.Outage)
		for range 2 {
			a.now = a.now.Add(time.Second)
			wantError(t, tryWrap(t, a), backends.Denied)
		}
		a.fake.DenyOnKey(a.next)
		equal(t, "key", roundTrip(t, a).Key.Name, a.next.ARN)
	})
}

func TestRightsOnTheNewKeyMayComeAndGo(t *testing.T) {
	withEachAlias(t, func(t *testing.T, a *aliased) {
		a.move()
		slot := roundTrip(t, a)
		a.fake.DenyOnKey(a.next, fakeaws.Encrypt, fakeaws.Decrypt)
		wantError(t, tryWrap(t, a), backends.Outage)
		wantError(t, tryUnwrap(t, a, slot), backends.Outage)
		a.now = a.now.Add(5 * time.Minute)
		wantError(t, tryWrap(t, a), backends.Denied)
		wantError(t, tryUnwrap(t, a, slot), backends.Denied)
	})
}

func TestRevocationThroughAnAliasIsADenialAtOnce(t *testing.T) {
	withEachAlias(t, func(t *testing.T, a *aliased) {
		slot := roundTrip(t, a)
		a.fake.Deny(fakeaws.NodeRole, fakeaws.Encrypt)
		wantError(t, tryWrap(t, a), backends.Denied)
		a.fake.Deny(fakeaws.NodeRole, fakeaws.Decrypt)
		wantError(t, tryWrap(t, a), backends.Denied)
		wantError(t, tryUnwrap(t, a, slot), backends.Denied)
	})
}

func TestRevocationDuringAMoveIsADenialAtOnce(t *testing.T) {
	withEachAlias(t, func(t *testing.T, a *aliased) {
		slot := roundTrip(t, a)
		a.move(fakeaws.Encrypt, fakeaws.Decrypt)
		wantError(t, tryWrap(t, a), backends.Outage)
		a.fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().Only(fakeaws.Decrypt))
		wantError(t, tryWrap(t, a), backends.Outage)
		a.fake.ClearFaults()
		a.fake.Deny(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
		wantError(t, tryWrap(t, a), backends.Denied)
		wantError(t, tryUnwrap(t, a, slot), backends.Denied)
	})
}

func TestMoveThatIsUndoneExcusesNothing(t *testing.T) {
	withEachAlias(t, func(t *testing.T, a *aliased) {
		a.move(fakeaws.Encrypt, fakeaws.Decrypt)
		wantError(t, tryWrap(t, a), backends.Outage)
		a.fake.SetAlias("alias/k8s", a.former)
		roundTrip(t, a)
		a.fake.Deny(fakeaws.NodeRole, fakeaws.Encrypt)
		wantError(t, tryWrap(t, a), backends.Denied)
	})
}

func TestNotesCarryAMoveAcrossARestart(t *testing.T) {
	fake, former := start(t)
	now, cfg := time.Now(), awskms.Config{Key: fake.SetAlias("alias/k8s", former)}
	restart := func(notes []byte) backends.Backend {
		b := openIn(t, func() time.Time { return now }, func(*http.Transport) {}, cfg)
		b.(backends.NoteTaker).Recall(notes)
		return b
	}
	first := restart(nil)
	roundTrip(t, first)
	next := fake.CreateKey(fakeaws.KeySpec{})
	fake.DenyOnKey(next, fakeaws.Encrypt, fakeaws.Decrypt)
	fake.SetAlias("alias/k8s", next)
	wantError(t, tryWrap(t, restart(first.(backends.NoteTaker).Notes())), backends.Outage, "alias has just moved")
	wantError(t, tryWrap(t, first), backends.Outage)
	notes := first.(backends.NoteTaker).Notes()
	wantError(t, tryWrap(t, restart(notes)), backends.Outage, "alias has just moved")
	wantError(t, tryWrap(t, restart(notes[:len(notes)/2])), backends.Denied)
	now = now.Add(5 * time.Minute)
	wantError(t, tryWrap(t, restart(notes)), backends.Denied)
}
