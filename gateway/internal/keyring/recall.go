package keyring

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/policy"
)

// handoverLimit is how long a former process may take to drain, and to let go of the directories.
const handoverLimit = 6 * time.Second

// recalled is what the directories held at the start.
type recalled struct {
	record store.Keyring
	// rows has the most recently used first.
	rows []store.Known
	keys []store.CachedKey
	// writeErr says why stateDir could not have recorded a lock.
	writeErr, stateDamage, keysDamage error
}

// readDirectories waits for the disk however long that takes, since it may hold a lock or the
// only way to a KEK. It returns false if ctx is done first.
func (k *Keyring) readDirectories(ctx context.Context) (recalled, bool) {
	if k.StateDir == "" {
		return recalled{record: store.NewKeyring()}, true
	}
	done := make(chan recalled, 1)
	go func() { done <- k.disk.read(ctx) }()
	select {
	case found := <-done:
		return found, true
	case <-ctx.Done():
		return recalled{}, false
	}
}

func (d *disk) read(ctx context.Context) recalled {
	giveUp := time.Now().Add(handoverLimit)
	claimErr := d.state.Claim()
	for errors.Is(claimErr, store.ErrInUse) && time.Now().Before(giveUp) && pause.For(ctx, 50*time.Millisecond) {
		claimErr = d.state.Claim()
	}
	found := recalled{record: store.NewKeyring(), writeErr: claimErr}
	if claimErr == nil || errors.Is(claimErr, store.ErrInUse) {
		record, recordErr := d.state.ReadKeyring()
		rescues, rescuesErr := d.state.ReadRescues()
		rows, rowsErr := d.state.ReadKnown()
		if claimErr == nil {
			found.record, found.writeErr = record, d.state.WriteKeyring(record)
		}
		if rowsErr != nil {
			found.record.Since, found.record.Unlearned = time.Now(), true
		}
		if errors.Is(rowsErr, fs.ErrNotExist) {
			rowsErr = nil
		}
		// Another gateway's locks and headers are as good as ours. Its KEK is not.
		found.record.Locks, found.rows = record.Locks, slices.Concat(rows, rescues)
		found.stateDamage = errors.Join(recordErr, rescuesErr, rowsErr)
	}
	if d.keys != nil {
		found.keys, found.keysDamage = d.keys.Load(found.record.CacheID)
	}
	return found
}

func (k *Keyring) recallNotes(notes map[string][]byte) {
	for _, m := range k.members {
		if taker, ok := m.Backend.(backends.NoteTaker); ok && notes[m.id()] != nil {
			taker.Recall(notes[m.id()])
		}
	}
}

// recall takes over what the directories held. k.mu is held.
func (k *Keyring) recall(found recalled) {
	k.record = found.record
	if k.StateDir == "" {
		return
	}
	if found.writeErr != nil && k.StateDirIsDefault && len(found.rows) == 0 && k.KeyCacheDir == "" {
		k.Log.Warn("cannot write the default stateDir, so nothing is remembered across restarts; "+
			`make it writable, or set stateDir to another directory or to ""`, "error", found.writeErr)
		k.disk.release()
		k.disk.state = nil
		return
	}
	k.noteDamage(&k.disk.stateHealth, found.stateDamage)
	k.noteDamage(&k.disk.keysHealth, found.keysDamage)
	k.recallLocks()
	// The rescues come last, and so are added first.
	for _, row := range slices.Backward(found.rows) {
		k.recallRow(row)
	}
	for _, key := range found.keys {
		header, _ := envelope.ParseHeader([]byte(key.Header)) // The key cache has checked it.
		k.tell(k.addHeader(header, table.Row{}), table.Event{Kind: table.Recalled, Secret: &key.Secret, At: key.Opened})
	}
	if found.writeErr != nil {
		k.record.Epoch = store.Epoch{}
	}
	// Had the keyring been locked, the key cache would be empty.
	if own := k.record.Own; own != nil && (found.writeErr == nil || k.rowOf(string(own.Header)).Recalled) {
		k.recallOwn(*own)
	}
	k.Log.Info("remembered KEKs", "headers", k.known, "cached", k.open, "own", k.own != nil)
}

func (k *Keyring) recallRow(known store.Known) {
	row := table.Row{Peer: known.Peer, RetiredAt: known.RetiredAt}
	if known.Specimen != nil {
		k.addSpecimen(*known.Specimen, row)
		return
	}
	// The store has parsed both headers.
	header, _ := envelope.ParseHeader(known.Header)
	e, slots := &entry{id: string(known.Header)}, header.Slots
	if known.Rescue != nil {
		// Not each use is stored, so the latest may have been just now.
		row.Rescue = table.Rescue{NeededAt: time.Now(), IdleSince: known.IdleSince}
		e.rescue, _ = envelope.ParseHeader(known.Rescue)
		slots = e.rescue.Slots
		k.disk.rescues[e.id] = known
	}
	e = k.add(e, row, slots)
	if !known.Guarded && e.row.Load().Stranded() && e.rescue == nil {
		k.forget(e)
	}
}

// recallLocks has a lock hold until its backend passes a probe, or the config ends it.
func (k *Keyring) recallLocks() {
	for _, m := range k.members {
		i := slices.IndexFunc(k.record.Locks, func(l store.Lock) bool {
			return l.Backend == m.keyLabel() && (l.Name == "" || l.Name == m.Name || l.Settings == m.SettingsID)
		})
		if i < 0 || !m.probed() || m.OnAccessDenied == policy.Failover {
			continue
		}
		refusal := &backends.Error{Kind: backends.Denied, Err: errors.New(k.record.Locks[i].Cause)}
		if k.record.Locks[i].KeyUnusable {
			refusal.Kind = backends.KeyUnusable
		}
		m.backend.locations[0].SetHealth(policy.Health{Refusal: refusal})
	}
}

// recallOwn goes on with the node's own KEK, if the config could make it today.
// It stays closed until a probe reopens it.
func (k *Keyring) recallOwn(own store.Own) {
	header, err := envelope.ParseHeader(own.Header)
	if err != nil || k.direct() || own.Generation != k.Generation || len(k.assignSlots(header)) != len(header.Slots) {
		return
	}
	// The clock may have been set back.
	age := max(time.Since(own.Created), 0)
	k.own = newKEK(header, own.Generation, own.Losses, time.Now().Add(-age))
	k.own.writers, k.own.period = own.Writers, own.Period
	k.own.messages.sealed.Store(own.Reserved)
	k.own.messages.countTo(own.Reserved)
}
