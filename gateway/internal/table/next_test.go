package table

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

const lease = 24 * time.Hour

func eventNames() map[string]Kind {
	return map[string]Kind{
		"reached": Reached, "recalled": Recalled, "fell-back": FellBack, "opened": Opened,
		"opened-by-retired": OpenedByRetired, "opened-by-rescue": OpenedByRescue, "unanswered": Unanswered,
		"revoked": Revoked, "disowned": Disowned, "refused": Refused, "rescued": Rescued, "used": Used,
		"doubted": Doubted, "server-started": ServerStarted, "tick": Tick,
	}
}

// TestNext runs the files in testdata. Each block is a new row. A line is an event, with the Reach for
// "reached" and an age for "recalled" and "server-started". "wait" lets time pass, and "tick" waits
// until the row is due. After a change, "go test . -rewrite" shows it as a diff.
func TestNext(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, func(t *testing.T, block *datadriven.TestData) string {
			row := Row{Specimen: block.Cmd == "specimen", Peer: block.Cmd == "peer"}
			now := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
			var out strings.Builder
			for line := range strings.SplitSeq(block.Input, "\n") {
				words := strings.Fields(line)
				age, _ := time.ParseDuration(words[len(words)-1]) // It is 0 where there is none.
				if words[0] == "wait" {
					now = now.Add(age)
					continue
				}
				kind, known := eventNames()[words[0]]
				if !known {
					t.Fatalf("%s: there is no event %q", block.Pos, words[0])
				}
				if kind == Tick && row.Due.After(now) {
					now = row.Due
				}
				var effects Effects
				event := Event{Kind: kind, Secret: new(envelope.Secret), At: now.Add(-age), Reach: reachOf(words)}
				row, effects = Next(row, event, now)
				fmt.Fprintf(&out, "%s: %s\n", line, strings.Join(append(describe(row, now), names(effects)...), " "))
			}
			return out.String()
		})
	})
}

func reachOf(words []string) Reach {
	reach := Reach{Retired: slices.Contains(words, "retired"), Locked: slices.Contains(words, "locked"), Lease: lease}
	for name, access := range map[string]Access{"refusing": Refusing, "down": Down, "up": Up} {
		if slices.Contains(words, name) {
			reach.Live = access
		}
	}
	return reach
}

func describe(row Row, now time.Time) []string {
	words := []string{"closed"}
	switch {
	case row.Serves(now):
		words[0] = "serves"
	case row.Secret != nil:
		words[0] = "held"
	}
	if row.Retired() {
		words = append(words, "retired")
	}
	if row.Rescued() {
		words = append(words, "rescued")
	}
	if !row.Due.IsZero() {
		words = append(words, "due="+max(row.Due.Sub(now), 0).String())
	}
	return words
}

func names(effects Effects) (all []string) {
	for i, name := range strings.Fields("ASK REWRAP CACHE UNCACHE STORE FORGET LIST " +
		"REPORT-REVOKED REPORT-EXPIRED REPORT-UNRECOGNISED REPORT-STRANDED") {
		if effects.Has(1 << i) {
			all = append(all, name)
		}
	}
	return all
}
