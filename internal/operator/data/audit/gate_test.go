package audit_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/policy"
)

// writing is options with backends that write.
func writing(without string, configured ...backends.Backend) audit.Options {
	var ring []policy.Member
	for i, b := range configured {
		ring = append(ring, policy.Member{Name: fmt.Sprint("b", i), Backend: b, Legacy: true})
	}
	o := options(without)
	o.Keys = keysOf(ring)
	return o
}

func wantAnswer(t *testing.T, r *audit.Report, want verdict.Answer, reason string) {
	t.Helper()
	yes := want == verdict.Yes
	if r.Answer != want || r.OK != yes || (r.Fault() == nil) != yes || (r.Verdict == audit.Failed) == yes ||
		!strings.Contains(fmt.Sprint(r.Reasons), reason) {
		t.Errorf("got %s for %q, want %s for %q", r.Answer, r.Reasons, want, reason)
	}
}

func TestAKeyMayGoOnlyOnEvidence(t *testing.T) {
	t.Parallel()
	a, b := newBackend("a"), newBackend("b")
	store := fake.New(t).Secret("x", envelopeOf(t, a, b))
	wantAnswer(t, run(t, store, options("a")), verdict.Unknown, "give --config")
	wantAnswer(t, run(t, store, writing("a", a, b)), verdict.No, "backend b0 still writes")
	r := run(t, store, options("a", a, b))
	wantAnswer(t, r, verdict.Yes, "")
	if r.Verdict != audit.Proven {
		t.Errorf("it assumed %q", r.Assumed)
	}

	o := options("old")
	reader, writer := policy.Member{Name: "old", Backend: a, DecryptOnly: true}, policy.Member{Name: "b", Backend: b}
	o.Keys = keysOf([]policy.Member{reader, writer, {Name: "again", Backend: fakebackend.New(a.Key)}})
	wantAnswer(t, run(t, store, o), verdict.No, "backend again still writes")
	o.Keys = keysOf([]policy.Member{reader}, []policy.Member{writer})
	wantAnswer(t, run(t, store, o), verdict.Unknown, "give --encryption-config")
}

func TestAStaticKeyMayGoOnlyOnceAnotherComesFirst(t *testing.T) {
	t.Parallel()
	const secret = "secret: AAAAAAAAAAAAAAAAAAAAAA=="
	key := make([]byte, 16)
	store := fake.New(t).Secret("a", fake.Static(t, fake.GCM, "one", key)).
		Secret("a", fake.Static(t, fake.GCM, "two", key))
	wantAnswer(t, run(t, store, options("one")), verdict.Unknown, "give --encryption-config")
	for order, want := range map[[2]string]verdict.Answer{{"one", "two"}: verdict.No, {"two", "one"}: verdict.Yes} {
		o := served(t, "secrets",
			fmt.Sprintf("{aesgcm: {keys: [{name: %s, %s}, {name: %s, %[2]s}]}}", order[0], secret, order[1]))
		o.Without = []string{"one"}
		wantAnswer(t, run(t, store, o), want, "")
	}
}

func TestTheDeadSlotOfAWriterFails(t *testing.T) {
	t.Parallel()
	a, b := newBackend("a"), newBackend("b")
	store := fake.New(t).Secret("x", envelopeOf(t, a, b))
	wantAnswer(t, run(t, store, writing("", a, b)), verdict.Yes, "")
	b.Key.Recreate()
	wantAnswer(t, run(t, store, writing("", a, b)), verdict.No, "backend b1, which writes")
	wantAnswer(t, run(t, store, options("", a, b)), verdict.Yes, "")
}

func TestPlaintextThatShouldBeEncryptedFails(t *testing.T) {
	t.Parallel()
	a, providers := newBackend("a"), kms("v2", "gateway", "a")+", {identity: {}}"
	store := fake.New(t).Secret("plain", fake.Plaintext).Put("deployments/shop/web", []byte("{}"))
	wantAnswer(t, run(t, store, served(t, "secrets", providers, a)), verdict.No, "1 objects are in the clear")
	wantAnswer(t, run(t, store, served(t, "deployments.apps", providers, a)), verdict.No, "1 objects are in the clear")
	wantAnswer(t, run(t, store, served(t, "configmaps", providers, a)), verdict.Yes, "")
	wantAnswer(t, run(t, store, writing("", a)), verdict.Unknown, "give --encryption-config")
	if verdict.Failed(run(t, store, served(t, "secrets", providers, a)).Findings()) {
		t.Error("doctor refuses the file that is to encrypt them")
	}
}

func TestAWildcardLeavesTheAPIServersOwnRecordsAlone(t *testing.T) {
	t.Parallel()
	a := newBackend("a")
	store := fake.New(t).Secret("a", envelopeOf(t, a)).
		Put("masterleases/10.0.0.1", []byte("k8s\x00")).Put("ranges/serviceips", []byte("k8s\x00"))
	o := served(t, "*.*", kms("v2", "gateway", "a"), a)
	wantAnswer(t, run(t, store, o), verdict.Yes, "")
	wantLost(t, run(t, store.Secret("plain", fake.Plaintext), o), "plain")
}

func TestAnotherClustersObjectsCountOnlyIfTheyNameTheKey(t *testing.T) {
	t.Parallel()
	old, next := newBackend("old"), newBackend("next")
	store := fake.New(t).Secret("a", envelopeOf(t, next)).
		Under("/other").Secret("b", envelopeOf(t, newBackend("theirs")))
	r := run(t, store, options("", old, next))
	wantAnswer(t, r, verdict.Yes, "")
	if !strings.Contains(fmt.Sprint(r.NotChecked), "/other") || verdict.Failed(r.Findings()) {
		t.Errorf("got %q and %v", r.NotChecked, r.Findings())
	}
	wantAnswer(t, run(t, store, options("old", old, next)), verdict.Yes, "")
	store.Secret("c", envelopeOf(t, old))
	wantLost(t, run(t, store, options("old", old, next)), "/other/secrets/default/c")
}
