// Package keyring serves Encrypt, Decrypt and Status over a set of backends,
// in the direct or the envelope format. It knows nothing of gRPC.
//
// Its rules are two pure functions: decide, for the KEK that it writes under, and
// [table.Next], for each KEK that it knows. Probes, calls and reloads feed them under one
// mutex. Loops carry their effects out, and calls read the snapshot that results.
package keyring

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
)

// idle is a wait with no end in sight.
const idle = 24 * time.Hour

// Keyring is one socket's keys. It lasts as long as the process.
type Keyring struct {
	Options
	// snapshot and index are all that a call reads while it needs no backend.
	snapshot  atomic.Pointer[snapshot]
	index     index
	repeats   *repeats.Filter
	peerCalls *rate.Limiter

	// started is closed once the directories are read.
	started chan struct{}
	// wake is for the loop in Run, and rowsWake for tendRows.
	wake, rowsWake pause.Signal
	background     sync.WaitGroup

	// mu guards the rest. It is never held while a backend or a disk is waited for.
	mu sync.Mutex
	// life is the context of Run, while probes may start.
	life context.Context
	lineup
	writing
	rows
	unreadable unreadable
	openings   map[string]*opening
	// record is what stateDir is to hold, and disk puts it there.
	record store.Keyring
	disk   disk
}

// New returns a keyring that serves once Run is called.
func New(cfg Config, options Options) *Keyring {
	k := &Keyring{
		Options: options, repeats: repeats.New(time.Minute),
		peerCalls: rate.NewLimiter(peerCallsPerSecond, peerCallBurst),
		started:   make(chan struct{}), wake: pause.NewSignal(), rowsWake: pause.NewSignal(),
		lineup: newLineup(cfg, nil), rows: rows{groups: map[string]*group{}},
		unreadable: newUnreadable(), openings: map[string]*opening{}, disk: newDisk(options),
	}
	k.decision.phase = Starting
	k.snapshot.Store(k.newSnapshot())
	return k
}

// Run probes the backends and keeps the keys fresh until ctx is done. It fails, with
// [ErrKeysLost], only if the config cannot open what this node last wrote.
func (k *Keyring) Run(ctx context.Context) error {
	found, ok := k.readDirectories(ctx)
	if !ok {
		return nil
	}
	k.configureCalls(k.lineup)
	k.recallNotes(found.record.Notes)
	if err := k.checkStart(ctx, found.record); err != nil {
		k.disk.release()
		return err
	}

	k.mu.Lock()
	k.life, k.began = ctx, time.Now()
	k.recall(found)
	k.takeOver()
	k.mu.Unlock()
	close(k.started)
	stopKeeping := k.keepDirectories()
	defer stopKeeping()
	k.background.Go(func() { k.tendRows(ctx) })
	k.background.Go(func() { k.checkReaders(ctx) })

	// Each probe is acted on at once. This loop is for what time alone changes.
	for k.wake.Wait(ctx, k.untilRecheck()) {
		k.mu.Lock()
		if k.untilRecheck() <= 0 {
			k.advance()
		}
		k.mu.Unlock()
	}
	// A reload that is under way starts no further probe once this lock is passed.
	k.mu.Lock()
	k.life = nil
	k.mu.Unlock()
	k.background.Wait()
	return nil
}

func (k *Keyring) untilRecheck() time.Duration {
	if recheck := k.snapshot.Load().recheck; !recheck.IsZero() {
		return time.Until(recheck)
	}
	return idle
}

// takeOver puts k.lineup in force. k.mu is held.
func (k *Keyring) takeOver() {
	k.noteConfig()
	k.advance()
	for _, m := range k.members {
		k.startProbes(m.backend)
	}
}

// advance brings the table and the KEK that is written under up to date, and publishes
// the result. k.mu is held.
func (k *Keyring) advance() {
	previous := k.snapshot.Load()
	k.followReach()
	k.step(time.Now())
	k.followSlots()
	next := k.newSnapshot()
	k.noteSnapshot(next)
	k.snapshot.Store(next)
	close(previous.superseded)
	k.logChanges(previous, next)
	if !next.recheck.IsZero() && (previous.recheck.IsZero() || next.recheck.Before(previous.recheck)) {
		k.wake.Raise()
	}
	k.OnChange()
}

func (k *Keyring) logChanges(previous, next *snapshot) {
	if pending := next.pending(); next.action == noDraft && pending != "" && pending != previous.pending() {
		k.Log.Warn(pending)
	}
	if next.phase == previous.phase {
		return
	}
	log := k.Log.With("phase", next.phase, "from", previous.phase)
	switch {
	case next.phase == Locked:
		log.Error("keyring locked", "error", next.fault)
	case previous.phase == Locked:
		log.Info("keyring unlocked")
	case next.phase == Unavailable:
		log.Error("phase changed", "error", next.fault)
	case next.phase == Degraded, next.phase == Cached:
		log.Warn("phase changed")
	default:
		log.Info("phase changed")
	}
}

// Denial returns whether the keyring is locked and, if a backend's denial has
// outlasted grace and calls for an exit, that denial.
func (k *Keyring) Denial(grace time.Duration) (locked bool, exit error) {
	s := k.snapshot.Load().settled()
	for _, w := range s.writers {
		if w.locking() && w.health.Exits(w.onDenied, grace) {
			return true, w.health.Err
		}
	}
	return s.phase == Locked, nil
}
