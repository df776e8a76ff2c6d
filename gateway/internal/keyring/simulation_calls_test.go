package keyring

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// simObject is an acknowledged write.
type simObject struct {
	backends.Stored
	plaintext string
	header    *envelope.Header
}

func slotNames(header *envelope.Header) (names []string) {
	for _, slot := range header.Slots {
		names = append(names, slot.Key.Name)
	}
	return names
}

// slotKeys lists the keys and versions behind header, such as "[a@2 b@1]".
func slotKeys(header *envelope.Header) string {
	var keys []string
	for _, slot := range header.Slots {
		keys = append(keys, slot.Key.Name+"@"+slot.Key.Version)
	}
	slices.Sort(keys)
	return fmt.Sprint(keys)
}

// writingSlots names the slots of header whose backends still write on h.
func (h *simHost) writingSlots(header *envelope.Header) []string {
	return slices.DeleteFunc(slotNames(header), func(name string) bool { return name == h.config.readOnly })
}

// write makes one Encrypt call on h and judges the outcome.
func (s *simulation) write(h *simHost) {
	h.mayDrop = h.mayDrop || s.excusesADrop(h)
	err := s.tryWrite(h)
	if err == nil || s.mayLock(h) || h.countUp(h.config.writers()) < s.minBackends {
		return
	}
	if now := h.snapshot.Load(); now.key != nil && h.countUp(h.writingSlots(now.key.Header)) >= s.minBackends {
		s.failf("rule 4: %s cannot write although enough backends of %s are up: %v",
			h.name, slotKeys(now.key.Header), err)
	}
	// The backends that are up hold no slot yet.
	advance(simSettle)
	if err := s.tryWrite(h); err != nil {
		s.failf("rule 4: %s makes no KEK although enough backends are up: %v", h.name, err)
	}
}

func (s *simulation) tryWrite(h *simHost) error {
	o := simObject{plaintext: fmt.Sprint(secret, len(s.stored))}
	o.V1 = len(s.stored)%4 == 0
	out, err := h.Encrypt(s.t.Context(), []byte(o.plaintext), o.V1)
	if err != nil {
		s.counts["failed writes"]++
		return err
	}
	o.Ciphertext, o.Annotations = out.Ciphertext, out.Annotations
	if !o.V1 {
		o.KeyID = out.KeyID
	}
	sealed, err := envelope.Split(o.Ciphertext, o.Annotations, o.V1)
	if err == nil {
		o.header, err = envelope.ParseHeader(sealed.Header)
	}
	if err != nil {
		s.failf("rule 1: %s wrote something malformed: %v", h.name, err)
	}
	s.counts["writes"]++
	s.stored = append(s.stored, o)
	s.checkServed(h, o.header)
	s.checkKeyID(h, out.KeyID, o.header)
	s.checkAge(h, o.header)
	s.checkSuccession(h, o.header)
	h.written, h.mayDrop = o.header, false
	h.mayDrop = s.excusesADrop(h)
	return nil
}

// read makes one Decrypt call on h and judges the outcome.
func (s *simulation) read(h *simHost, o simObject) {
	promised := time.Now().Before(h.promised[string(o.header.Bytes())])
	owed := !s.mayLock(h) && (promised || h.countUp(slotNames(o.header)) > 0)
	switch err := s.decrypt(h.node, o); {
	case err == nil:
		s.counts["reads"]++
		s.checkServed(h, o.header)
	case owed && promised:
		s.failf("lease: %s gave up on a cached KEK of %s early: %v", h.name, slotKeys(o.header), err)
	case owed:
		s.failf("rule 4: %s cannot read although a backend of %s is up: %v", h.name, slotKeys(o.header), err)
	default:
		s.counts["failed reads"]++
	}
}

// decrypt has the API server's deadline.
func (s *simulation) decrypt(n *node, o simObject) error {
	ctx, cancel := context.WithTimeout(s.t.Context(), 3*time.Second)
	defer cancel()
	plaintext, _, err := n.Decrypt(ctx, o.Stored)
	if err == nil && string(plaintext) != o.plaintext {
		s.failf("rule 2: read %q for %q", plaintext, o.plaintext)
	}
	return err
}

// checkServed judges a call that succeeded under header's KEK.
func (s *simulation) checkServed(h *simHost, header *envelope.Header) {
	if s.mustLock(h) {
		s.failf("rule 3: %s serves although its key is %s", h.name, h.links["a"].now())
	}
	if idle := time.Since(h.journal.of(header).to); idle > s.lease+simSettle {
		s.failf("lease: %s serves a KEK that no backend has opened for %v", h.name, idle)
	}
	if h.countUp(slotNames(header)) == 0 {
		s.counts["calls served with no slot's backend up"]++
	}
	// With every backend up for a whole round of reopening, the lease is fresh.
	round := s.reopenEvery() + table.RetryAfter + simSettle
	if !slices.ContainsFunc(simKeyNames(), func(name string) bool { return !h.links[name].upFor(round) }) {
		h.promised[string(header.Bytes())] = time.Now().Add(s.lease - round)
	}
}

func (s *simulation) reopenEvery() time.Duration { return min(time.Hour, s.lease/3) }

func (s *simulation) checkKeyID(h *simHost, keyID string, header *envelope.Header) {
	keys := slotKeys(header)
	if known, seen := s.keysOf[keyID]; (seen && known != keys) || keyID != header.KeyID {
		s.failf("key_id: %s stands for both %s and, on %s, %s", keyID, known, h.name, keys)
	}
	s.keysOf[keyID] = keys
	if len(header.Slots) < s.minBackends {
		s.failf("slots: %s wrote under %s alone", h.name, keys)
	}
}

func (s *simulation) checkAge(h *simHost, header *envelope.Header) {
	// A keyring looks at the age after each probe, and at least hourly.
	age := time.Since(h.journal.of(header).from)
	if age <= simLifetime+min(s.probeInterval, time.Hour)+simSettle {
		return
	}
	if h.countUp(slotNames(header)) == len(header.Slots) {
		s.failf("lifetime: %s writes under a KEK that is %v old, with all of %s up", h.name, age, slotKeys(header))
	}
	s.counts["writes under an overdue KEK"]++
}

// checkSuccession compares header with that of the process's previous write.
func (s *simulation) checkSuccession(h *simHost, header *envelope.Header) {
	if h.written != nil && slices.Equal(h.written.Bytes(), header.Bytes()) {
		return
	}
	s.counts["KEKs"]++
	if h.written == nil {
		return
	}
	if age := time.Since(h.journal.of(h.written).from); s.calm && age < simLifetime {
		s.failf("lifetime: %s replaced a KEK after %v for no reason", h.name, age)
	}
	for _, name := range slotNames(h.written) {
		if !h.mayDrop && name != h.config.readOnly && !slices.Contains(slotNames(header), name) {
			s.failf("slots: %s went from %s to %s, and %s is only %s",
				h.name, slotKeys(h.written), slotKeys(header), name, h.links[name].now())
		}
	}
}

// excusesADrop reports whether h cannot keep its KEK: a backend has refused,
// the lease is over, or too few of the slots' backends still write.
func (s *simulation) excusesADrop(h *simHost) bool {
	if h.written == nil {
		return false
	}
	kept := h.writingSlots(h.written)
	return len(kept) < s.minBackends || time.Since(h.journal.of(h.written).to) > s.lease-simSettle ||
		slices.ContainsFunc(simKeyNames(), func(name string) bool { return h.links[name].mayRefuse() })
}
