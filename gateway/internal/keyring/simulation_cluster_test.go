package keyring

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
)

// simulation is three hosts over three shared keys, and what they have stored.
// Only the test's own goroutine uses it.
type simulation struct {
	simProfile
	t *testing.T
	// faults draws the schedule and picks the traffic, so that a call's outcome
	// does not shift the schedule.
	faults, picks *rand.Rand
	began         time.Time
	goroutines    int

	keys     map[string]*fakebackend.Key
	versions map[string]int
	// onDenied is what a denial of key "a" does. The others fail over.
	onDenied    policy.OnDenied
	minBackends int
	// want is the config file, which a host takes at a reload or a restart.
	want  simConfig
	hosts []*simHost
	// calm is set from when the hosts agree until the next event.
	calm bool

	stored []simObject
	// keysOf holds the keys behind each key_id.
	keysOf  map[string]string
	history []string
	counts  map[string]int
}

// simConfig is the part of the config that reloads change.
type simConfig struct {
	// order has a letter for each key.
	order      string
	generation uint64
	// readOnly is the decryptOnly key, if any.
	readOnly string
}

func (c simConfig) writers() []string {
	return slices.DeleteFunc(simKeyNames(), func(name string) bool { return name == c.readOnly })
}

func simKeyNames() []string { return []string{"a", "b", "c"} }

// simHost is a machine and the keyring that runs on it.
type simHost struct {
	*node
	name    string
	config  simConfig
	links   map[string]*simLink
	clients map[string]*simBackend
	journal *simJournal

	// written is the header of the process's latest write.
	written *envelope.Header
	// mayDrop says that, since that write, something has allowed a new KEK to
	// go without a backend that is in an outage.
	mayDrop bool
	// promised says until when a cached KEK must serve through any outage.
	promised map[string]time.Time
}

func newSimulation(t *testing.T, p simProfile, seed uint64) *simulation {
	s := &simulation{
		simProfile: p, t: t, began: time.Now(), goroutines: runtime.NumGoroutine(),
		//nolint:gosec // The length is positive.
		faults: rand.New(rand.NewPCG(seed, uint64(p.length))), picks: rand.New(rand.NewPCG(seed, 0)),
		keys: map[string]*fakebackend.Key{}, versions: map[string]int{}, keysOf: map[string]string{},
		counts:      map[string]int{},
		onDenied:    []policy.OnDenied{policy.Exit, policy.Failover, policy.Wait}[seed%3],
		minBackends: []int{1, 2}[seed%2],
		want:        simConfig{order: "abc"},
	}
	for _, name := range simKeyNames() {
		s.keys[name], s.versions[name] = fakebackend.NewKey(name), 1
	}
	for i := range 3 {
		h := &simHost{
			name:    fmt.Sprint("host", i),
			links:   map[string]*simLink{},
			journal: &simJournal{opened: map[string]simSpan{}},
		}
		for _, name := range simKeyNames() {
			h.links[name] = newSimLink(s.keys[name], time.Duration(s.faults.Float64()*float64(p.latency)), h.journal)
		}
		s.hosts = append(s.hosts, h)
		s.restart(h)
	}
	return s
}

func (s *simulation) configOver(clients map[string]*simBackend) Config {
	cfg := Config{Terms: policy.Terms{
		MinBackends: s.minBackends,
		OutageLease: s.lease,
		Generation:  s.want.generation,
		Settings:    policy.Settings{ProbeInterval: s.probeInterval},
	}}
	for name := range strings.SplitSeq(s.want.order, "") {
		m := policy.Member{
			Name: name, Backend: clients[name], SettingsID: fmt.Sprintf("%p", clients[name]),
			DecryptOnly: name == s.want.readOnly, OnAccessDenied: policy.Failover,
		}
		if name == "a" {
			m.OnAccessDenied = s.onDenied
		}
		cfg.Members = append(cfg.Members, m)
	}
	return cfg
}

func (h *simHost) dial() map[string]*simBackend {
	clients := map[string]*simBackend{}
	for name, l := range h.links {
		clients[name] = l.dial()
	}
	return clients
}

func (s *simulation) restart(h *simHost) {
	if h.node != nil {
		h.stop()
	}
	h.config, h.clients, h.written, h.promised = s.want, h.dial(), nil, map[string]time.Time{}
	h.node = start(s.t, s.configOver(h.clients))
}

// reload has h take the config file. With redial, its backends are new ones,
// as after a change of address.
func (s *simulation) reload(h *simHost, redial bool) {
	clients, allUp := h.clients, h.allUp()
	if redial {
		clients = h.dial()
	}
	err := h.reload(s.configOver(clients))
	switch {
	case err == nil:
		h.config, h.clients = s.want, clients
	case allUp:
		s.failf("%s refused a reload with every backend up: %v", h.name, err)
	default:
		s.note("refused reloads", "%s refuses", h.name)
	}
}

func (h *simHost) allUp() bool { return h.countUp(simKeyNames()) == len(h.links) }

func (h *simHost) countUp(names []string) (n int) {
	for _, name := range names {
		if h.links[name].up() {
			n++
		}
	}
	return n
}

// note adds an event to the history and counts it.
func (s *simulation) note(kind, format string, args ...any) {
	s.counts[kind]++
	s.history = append(s.history, fmt.Sprintf("%v: ", time.Since(s.began))+fmt.Sprintf(format, args...))
}

func (s *simulation) failf(format string, args ...any) {
	s.t.Helper()
	s.t.Fatalf("at %v, %s\nminBackends %d, onAccessDenied %s; the latest events:\n%s",
		time.Since(s.began), fmt.Sprintf(format, args...),
		s.minBackends, s.onDenied, strings.Join(s.history[max(0, len(s.history)-30):], "\n"))
}
