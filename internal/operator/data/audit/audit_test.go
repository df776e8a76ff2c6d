package audit_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

func newBackend(key string) *fakebackend.Backend { return fakebackend.New(fakebackend.NewKey(key)) }

func envelopeOf(t testing.TB, writers ...backends.Backend) fake.Provider {
	return fake.KMS(t, "gateway", fake.Seed, fake.Envelope(t, false, writers...))
}

// options configures the backends, named b0, b1 and so on, as legacy readers that do not write.
func options(without string, configured ...backends.Backend) audit.Options {
	var ring []policy.Member
	for i, b := range configured {
		ring = append(ring, policy.Member{Name: fmt.Sprint("b", i), Backend: b, Legacy: true, DecryptOnly: true})
	}
	return audit.Options{
		Prefix:   stored.DefaultPrefix,
		Keys:     keysOf(ring),
		Without:  strings.Fields(without),
		MaxNames: 10,
	}
}

func keysOf(rings ...[]policy.Member) *unlock.Keys {
	var keyrings []gateway.Keyring
	for _, ring := range rings {
		keyrings = append(keyrings, gateway.Keyring{Backends: ring})
	}
	keys, _ := unlock.Served(keyrings, "") // Only a file can fail.
	return keys
}

func open(t testing.TB, path string) etcdread.Source {
	snapshot, err := etcdread.OpenSnapshot(path, func(int64, int64) {})
	testbed.Must(t, err)
	t.Cleanup(snapshot.Close)
	return snapshot
}

func run(t testing.TB, store *fake.Store, o audit.Options) *audit.Report {
	r, err := audit.Run(t.Context(), o, open(t, store.Save()))
	testbed.Must(t, err)
	return r
}

// wantLost demands exactly these Secrets, and a verdict to match.
func wantLost(t *testing.T, r *audit.Report, names ...string) {
	t.Helper()
	var got []string
	for _, p := range r.Sources[0].LostObjects {
		got = append(got, strings.TrimPrefix(p.Object, "secrets/default/"))
	}
	if !slices.Equal(got, names) || (r.Answer == verdict.No) != (len(names) > 0) {
		t.Errorf("lost %v with fault %v, want %q", r.Sources[0].LostObjects, r.Fault(), names)
	}
}

func TestCountsByResourceProviderAndKeys(t *testing.T) {
	t.Parallel()
	a, b, key := newBackend("a"), newBackend("b"), make([]byte, 32)
	both := envelopeOf(t, a, b)
	store := fake.New(t).Secret("1", fake.Plaintext).Secret("1", both).Secret("2", both).Secret("3", envelopeOf(t, a)).
		Secret("4", fake.KMS(t, "a:b", fake.GCM, fake.Direct(t, true, a))).Secret("5",
		fake.Static(t, fake.CBC, "key1", key)).
		Secret("6", fake.Plaintext).Secret("gone", fake.Plaintext).Delete("secrets/default/gone").
		Put("example.com/widgets/default/w", []byte("{}")).Put("example.com/widgets/default/w", []byte("{}"))
	s := run(t, store, options("")).Sources[0]
	var got []string
	for _, g := range s.Groups {
		got = append(got, fmt.Sprintln(g.Resource, g.Provider, g.Name, g.Format, g.Keys, g.Objects, g.OldRevisions,
			g.ShortOfSlots))
	}
	want := `secrets aescbc key1  [{aescbc:key1 }] 1 0 false
secrets kms-v1 a:b direct [] 1 0 false
secrets kms-v2 gateway envelope [{fake:a 1}] 1 0 true
secrets kms-v2 gateway envelope [{fake:a 1} {fake:b 1}] 2 0 false
secrets plaintext   [] 1 2 false
widgets.example.com plaintext   [] 1 1 false
`
	if strings.Join(got, "") != want || s.Objects != 7 || s.OldPlaintext != 2 || s.ShortOfSlots != 1 || s.Opened != 0 {
		t.Errorf("got %+v:\n%s", s, strings.Join(got, ""))
	}
	s = run(t, store, writing("", a, b, newBackend("c"))).Sources[0]
	if s.ShortOfSlots != 3 || s.Opened != 4 || s.Lost != 0 {
		t.Errorf("with three configured backends: %+v", s)
	}
}

