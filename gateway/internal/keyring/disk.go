package keyring

import (
	"context"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	// diskLimit is how long a call waits for a directory.
	diskLimit = 500 * time.Millisecond
	// checkInterval is how often the directories are looked at and repaired.
	checkInterval = 5 * time.Second
	// reorderInterval is how often the table is stored for its order of use alone.
	reorderInterval = time.Hour
	// stopLimit is how long a disk that hangs holds up the end of the process.
	stopLimit = 3 * time.Second
)

// disk is what the two directories have yet to be told. Each has a goroutine of its own, so that a disk
// which hangs delays no removal from the key cache. Only those touch state, keys and rescues.
// Keyring.mu guards the rest.
type disk struct {
	// state is nil without stateDir, and keys without keyCacheDir.
	state *store.State
	keys  *store.KeyCache
	// rescues is what stateDir has of them.
	rescues map[string]store.Known

	stateHealth, keysHealth directoryHealth
	stateRound, keysRound   round
	// rowChanges counts the changes to the table that stateDir must have.
	rowChanges uint64
	// keyChanges has nil for a KEK that must leave the key cache.
	keyChanges map[string]*store.CachedKey
	// urgent is for the latest lock, revocation or epoch.
	urgent barrier
}

type directoryHealth struct {
	setting, path string
	// problem says why it cannot be used now, and damage what could not be read at the start.
	problem, damage error
}

// round is the next turn of a directory's goroutine.
type round struct {
	wake pause.Signal
	done chan struct{}
}

func newRound() round { return round{pause.NewSignal(), make(chan struct{})} }

// begin returns what to close once all that came before is stored.
func (r *round) begin() (done chan struct{}) {
	done, r.done = r.done, make(chan struct{})
	return done
}

// barrier is rounds to wait for, until a time.
type barrier struct {
	rounds []chan struct{}
	until  time.Time
}

func (r *round) request() barrier {
	r.wake.Raise()
	return barrier{[]chan struct{}{r.done}, time.Now().Add(diskLimit)}
}

func (b barrier) wait() {
	for _, done := range b.rounds {
		if left := time.Until(b.until); left > 0 {
			pause.Signal(done).Wait(context.Background(), left)
		}
	}
}

func newDisk(o Options) disk {
	d := disk{
		stateHealth: directoryHealth{setting: "stateDir", path: o.StateDir},
		keysHealth:  directoryHealth{setting: "keyCacheDir", path: o.KeyCacheDir},
		stateRound:  newRound(), keysRound: newRound(),
		keyChanges: map[string]*store.CachedKey{}, rescues: map[string]store.Known{},
	}
	if o.StateDir != "" {
		d.state = store.NewState(o.StateDir, o.Socket)
	}
	if o.KeyCacheDir != "" {
		d.keys = store.NewKeyCache(o.KeyCacheDir, o.Socket)
	}
	return d
}

func (d *disk) release() {
	if d.state != nil {
		d.state.Release()
	}
	if d.keys != nil {
		d.keys.Release()
	}
}

func (d *disk) recordChanged() barrier {
	if d.state == nil {
		return barrier{}
	}
	return d.stateRound.request()
}

func (d *disk) keysStored() barrier {
	if d.keys == nil {
		return barrier{}
	}
	return d.keysRound.request()
}

func (d *disk) rowsChanged() {
	d.rowChanges++
	d.stateRound.wake.Raise()
}

func (d *disk) cache(header string, row table.Row) {
	d.changeKey(header, &store.CachedKey{Header: header, Secret: *row.Secret, Opened: row.Opened})
}

func (d *disk) uncache(header string) { d.changeKey(header, nil) }

func (d *disk) changeKey(header string, key *store.CachedKey) {
	if d.keys != nil {
		d.keyChanges[header] = key
		d.keysRound.wake.Raise()
	}
}

// noteSnapshot puts into the record what s shows, before any call sees s. k.mu is held.
func (k *Keyring) noteSnapshot(s *snapshot) {
	var locks []store.Lock
	var makers []string
	for _, m := range s.members {
		if refusal := m.health().Refusal; m.locks() {
			locks = append(locks, store.Lock{
				Backend:     m.keyLabel(),
				Name:        m.Name,
				Settings:    m.SettingsID,
				Cause:       text.Clip(refusal.Error(), maxCause),
				KeyUnusable: backends.AsError(refusal).Kind == backends.KeyUnusable,
			})
		}
		if m.backend.slot != nil && slices.Contains(s.own.writers, m.id()) {
			makers = append(makers, m.id())
		}
	}
	if s.key != nil && len(makers) > 0 {
		k.record.Wrote = &store.Wrote{Known: store.Known{Header: s.own.header.Bytes()}, Writers: makers}
	}
	status, _ := s.status()
	aliasOf := ""
	if s.direct() {
		aliasOf = s.members[0].aliasOf(s.members[0].backend.key().Key)
	}
	s.epoch = k.record.Epoch.Under(status.KeyID, aliasOf)
	// A cause may name a request, and so differ each time.
	sameLocks := slices.EqualFunc(locks, k.record.Locks, func(a, b store.Lock) bool { return a.Name == b.Name })
	previous := k.snapshot.Load()
	if !sameLocks || s.epoch != k.record.Epoch || s.revoked != previous.revoked || s.own != previous.own {
		k.record.Locks, k.record.Epoch = locks, s.epoch
		state, keys := k.disk.recordChanged(), k.disk.keysStored()
		k.disk.urgent = barrier{slices.Concat(state.rounds, keys.rounds), state.until}
	}
	s.stored = k.disk.urgent
}

func (k *Keyring) noteProblem(of *directoryHealth, problem error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case problem != nil && of.problem == nil:
		k.Log.Error("cannot use "+of.setting+"; the gateway serves, and will remember less after a restart",
			"error", problem)
	case problem == nil && of.problem != nil:
		k.Log.Info(of.setting + " works again")
	}
	of.problem = problem
}

// noteDamage needs k.mu.
func (k *Keyring) noteDamage(of *directoryHealth, damage error) {
	if damage != nil {
		k.Log.Warn("passed over some of "+of.setting, "error", damage)
	}
	of.damage = damage
}
