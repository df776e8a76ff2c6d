package keyring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// A config strands data if a known header, which the running one may open, has no backend left in it.

// risk is a group of rows that a config must show it can open, by one of them.
type risk struct {
	question
	key     string
	keks    int
	retired bool
}

// atRisk returns the groups that lose a backend to next, and have none left that is known
// to open them. k.mu is held.
func (k *Keyring) atRisk(next lineup) (risks []risk) {
	before, after := k.paths(), next.paths()
	for _, g := range k.groups {
		if g.staysOpen(before, after) {
			continue
		}
		// Rows that their backends have turned down are the last to be tried.
		var sample *entry
		for e := range g.entries {
			if sample == nil || !sample.row.Load().RefusedSince.IsZero() {
				sample = e
			}
		}
		r := risk{key: keyName(g.slots), keks: len(g.entries), retired: sample.row.Load().Retired()}
		r.question = sample.question()
		risks = append(risks, r)
	}
	slices.SortFunc(risks, func(a, b risk) int { return cmp.Compare(a.key, b.key) })
	return risks
}

// staysOpen reports whether, with no call, g is known to be no worse off after a change of paths.
func (g *group) staysOpen(before, after paths) bool {
	formerLive, formerRetired := g.holders(before)
	live, retired := g.holders(after)
	former, remaining := slices.Concat(formerLive, formerRetired), slices.Concat(live, retired)
	leaving := slices.DeleteFunc(slices.Clone(former), remaining.Has)
	if len(leaving) == 0 || g.wasOpenedBy(remaining) {
		return true
	}
	// A retired backend is taken at its word, unless it may be only a namesake of one that leaves.
	return slices.ContainsFunc(retired, func(r readpath.Reader) bool {
		replacesOne := !former.Has(r)
		hasOwnSlot := slices.ContainsFunc(g.slots, func(slot envelope.Slot) bool {
			return r.Holds(slot) && len(leaving.Holders([]envelope.Slot{slot})) == 0
		})
		return replacesOne || hasOwnSlot
	})
}

// checkNothingStrands has next open one row of each group that is at risk.
func checkNothingStrands(ctx context.Context, next lineup, risks []risk) error {
	live := next.paths().live
	trials, ctx := errgroup.WithContext(ctx)
	trials.SetLimit(asksAtOnce)
	for _, r := range risks {
		trials.Go(func() error { return r.refusal(r.ask(ctx, live)) })
	}
	return trials.Wait()
}

func (r risk) refusal(a answer) error {
	clear(a.Plaintext)
	switch {
	case a.err == nil:
		return nil
	case a.event == table.Unanswered:
		return fmt.Errorf("it may strand the data under %s, for which none of its backends answered (%w); "+
			"mend that, or keep the present backend of that key, as retired if need be", r.key, a.err)
	case r.retired:
		return fmt.Errorf("it strands the data under %s, which a running API server may still have cached; "+
			"keep that backend as retired until kube-apiserver has restarted", r.key)
	}
	return fmt.Errorf("it strands the data under %s (%d known KEKs; %w); keep the present backend of that key: "+
		"as decryptOnly until the data is rewrapped, and then as retired", r.key, r.keks, a.err)
}

// ErrKeysLost is in the chain of the error for a config that cannot open what this node last wrote.
var ErrKeysLost = errors.New("the config has lost every key that this node wrote under")

// checkStart keeps a node from writing under new keys alone while its data is under others.
// Only a definite answer stops it.
func (k *Keyring) checkStart(ctx context.Context, record store.Keyring) error {
	wrote := record.Wrote
	if wrote == nil && record.Own != nil {
		wrote = &store.Wrote{Known: store.Known{Header: record.Own.Header}, Writers: record.Own.Writers}
	}
	unchanged := len(record.Configs) > 0 && record.Configs[len(record.Configs)-1] == k.Hash
	if wrote == nil || unchanged {
		return nil
	}
	var q question
	if wrote.Specimen != nil {
		q = specimenQuestion(wrote.Specimen)
	} else {
		header, err := envelope.ParseHeader(wrote.Header)
		if err != nil {
			return nil //nolint:nilerr // A damaged record proves nothing.
		}
		q = question{header: header}
	}
	p := k.snapshot.Load().paths
	live, retired := (&group{slots: q.slots(), specimens: q.specimen != nil}).holders(p)
	wroteIt := func(r readpath.Reader) bool { return slices.Contains(wrote.Writers, r.ID) }
	if len(retired) > 0 || slices.ContainsFunc(live, wroteIt) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*k.AttemptTimeout)
	defer cancel()
	a := q.ask(ctx, p.live)
	clear(a.Plaintext)
	if a.event != table.Disowned {
		return nil
	}
	return fmt.Errorf("keyring %s: %w, %s (%v); put that backend back, as decryptOnly if a new key is to write; "+
		"or, if the cluster was restored or rebuilt under other keys, move %s aside",
		k.Socket, ErrKeysLost, keyName(q.slots()), a.err, k.disk.state.Path())
}