func TestWithoutKeyNamesWhatWouldBeLost(t *testing.T) {
	t.Parallel()
	old, next, escrow := newBackend("ring/old"), newBackend("next"), newBackend("offline")
	escrow.Type, escrow.WrapOnly = "escrow", true
	store := fake.New(t).Secret("both", envelopeOf(t, old, next)).Secret("only", envelopeOf(t, old)).
		Secret("escrow", envelopeOf(t, old, escrow)).Secret("plain", fake.Plaintext).
		Secret("moved", envelopeOf(t, old)).Secret("moved", envelopeOf(t, next)).
		Secret("static", fake.Static(t, fake.GCM, "key1", make([]byte, 32))).
		Secret("legacy-old", fake.KMS(t, "p", fake.GCM, fake.Direct(t, true, old))).
		Secret("legacy-next", fake.KMS(t, "p", fake.Seed, fake.Direct(t, false, next)))
	for _, spelling := range []string{"ring/old", "fake:ring/old", "old", "ring/OLD", "ring/old/versions/1"} {
		wantLost(t, run(t, store, options(spelling)), "escrow", "legacy-next", "legacy-old", "only")
	}
	wantLost(t, run(t, store, options("b0", old, next, escrow)), "escrow", "legacy-old", "only")
	wantLost(t, run(t, store, options("b0 b1", old, next, escrow)), "both", "escrow", "legacy-next", "legacy-old",
		"moved", "only")
	wantLost(t, run(t, store, options("b2", old, next, escrow)))
	wantLost(t, run(t, store, options("aesgcm:key1", old, next)), "static")
	if r := run(t, store, options("old")); !strings.Contains(r.Sources[0].LostObjects[0].Reason, "escrow slot") {
		t.Errorf("got %v", r.Sources[0].LostObjects)
	}

	// A slot counts only if it opens.
	next.Key.Recreate()
	wantLost(t, run(t, store, options("b0", old, next)), "both", "escrow", "legacy-next", "legacy-old", "moved", "only")
	r := run(t, store, options("", old, next))
	wantLost(t, r, "legacy-next", "moved")
	if dead := r.Sources[0].DeadSlots; len(dead) != 1 || dead[0].Key != "fake:next" || dead[0].Objects != 1 {
		t.Errorf("dead slots: %+v", dead)
	}
}

func TestAKeyThatMatchesNothingIsNotSafe(t *testing.T) {
	t.Parallel()
	old, next := newBackend("old"), newBackend("next")
	store := fake.New(t).Secret("a", envelopeOf(t, old)).Secret("a", envelopeOf(t, next))
	wantLost(t, run(t, store, options("old")))
	wantLost(t, run(t, store.Compact(), options("old", next, old)))
	for _, o := range []audit.Options{options("old"), options("nxet", next, old), options("old nxet", next, old)} {
		if r := run(t, store, o); r.OK || !strings.Contains(r.Fault().Error(), "matches no") {
			t.Errorf("%v: %v", o.Without, r.Fault())
		}
	}
}

func TestDamagedValuesCountAsLost(t *testing.T) {
	t.Parallel()
	a, b := newBackend("a"), newBackend("b")
	for _, v1 := range []bool{true, false} {
		p := fake.KMS(t, "gateway", fake.GCM, fake.Envelope(t, v1, a, b))
		whole, store := p("secrets/default/a", []byte("{}")), fake.New(t).Secret("good", p)
		for size := range whole {
			store.Put(fmt.Sprint("secrets/default/", size), whole[:size])
		}
		s := run(t, store, options("a", a, b)).Sources[0]
		if s.Lost != len(whole) || len(s.LostObjects) != 10 || s.Opened != 1 {
			t.Errorf("%d of %d are lost, %d named, %d opened", s.Lost, len(whole), len(s.LostObjects), s.Opened)
		}
	}
}

func TestEachWrappedKeyIsAskedForOnceAndADeadBackendIsLeftAlone(t *testing.T) {
	t.Parallel()
	dead, alive, store := newBackend("dead"), newBackend("alive"), fake.New(t)
	for i := range 50 {
		p := envelopeOf(t, dead, alive)
		store.Secret(fmt.Sprint("a", i), p).Secret(fmt.Sprint("b", i), p)
	}
	dead.Set(fakebackend.Fail(backends.Outage))
	wantLost(t, run(t, store, options("b0", dead, alive)))
	if alive.Unwraps.Load() != 50 || dead.Unwraps.Load() > 24 {
		t.Errorf("%d calls to the live backend and %d to the dead one", alive.Unwraps.Load(), dead.Unwraps.Load())
	}
	replica := fakebackend.New(dead.Key)
	dead.Others = []backends.Backend{replica}
	wantLost(t, run(t, store, options("b1", dead, alive)))
}
