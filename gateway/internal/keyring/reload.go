package keyring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/policy"
)

// maxConfigs is how many files that were in force are remembered.
const maxConfigs = 16

// Reload is a Config that has shown that it can take over.
type Reload struct {
	keyring *Keyring
	next    lineup
}

// Prepare tries cfg while the running config goes on, and changes nothing. Its error
// names the key and the edit that cures it. Reloads must not overlap.
func (k *Keyring) Prepare(ctx context.Context, cfg Config) (*Reload, error) {
	select {
	case <-k.started:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	running := k.snapshot.Load()
	next := newLineup(cfg, running.members)
	isNew := func(m member) bool { return !running.uses(m.backend) }
	k.configureCalls(lineup{next.Config, next.those(isNew)})
	k.mu.Lock()
	// The way back is always open, unless it strands data.
	wasInForce := slices.Contains(k.record.Configs, cfg.Hash)
	atRisk := k.atRisk(next)
	k.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, answeringLimit+next.AttemptTimeout)
	defer cancel()
	untried := func(m member) bool {
		former, kept := running.memberOf(m.backend)
		return !m.Retired && (!kept || (m.writes() && !former.writes()))
	}
	trials := tryAll(ctx, next.those(untried), func(string) []byte { return readpath.ProbeText() })
	if !wasInForce {
		for _, t := range trials {
			if isNew(t.member) && policy.IsRefusal(t.err) {
				return nil, fmt.Errorf("backend %s (%s) is refused: %w; mend its settings or its rights, "+
					"or make it retired if nothing needs it", t.Name, t.keyLabel(), t.err)
			}
		}
		if err := checkExitIsChosen(running.lineup, next); err != nil {
			return nil, err
		}
	}
	if err := checkNothingStrands(ctx, next, atRisk); err != nil {
		return nil, err
	}
	running = k.snapshot.Load()
	if running.phase.writes() {
		if err := checkServes(running, next, trials); err != nil {
			return nil, fmt.Errorf("it cannot serve, and the running keyring can: %w", err)
		}
	}
	return &Reload{k, next}, nil
}

// trial is the result of one question to a backend. slot is set after a good round trip.
type trial struct {
	member
	slot envelope.Slot
	err  error
}

// tryAll asks members side by side. A writer makes a round trip with
// what plaintext returns for its type, and any other shows that it may unwrap.
func tryAll(ctx context.Context, members []member, plaintext func(backendType string) []byte) []trial {
	trials := make([]trial, len(members))
	var calls sync.WaitGroup
	for i, m := range members {
		trials[i].member = m
		calls.Go(func() {
			if !m.writes() {
				trials[i].err = m.reader().CheckUnwrap(ctx)
				return
			}
			trials[i].slot.Type = m.backend.backendType
			trials[i].slot.Wrapped, trials[i].err = m.reader().RoundTrip(ctx, plaintext(m.backend.backendType))
		})
	}
	calls.Wait()
	return trials
}

// checkExitIsChosen keeps the default from making a standby the backend that ends the process.
func checkExitIsChosen(running, next lineup) error {
	writers := next.those(member.probed)
	for _, m := range writers {
		wasFailover := slices.ContainsFunc(running.members, func(former member) bool {
			same := former.backend == m.backend || (!running.uses(m.backend) && former.Name == m.Name)
			return same && former.OnAccessDenied == policy.Failover
		})
		if wasFailover && m.Defaulted && m.OnAccessDenied == policy.Exit && len(writers) > 1 {
			return fmt.Errorf("backend %s (%s) would go from failover to the default, exit, so that its denial "+
				"stopped the gateway although another backend works; give it onAccessDenied: failover, wait or exit",
				m.Name, m.keyLabel())
		}
	}
	return nil
}

// checkServes fails unless next could write: under the present KEK, or under one that it can make now.
func checkServes(running *snapshot, next lineup, trials []trial) error {
	var slots map[*backend]int
	if running.key != nil && !next.direct() {
		slots = next.assignSlots(running.own.header)
	}
	holding, working := map[keyIdentity]bool{}, map[keyIdentity]bool{}
	var failures []error
	for _, m := range next.those(member.probed) {
		key, err := m.backend.key(), cmp.Or(m.health().Refusal, m.health().Err)
		if i := slices.IndexFunc(trials, func(t trial) bool { return t.backend == m.backend }); i >= 0 {
			key, err = identityOf(trials[i].slot), trials[i].err
		}
		if index, holds := slots[m.backend]; holds && !policy.IsRefusal(err) {
			holding[identityOf(running.own.header.Slots[index])] = true
		}
		if err == nil {
			working[key] = true
			continue
		}
		failures = append(failures, fmt.Errorf("backend %s: %w", m.Name, err))
		if policy.IsRefusal(err) && m.OnAccessDenied != policy.Failover {
			return failures[len(failures)-1]
		}
	}
	if max(len(holding), len(working)) < next.MinBackends {
		return cmp.Or(errors.Join(failures...), errors.New("it has fewer different keys than minBackends"))
	}
	return nil
}

// Commit puts the Config in force, and asks every writing backend afresh.
func (r *Reload) Commit() {
	k := r.keyring
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, m := range k.members {
		if !r.next.uses(m.backend) && m.backend.stopProbes != nil {
			m.backend.stopProbes()
		}
	}
	k.discardDraft()
	k.lineup = r.next
	if k.direct() {
		k.own = nil
	} else if k.own != nil {
		k.own.fresh = false
	}
	k.configureCalls(k.lineup)
	// What still cannot be read is soon listed again.
	k.unreadable.startAfresh(func(*unreadableKey) bool { return true })
	live := k.paths().live
	for e := range k.all() {
		// A backend that stays may be only a namesake of the one that opened it.
		if !e.row.Load().RefusedSince.IsZero() || !e.group.wasOpenedBy(live) {
			k.tell(e, table.Event{Kind: table.Doubted})
		}
	}
	for _, m := range k.members {
		m.backend.requestProbes()
	}
	k.takeOver()
}

// Await returns once the committed Config has the KEK that can be had soon.
func (r *Reload) Await(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, answeringLimit)
	defer cancel()
	r.keyring.outwait(ctx, func(s *snapshot) bool { return s.drafting || s.phase == Starting })
}

// noteConfig records that k.lineup is in force. k.mu is held.
func (k *Keyring) noteConfig() {
	if k.Hash != "" {
		others := slices.DeleteFunc(slices.Clone(k.record.Configs), func(hash string) bool { return hash == k.Hash })
		k.record.Configs = slices.Concat(others[max(0, len(others)-maxConfigs+1):], []string{k.Hash})
	}
	// A backend that is retired anew starts with no alarm.
	k.record.Needed = slices.DeleteFunc(slices.Clone(k.record.Needed), func(key string) bool {
		return !slices.ContainsFunc(k.members, func(m member) bool { return m.Retired && m.keyLabel() == key })
	})
	k.disk.recordChanged()
}
