package chaos

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Summary returns the figures of a run as a Markdown table.
func Summary(h *History, v *Verdict) string {
	var out strings.Builder
	row := func(what string, figure int) { fmt.Fprintf(&out, "| %s | %d |\n", what, figure) }
	out.WriteString("| What | Figure |\n| --- | --- |\n")
	row("Faults", len(h.Faults))
	for _, name := range Catalogue() {
		dealt := count(h.Faults, func(f Fault) bool { return f.Name() == name })
		if dealt > 0 {
			row("… "+name, dealt)
		}
	}
	row("Gateway processes", len(h.Processes))
	row("… that exited by themselves", count(h.Processes, func(p Process) bool { return !p.Killed }))
	keks := map[*KEK]bool{}
	for _, c := range h.Calls {
		if c.KEK != nil {
			keks[c.KEK] = true
		}
	}
	row("KEKs written under", len(keks))
	row("Secret writes", count(h.Writes, func(w Write) bool { return w.Secret }))
	row("… acknowledged", count(h.Writes, func(w Write) bool { return w.Secret && w.Acked }))
	row("Secret reads", len(h.Reads))
	row("… answered", count(h.Reads, func(r Read) bool { return r.Err == "" }))
	row("Acknowledged Encrypt calls", count(h.Writes, func(w Write) bool { return !w.Secret && w.Acked }))
	row("Reads after the cold restart", len(h.ReadBack))
	row("Calls to the sockets", len(h.Calls))
	row("… that rule 3 required to fail", v.WhileLocked)
	row("… that rule 4 required to succeed", v.Judged)
	row("… … while the other backend was faulty", v.UnderFault)
	row("… … … and the KEK was new to the node", v.Uncached)
	row("… … during a flood", v.InFlood)
	row("… … while a backend answered near the deadline", v.WhileLate)
	row("… that rule 6 required to succeed", v.FromMemory)
	row("… … Decrypts by a process that no backend had answered", v.RecalledDecrypts)
	row("… … Encrypts by such a process", v.RecalledEncrypts)
	for _, excuse := range slices.Sorted(maps.Keys(v.Excused)) {
		row("… that failed because "+excuse, v.Excused[excuse])
	}
	row("Decrypts of dead data", h.DeadCalls)
	for rule := Durable; rule <= Remembering; rule++ {
		row(fmt.Sprintf("Violations of rule %d", rule), v.Violations[rule])
	}
	return out.String()
}

func count[T any](items []T, match func(T) bool) (n int) {
	for _, item := range items {
		if match(item) {
			n++
		}
	}
	return n
}
