package audit_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// served gives each backend a keyring at /KEY.sock, and one resource these providers.
func served(t *testing.T, resource, providers string, configured ...backends.Backend) audit.Options {
	var rings []gateway.Keyring
	for _, b := range configured {
		name := b.Info().Key
		rings = append(rings, gateway.Keyring{
			Listen: "/" + name + ".sock", Backends: []policy.Member{{Name: name, Backend: b, Legacy: true}},
		})
	}
	keys, err := unlock.Served(rings, testbed.WriteFile(t, "encryption.yaml", fmt.Appendf(nil,
		"apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\n"+
			"resources: [{resources: [%q], providers: [%s]}]", resource, providers)))
	testbed.Must(t, err)
	return audit.Options{Keys: keys, MaxNames: 10}
}

func kms(version, name, socket string) string {
	return fmt.Sprintf(`{kms: {apiVersion: %s, name: %s, endpoint: "unix:///%s.sock"}}`, version, name, socket)
}

func TestAFileThatCannotReadTheDataFails(t *testing.T) {
	t.Parallel()
	const identity = "{identity: {}}, "
	a, b := newBackend("a"), newBackend("b")
	store := fake.New(t).Secret("kms", envelopeOf(t, a)).Secret("plain", fake.Plaintext)
	for _, c := range []struct{ resource, providers, lost, why string }{
		{"secrets", identity + kms("v2", "gateway", "a"), "", ""},
		{"*.", identity + kms("v2", "gateway", "a"), "", ""},
		{"secrets", identity + kms("v2", "renamed", "a"), "kms", `no kms provider "gateway"`},
		{"secrets", identity + kms("v1", "gateway", "a"), "kms", "with apiVersion v2"},
		{"secrets", "{identity: {}}", "kms", "no kms provider"},
		{"secrets", kms("v2", "gateway", "a"), "plain", "no identity provider"},
		{"*.apps", kms("v2", "gateway", "a"), "kms", "covers secrets"},
		{"secrets", identity + kms("v2", "gateway", "b"), "kms", "the keyring at the socket"},
		{"secrets", identity + kms("v2", "gateway", "c"), "kms", "where no keyring"},
	} {
		r := run(t, store, served(t, c.resource, c.providers, a, b))
		wantLost(t, r, strings.Fields(c.lost)...)
		if !strings.Contains(fmt.Sprint(r.Sources[0].LostObjects), c.why) || (r.Verdict == audit.Proven) != r.OK ||
			verdict.Failed(r.Findings()) == r.OK || !strings.Contains(fmt.Sprint(r.Findings()), c.why) {
			t.Errorf("%+v: %s, %v", c, r.Verdict, r.Findings())
		}
	}

	// A slot that only another keyring opens saves nothing.
	o := served(t, "secrets", kms("v2", "gateway", "a"), a, b)
	o.Without = []string{"a"}
	wantLost(t, run(t, fake.New(t).Secret("both", envelopeOf(t, a, b)), o), "both")
}

func TestKeysThatDifferAfterAColonAreToldApart(t *testing.T) {
	t.Parallel()
	const first, second, secret = "k-2026-05-06T07:08:09Z", "k-2026-05-06T07:30:00Z", "AAAAAAAAAAAAAAAAAAAAAA=="
	store := fake.New(t).Secret("a", fake.Static(t, fake.GCM, first, make([]byte, 16)))
	with := served(t, "secrets",
		fmt.Sprintf("{aesgcm: {keys: [{name: %q, secret: %q}, {name: %q, secret: %[2]q}]}}", first, secret, second))
	for _, o := range []audit.Options{with, options("")} {
		for _, name := range []string{first, "aesgcm:" + first} {
			o.Without = []string{name}
			wantLost(t, run(t, store, o), "a")
		}
	}
	with.Without = []string{second}
	r := run(t, store, with)
	wantLost(t, r)
	if name := r.Sources[0].Groups[0].Name; name != first {
		t.Errorf("the key is shown as %q", name)
	}
}

func TestAWrongCBCKeyThatComesFirstSpoilsAnObject(t *testing.T) {
	t.Parallel()
	const wrong, right = "{name: k, secret: AAAAAAAAAAAAAAAAAAAAAA==}", "{name: k, secret: AQEBAQEBAQEBAQEBAQEBAQ==}"
	p, store := fake.Static(t, fake.CBC, "k", bytes.Repeat([]byte{1}, 16)), fake.New(t)
	// The wrong key passes for one in 256.
	for i := range 6000 {
		store.Secret(fmt.Sprint(i), p)
	}
	wantLost(t, run(t, store, served(t, "secrets", "{aescbc: {keys: ["+right+", "+wrong+"]}}")))
	r := run(t, store, served(t, "secrets", "{aescbc: {keys: ["+wrong+", "+right+"]}}"))
	if r.OK || !strings.Contains(r.Sources[0].LostObjects[0].Reason, "garbage") {
		t.Errorf("got %v", r.Sources[0].LostObjects)
	}
}

func TestAReportSaysWhatItCouldNotTell(t *testing.T) {
	t.Parallel()
	store := fake.New(t).Secret("a", envelopeOf(t, newBackend("a")))
	for _, o := range []audit.Options{options(""), served(t, "secrets", kms("v2", "gateway", "a"))} {
		r := run(t, store, o)
		if r.Verdict != audit.Assumed || r.Sources[0].SlotsChecked ||
			strings.Contains(fmt.Sprint(r.Proven), "decrypted") ||
			!strings.Contains(r.Assumed[0], "Give --config") ||
			!strings.Contains(r.NotChecked[0], "etcdctl defrag") ||
			r.Findings()[0].Result != verdict.Warn {
			t.Errorf("got %+v", r)
		}
	}
}

func TestASampleBoundsTheCallsAndSaysSo(t *testing.T) {
	t.Parallel()
	a, store := newBackend("a"), fake.New(t)
	for i := range 30 {
		store.Secret(fmt.Sprint(i), fake.KMS(t, "old", fake.GCM, fake.Direct(t, true, a)))
	}
	o := served(t, "secrets", kms("v1", "old", "a"), a)
	o.Sample = 3
	got := run(t, store, o).Findings()[0]
	if got.Result != verdict.Warn || !strings.Contains(got.Detail, "3 objects open; 27 more") || a.Unwraps.Load() > 3 {
		t.Errorf("%d calls gave %+v", a.Unwraps.Load(), got)
	}
}

func TestThePrefixIsFoundAndAGivenOneHidesNothing(t *testing.T) {
	t.Parallel()
	store := fake.New(t).Under("/one").Secret("a", fake.Plaintext).
		Under("/two/x").Secret("b", fake.Plaintext).Secret("c", fake.Static(t, fake.CBC, "k", make([]byte, 32)))
	o := options("")
	o.Prefix = ""
	s := run(t, store, o).Sources[0]
	if s.Objects != 3 || !slices.Equal(s.Prefixes, stored.Prefixes{"/one", "/two/x"}) {
		t.Errorf("got %+v", s)
	}
	o.Prefix = "/one"
	if r := run(t, store, o); r.Sources[0].Objects != 2 || !strings.Contains(fmt.Sprint(r.NotChecked), "/two/x") {
		t.Errorf("got %+v", r)
	}
	o.Prefix = stored.DefaultPrefix
	_, err := audit.Run(t.Context(), o, open(t, store.Save()))
	if err == nil || !strings.Contains(err.Error(), "/two/x") {
		t.Errorf("got %v", err)
	}
}
