package keyring

import (
	"errors"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/policy"
)

// member is a backend in the part that one config gives it.
type member struct {
	policy.Member
	backend *backend
}

func (m member) writes() bool { return !m.DecryptOnly }

// probed reports whether m writes and can prove that it reads.
func (m member) probed() bool { return m.writes() && !m.backend.escrow }

func (m member) health() policy.Health { return m.backend.spokesman().Health() }

func (m member) locks() bool { return m.probed() && m.health().Locks(m.OnAccessDenied) }

// keyLabel names m's key as it is configured. Keys in several places may share it.
func (m member) keyLabel() string { return m.backend.backendType + ":" + m.Backend.Info().Key }

// id stays the same for as long as m's settings do, whatever its part.
func (m member) id() string { return m.keyLabel() + "#" + m.SettingsID }

// access is what m's probes say of asking it in the background.
func (m member) access() table.Access {
	reads := func(l *location) bool { return l.Health().Probed() && l.Health().Reads() }
	switch {
	case !m.probed():
		return table.Up
	case m.health().Refusal != nil:
		return table.Refusing
	case slices.ContainsFunc(m.backend.locations, reads):
		return table.Up
	}
	return table.Down
}

func (m member) reader() readpath.Reader {
	b := m.backend
	return readpath.Reader{
		Backend: b.calls, ID: m.id(), Type: b.backendType, WrapOnly: b.escrow, Legacy: m.Legacy, Key: b.key().Key,
	}
}

// lineup is a Config over the backends that carry it out. It never changes.
type lineup struct {
	*Config
	members []member
}

// newLineup returns cfg over the backends of previous that it keeps, and over new ones for the rest.
func newLineup(cfg Config, previous []member) lineup {
	l := lineup{Config: cfg.withDefaults()}
	for _, m := range cfg.Members {
		// A backend that is listed twice is kept once.
		i := slices.IndexFunc(previous, func(p member) bool { return p.Backend == m.Backend && !l.uses(p.backend) })
		if i >= 0 {
			l.members = append(l.members, member{m, previous[i].backend})
		} else {
			l.members = append(l.members, member{m, newBackend(m.Backend)})
		}
	}
	return l
}

func (l lineup) memberOf(b *backend) (member, bool) {
	i := slices.IndexFunc(l.members, func(m member) bool { return m.backend == b })
	if i < 0 {
		return member{}, false
	}
	return l.members[i], true
}

func (l lineup) uses(b *backend) bool {
	return slices.ContainsFunc(l.members, func(m member) bool { return m.backend == b })
}

// those returns the members that match.
func (l lineup) those(match func(member) bool) []member {
	return slices.DeleteFunc(slices.Clone(l.members), func(m member) bool { return !match(m) })
}

// writerIDs identifies the settings of the writing backends.
func (l lineup) writerIDs() (ids []string) {
	for _, m := range l.those(member.writes) {
		ids = append(ids, m.id())
	}
	slices.Sort(ids)
	return ids
}

// paths is the two ways to read. A retired backend is asked only when no other opens the data.
type paths struct{ live, retired readpath.Path }

var errOnlyRetiredNamesIt = errors.New("only a retired backend names the data's key")

func (l lineup) paths() paths {
	var p paths
	bar := func(key string) error {
		switch {
		case p.live.Names(key):
			return nil
		case p.retired.Names(key):
			return errOnlyRetiredNamesIt
		}
		return l.barForeign(key)
	}
	for _, m := range l.members {
		r := m.reader()
		if m.Retired {
			r.Bar = l.barForeign
			p.retired = append(p.retired, r)
		} else {
			r.Bar = bar
			p.live = append(p.live, r)
		}
	}
	return p
}

func (l lineup) barForeign(key string) error {
	if l.NamedElsewhere == nil {
		return nil
	}
	if socket := l.NamedElsewhere(key); socket != "" {
		return fmt.Errorf("the data is under %s, which only the keyring on %s names; "+
			"if this keyring is meant to read it, list that key here as decryptOnly", key, socket)
	}
	return nil
}

// assignSlots returns the index of each writing member's slot in header. A
// header names keys and no backends, and an alias or a namesake holds several
// keys, so the closest matches are made first.
func (l lineup) assignSlots(header *envelope.Header) map[*backend]int {
	holds := func(m member, slot envelope.Slot) bool {
		return slot.Type == m.backend.backendType && m.Backend.Holds(slot.Key)
	}
	sameKey := func(m member, slot envelope.Slot) bool { return m.backend.key() == identityOf(slot) }
	sameName := func(m member, slot envelope.Slot) bool {
		return holds(m, slot) && slices.Contains([]string{m.backend.key().Name, m.Backend.Info().Key}, slot.Key.Name)
	}
	rounds := []struct {
		writers bool
		matches func(member, envelope.Slot) bool
	}{{true, sameKey}, {false, sameKey}, {true, sameName}, {false, sameName}, {true, holds}}

	assigned, taken := map[*backend]int{}, map[int]bool{}
	for _, round := range rounds {
		for _, m := range l.members {
			if _, done := assigned[m.backend]; done || m.writes() != round.writers {
				continue
			}
			for i, slot := range header.Slots {
				if !taken[i] && round.matches(m, slot) {
					assigned[m.backend], taken[i] = i, true
					break
				}
			}
		}
	}
	for _, m := range l.members {
		if !m.writes() {
			delete(assigned, m.backend)
		}
	}
	return assigned
}
