package keyring

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/trace/noop"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// These tests run on a simulated clock, so their durations are exact.

const (
	secret = "thirty-two bytes of a DEK's seed"
	// apiTimeout is kube-apiserver's default.
	apiTimeout = 3 * time.Second
)

// node is a running keyring.
type node struct {
	*Keyring
	t *testing.T
	// stop returns once the keyring has ended.
	stop func()
	// ended gets the result of Run.
	ended     chan error
	slotsLost atomic.Int32

	countsMu   sync.Mutex
	endangered map[Danger]int
}

func (*node) Attempt(context.Context, string, breaker.Attempt) {}
func (*node) Probe(string, string, error)                      {}
func (n *node) SlotLost(string)                                { n.slotsLost.Add(1) }

func (n *node) KeysEndangered(cause Danger, keks int) {
	n.countsMu.Lock()
	defer n.countsMu.Unlock()
	n.endangered[cause] += keks
}

func (n *node) wantEndangered(cause Danger, keks int) {
	n.t.Helper()
	n.countsMu.Lock()
	defer n.countsMu.Unlock()
	if n.endangered[cause] != keks {
		n.t.Errorf("counted %v, want %d %s", n.endangered, keks, cause)
	}
}

func fakes(names ...string) []*fakebackend.Backend {
	var all []*fakebackend.Backend
	for _, name := range names {
		all = append(all, fakebackend.New(fakebackend.NewKey(name)))
	}
	return all
}

// over returns the default config of an envelope keyring on these backends.
func over(all ...*fakebackend.Backend) Config {
	cfg := Config{Terms: policy.Terms{MinBackends: 1, OutageLease: 24 * time.Hour}}
	for i, b := range all {
		m := policy.Member{Name: b.Info().Key, Backend: b, Legacy: true, OnAccessDenied: policy.Failover}
		m.SettingsID = fmt.Sprintf("%p", b)
		if i == 0 {
			m.OnAccessDenied = policy.Exit
		}
		cfg.Members = append(cfg.Members, m)
	}
	return cfg
}

func direct(b *fakebackend.Backend) Config {
	cfg := over(b)
	cfg.Format = policy.Direct
	return cfg
}

func launch(t *testing.T, cfg Config) *node { return launchWith(t, cfg, Options{}) }

func launchWith(t *testing.T, cfg Config, options Options) *node {
	n := &node{t: t, endangered: map[Danger]int{}, ended: make(chan error, 1)}
	options.Wait = func(context.Context) (func(), func(), error) { return func() {}, func() {}, nil }
	options.IsTrial = func(context.Context) bool { return false }
	cfg.Observer = n
	options.Log, options.Tracer, options.OnChange = slog.New(slog.DiscardHandler), noop.Tracer{}, func() {}
	n.Keyring = New(cfg, options)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { n.ended <- n.Run(ctx) })
	n.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(n.stop)
	return n
}

func start(t *testing.T, cfg Config) *node {
	t.Helper()
	n := launch(t, cfg)
	n.Await(t.Context())
	synctest.Wait()
	return n
}

func (n *node) prepare(cfg Config) (*Reload, error) {
	cfg.Observer = n
	return n.Prepare(n.t.Context(), cfg)
}

func (n *node) reload(cfg Config) error {
	r, err := n.prepare(cfg)
	if err == nil {
		r.Commit()
		r.Await(n.t.Context())
	}
	synctest.Wait()
	return err
}

func (n *node) mustReload(cfg Config) {
	n.t.Helper()
	if err := n.reload(cfg); err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) kek() *kek { return n.snapshot.Load().own }

func (n *node) status() (Status, error) { return n.Status(n.t.Context()) }

func (n *node) wantPhase(want Phase) {
	n.t.Helper()
	if r := n.Report(); r.GetPhase() != string(want) {
		n.t.Fatalf("the phase is %s (%v), want %s", r.GetPhase(), r.GetError(), want)
	}
}

// wantUnreadable demands that key is listed, with words in its cause.
func (n *node) wantUnreadable(key, words string) {
	n.t.Helper()
	all := n.Report().Unreadable
	for _, u := range all {
		if u.Key == key && strings.Contains(u.Cause, words) && u.Count > 0 && u.LastTime != nil {
			return
		}
	}
	n.t.Fatalf("unreadable: %+v; want %s with %q", all, key, words)
}

func (n *node) wantAllReadable() {
	n.t.Helper()
	if all := n.Report().Unreadable; len(all) > 0 {
		n.t.Fatalf("unreadable: %+v", all)
	}
}

// wantAlarms demands just these.
func (n *node) wantAlarms(want ...Alarm) {
	n.t.Helper()
	all := n.Report().GetAlarms()
	if !slices.EqualFunc(all, want, func(a *adminpb.Alarm, want Alarm) bool { return a.GetKind() == string(want) }) {
		n.t.Fatalf("the alarms are %v, want %v", all, want)
	}
}

// readOnly returns cfg with these members decryptOnly.
func readOnly(cfg Config, members ...int) Config {
	cfg.Members = slices.Clone(cfg.Members)
	for _, i := range members {
		cfg.Members[i].DecryptOnly = true
	}
	return cfg
}

func retired(cfg Config, member int) Config {
	cfg = readOnly(cfg, member)
	cfg.Members[member].Retired = true
	return cfg
}

// restartAPIServer is all that the keyring learns of that.
func (n *node) restartAPIServer() {
	advance(time.Second)
	n.ServerSeen(time.Now(), false)
	advance(time.Second)
}

func wantWords(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got %v, want an error with %q", err, word)
		}
	}
}

func (n *node) tryWrite(v1 bool) (backends.Stored, error) {
	ctx, cancel := context.WithTimeout(n.t.Context(), apiTimeout)
	defer cancel()
	out, err := n.Encrypt(ctx, []byte(secret), v1)
	if v1 {
		out.KeyID = ""
	}
	return backends.Stored{V1: v1, Ciphertext: out.Ciphertext, KeyID: out.KeyID, Annotations: out.Annotations}, err
}

func (n *node) write() backends.Stored {
	n.t.Helper()
	stored, err := n.tryWrite(false)
	if err != nil {
		n.t.Fatal(err)
	}
	return stored
}

// read fails the test on a wrong plaintext, and returns any error.
func (n *node) read(stored backends.Stored) error {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), apiTimeout)
	defer cancel()
	plaintext, _, err := n.Decrypt(ctx, stored)
	if err == nil && !bytes.Equal(plaintext, []byte(secret)) {
		n.t.Errorf("wrong plaintext %q", plaintext)
	}
	return err
}

func (n *node) mustRead(stored ...backends.Stored) {
	n.t.Helper()
	for _, s := range stored {
		if err := n.read(s); err != nil {
			n.t.Fatal(err)
		}
	}
}

// keyID fails the test unless Status is ok.
func (n *node) keyID() string {
	n.t.Helper()
	status, err := n.status()
	if err != nil || status.Outage != nil {
		n.t.Fatalf("Status: %v, %v", status.Outage, err)
	}
	return status.KeyID
}

func advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func outage() fakebackend.Fault { return fakebackend.Fail(backends.Outage) }
func denial() fakebackend.Fault { return fakebackend.Fail(backends.Denied) }
