package chaos

import (
	"fmt"
	"maps"
	"slices"
)

// Rule is the number of a rule in docs/internals/architecture.md.
type Rule int

// The rules.
const (
	Durable Rule = iota + 1
	Faithful
	Locking
	Available
	Converging
	Remembering
)

// examples is how many violations of a rule a Verdict spells out.
const examples = 5

// Verdict is what Check found.
type Verdict struct {
	// Violations counts by rule. Examples describes the first few of each.
	Violations map[Rule]int
	Examples   []string
	// WhileLocked counts the calls that rule 3 required to fail.
	WhileLocked int
	// Judged counts the calls that rule 4 required to succeed. UnderFault are
	// those made while the other backend was faulty, and Uncached those of them
	// whose KEK the node had not yet used.
	Judged, UnderFault, Uncached int
	// InFlood and WhileLate are the judged calls that met a flood, and replies near the deadline.
	InFlood, WhileLate int
	// FromMemory counts the calls that rule 6 required to succeed. The Recalled
	// ones went to a process that no backend had ever answered.
	FromMemory, RecalledDecrypts, RecalledEncrypts int
	// Excused counts the failed calls by the allowance that covers them.
	Excused map[string]int
}

// Check judges a history by the six rules.
func Check(h *History) *Verdict {
	v := &Verdict{Violations: map[Rule]int{}, Excused: map[string]int{}}
	writes := map[string][]Write{}
	for _, w := range h.Writes {
		writes[w.Name] = append(writes[w.Name], w)
	}
	v.checkDurable(h, writes)
	v.checkFaithful(h, writes)
	for _, l := range lives(h) {
		v.checkExit(l)
		v.checkLocked(l)
		v.checkAvailable(l)
		v.checkNoLoss(l, h.Samples)
	}
	if !h.Setup.Converged(h.Settled) || len(h.Settled) < len(h.Setup.Policies) {
		v.violate(Converging, "the nodes, and last a new gateway, ended as %+v", h.Settled)
	}
	return v
}

// Broken returns the rules that were violated, in order.
func (v *Verdict) Broken() []Rule { return slices.Sorted(maps.Keys(v.Violations)) }

func (v *Verdict) violate(rule Rule, format string, args ...any) {
	v.Violations[rule]++
	if v.Violations[rule] <= examples {
		v.Examples = append(v.Examples, fmt.Sprintf("rule %d: ", rule)+fmt.Sprintf(format, args...))
	}
}

func (v *Verdict) checkDurable(h *History, writes map[string][]Write) {
	type place struct {
		node int
		name string
	}
	back := map[place]Read{}
	for _, r := range h.ReadBack {
		back[place{r.Node, r.Name}] = r
	}
	for _, name := range h.Acknowledged() {
		var acked string
		var unsure []string
		for _, w := range writes[name] {
			if w.Acked {
				acked = w.Value
			} else {
				unsure = append(unsure, w.Value)
			}
		}
		for node := range h.Setup.Policies {
			r, read := back[place{node, name}]
			switch {
			case !read:
				v.violate(Durable, "%s was not read back on node %d", name, node)
			case r.Err != "":
				v.violate(Durable, "%s is unreadable on node %d: %s", name, node, r.Err)
			case r.Value != acked && !slices.Contains(unsure, r.Value):
				v.violate(Durable, "%s reads %q on node %d, but %q was acknowledged", name, r.Value, node, acked)
			}
		}
	}
}

// Acknowledged returns each name that has an acknowledged write.
func (h *History) Acknowledged() (names []string) {
	seen := map[string]bool{}
	for _, w := range h.Writes {
		if w.Acked && !seen[w.Name] {
			seen[w.Name], names = true, append(names, w.Name)
		}
	}
	return names
}

func (v *Verdict) checkFaithful(h *History, writes map[string][]Write) {
	written := func(name, value string) bool {
		return slices.ContainsFunc(writes[name], func(w Write) bool { return w.Value == value })
	}
	for _, c := range h.Calls {
		if c.Decrypt && c.Err == "" && !written(c.Name, c.Value) {
			v.violate(Faithful, "process %d decrypted %s to %q at %v", c.Process, c.Name, c.Value, c.End)
		}
	}
	if h.DeadOpened > 0 {
		v.violate(Faithful, "%d values under a deleted key were decrypted", h.DeadOpened)
	}
	for _, r := range slices.Concat(h.Reads, h.ReadBack) {
		if r.Err == "" && !written(r.Name, r.Value) {
			v.violate(Faithful, "node %d read %s as %q, which was never written", r.Node, r.Name, r.Value)
		}
	}
}

// checkNoLoss is the part of rule 5 that the final key_id cannot show, since a
// restart or a new generation forgets a lost slot.
func (v *Verdict) checkNoLoss(l *life, samples []Sample) {
	if !slices.ContainsFunc(l.faults, Fault.deniesSome) {
		return
	}
	for _, s := range samples {
		if s.Process == l.id && s.SlotsLost > 0 {
			v.violate(Converging, "a slot was counted as lost: %s", l.describe(Span{s.At, s.At}))
			return
		}
	}
}

// Converged reports whether all serve under one key_id with a slot on each backend.
func (s Setup) Converged(states []State) bool {
	return !slices.ContainsFunc(states, func(state State) bool {
		return state.Err != "" || state.KeyID != states[0].KeyID || state.Slots != len(s.Backends)
	})
}

func allBackends() []Backend { return []Backend{AWS, Vault} }
