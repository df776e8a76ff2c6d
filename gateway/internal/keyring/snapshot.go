package keyring

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// snapshot is a decision with all that calls need to follow it. It never changes.
type snapshot struct {
	lineup
	decision
	paths
	// started is false until the directories have been read.
	started bool
	writers []writer
	slots   map[*backend]int

	own *kek
	// key is nil unless own may be written under.
	key *envelope.Key
	// lacksSlot says that a writing backend has no slot in own.
	lacksSlot bool
	// revoked is as in a situation.
	revoked bool

	epoch store.Epoch
	// stored ends once a restart would find the lock or the epoch that this snapshot shows.
	stored barrier

	// fault says why the phase is not one that writes.
	fault error
	// refusal is a confirmed one, if any writer has met one.
	refusal error
	// keepsKeyID says that a fault is an outage, through which the API server
	// may go on writing with the seed that it has.
	keepsKeyID bool

	// superseded is closed once there is a later snapshot.
	superseded chan struct{}
}

// newSnapshot needs k.mu.
func (k *Keyring) newSnapshot() *snapshot {
	facts := k.facts
	s := &snapshot{
		lineup: k.lineup, decision: k.decision, paths: k.paths(), started: !k.began.IsZero(),
		writers: facts.writers, slots: k.slots, own: k.own, key: k.key, revoked: facts.revoked(),
		superseded: make(chan struct{}),
	}
	for _, w := range s.writers {
		if w.health.Refusal != nil && s.refusal == nil {
			s.refusal = fmt.Errorf("backend %s: %w", w.name, w.health.Refusal)
		}
	}
	s.keepsKeyID = s.direct() && s.started && s.refusal == nil
	if s.own != nil {
		s.lacksSlot = facts.slotHolders() < len(facts.writers)
		s.keepsKeyID = s.phase != Starting && !s.revoked && facts.protection() >= s.MinBackends
	}
	switch lockedBy, _ := facts.lockedBy(); {
	case s.phase == Locked:
		s.fault = fmt.Errorf("the keyring is locked by backend %s: %w "+
			"(to go on with other backends instead, set its onAccessDenied to failover)",
			lockedBy.name, lockedBy.health.Refusal)
	case s.phase == Starting:
		s.fault = s.explain("the keyring is starting")
	case s.direct() && s.refusal != nil:
		s.fault = s.refusal
	case s.phase == Unavailable:
		s.fault = s.explain(s.problem)
	}
	return s
}

// explain adds what is wrong with each backend to a summary. The result is an
// outage, unless each failing backend refuses.
func (s *snapshot) explain(summary string) error {
	parts := []string{summary}
	if !s.started {
		parts = append(parts, "it is reading stateDir")
	}
	var kinds []backends.Kind
	for _, w := range s.writers {
		cause := w.health.Err
		if cause == nil && !w.health.Probed() && !w.escrow {
			cause = errNotProbed
		}
		if cause != nil {
			parts = append(parts, fmt.Sprintf("backend %s: %v", w.name, cause))
			kinds = append(kinds, backends.AsError(cause).Kind)
		}
	}
	explained := &backends.Error{Err: errors.New(strings.Join(parts, "; "))}
	if len(kinds) > 0 && !slices.Contains(kinds, backends.Outage) {
		explained.Kind = kinds[len(kinds)-1]
	}
	return explained
}

// settled returns s once whoever sees it can rely on a restart to find what it shows.
func (s *snapshot) settled() *snapshot {
	s.stored.wait()
	return s
}

// pending describes a change of key that is due and not yet made, or is "".
func (s *snapshot) pending() string {
	if len(s.waitsFor) == 0 {
		return ""
	}
	return fmt.Sprintf("a new KEK is due, since %s; it waits for backend %s",
		s.reason, strings.Join(s.waitsFor, " and "))
}

// holdsWrites reports whether Status and Encrypt wait for a later snapshot.
func (s *snapshot) holdsWrites() bool { return !s.admits || (s.phase == Starting && !s.direct()) }

// holdsReads reports whether Decrypt does. A sole backend needs no verdict
// first: if it is revoked, it refuses the call itself.
func (s *snapshot) holdsReads() bool { return !s.started || (!s.admits && len(s.members) > 1) }
