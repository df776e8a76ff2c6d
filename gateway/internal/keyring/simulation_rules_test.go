package keyring

import (
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	// simLifetime is the documented lifetime of a KEK.
	simLifetime = 90 * 24 * time.Hour
	simGrace    = 15 * time.Second
	// simGoroutines is a host's share: its loops, its probes, and the reopenings under way.
	simGoroutines = 48
)

func (s *simulation) mayLock(h *simHost) bool {
	return s.onDenied != policy.Failover && h.links["a"].mayRefuse()
}

func (s *simulation) mustLock(h *simHost) bool {
	l := h.links["a"]
	return s.mayLock(h) && l.now().refuses() && time.Since(l.since) > s.probeInterval+simSettle
}

// supervise checks h's lock, and restarts h if it asks to exit.
func (s *simulation) supervise(h *simHost) {
	// Let every goroutine finish what it does at this instant.
	advance(0)
	locked, exit := h.Denial(simGrace)
	switch {
	case locked && !s.mayLock(h):
		s.failf("rule 3: %s is locked with no refusal: %v", h.name, h.Report().GetError())
	case exit != nil && (s.onDenied != policy.Exit || !h.links["a"].deniedFor(simGrace)):
		s.failf("rule 3: %s exits with no confirmed denial: %v", h.name, exit)
	case locked:
		s.counts["locks seen"]++
		_, statusErr := h.status()
		_, writeErr := h.tryWrite(false)
		if statusErr == nil || writeErr == nil || s.decrypt(h.node, s.stored[len(s.stored)-1]) == nil ||
			h.Report().CachedKeys > 0 {
			s.failf("rule 3: %s serves or keeps keys while locked", h.name)
		}
	}
	if h.slotsLost.Load() > 0 {
		s.failf("slots: %s reports a lost slot, but no key was destroyed", h.name)
	}
	if exit != nil {
		s.note("exits", "%s exits and is restarted", h.name)
		s.restart(h)
	}
}

// checkBounds looks for what should have been let go.
func (s *simulation) checkBounds() {
	if n := runtime.NumGoroutine() - s.goroutines; n > simGoroutines*len(s.hosts) {
		s.failf("bounds: %d goroutines", n)
	}
	for _, h := range s.hosts {
		h.mu.Lock()
		open := h.byRecentUse(func(e *entry) bool { return e.row.Load().Secret != nil })
		h.mu.Unlock()
		// A pass over the table may wait for a hanging backend at each row.
		limit := s.lease + s.reopenEvery() + 2*table.RetryAfter + time.Duration(len(open))*simSettle/4
		for _, e := range open {
			if idle := time.Since(h.journal.of(e.header()).to); idle > limit {
				s.failf("bounds: %s keeps a KEK that no backend has opened for %v", h.name, idle)
			}
		}
	}
}

// checkAgreement needs every fault to have ended a round of probes ago.
func (s *simulation) checkAgreement() {
	var keys []string
	for _, name := range s.want.writers() {
		keys = append(keys, fmt.Sprint(name, "@", s.versions[name]))
	}
	for _, h := range s.hosts {
		s.write(h)
		r, first := h.Report(), s.hosts[0].written.KeyID
		if r.Error != nil || r.GetKeyId() != first || h.written.KeyID != first ||
			slotKeys(h.written) != fmt.Sprint(keys) {
			s.failf("rule 5: %s has key_id %s over %s (error: %v); want %s over %v",
				h.name, r.GetKeyId(), slotKeys(h.written), r.GetError(), first, keys)
		}
	}
}

// checkStored reads every write on every host after a cold restart, and then
// through each of its slots alone.
func (s *simulation) checkStored() {
	for _, h := range s.hosts {
		s.restart(h)
		for i, o := range s.stored {
			if err := s.decrypt(h.node, o); err != nil {
				s.failf("rule 1: %s cannot read write %d: %v", h.name, i, err)
			}
		}
		h.stop()
	}
	for _, name := range simKeyNames() {
		n := start(s.t, over(s.hosts[0].links[name].dial().Backend))
		for i, o := range s.stored {
			if err := s.decrypt(n, o); err != nil && slices.Contains(slotNames(o.header), name) {
				s.failf("rule 1: key %s alone cannot read write %d: %v", name, i, err)
			}
		}
		n.stop()
	}
}
