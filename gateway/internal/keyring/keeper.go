package keyring

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// keepDirectories stores what changes until stop is called, and once more then.
func (k *Keyring) keepDirectories() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var keepers sync.WaitGroup
	if k.disk.state != nil {
		keepers.Go(func() { (&stateKeeper{Keyring: k}).run(ctx) })
	}
	if k.disk.keys != nil {
		keepers.Go(func() { k.keepKeys(ctx) })
	}
	return func() {
		cancel()
		ended := pause.NewSignal()
		go func() {
			keepers.Wait()
			k.disk.release()
			ended.Raise()
		}()
		ended.Wait(context.Background(), stopLimit)
	}
}

// keepKeys keeps keyCacheDir in step with the table.
func (k *Keyring) keepKeys(ctx context.Context) {
	keys := k.disk.keys
	var checkedAt time.Time
	for last := false; !last; {
		last = !k.disk.keysRound.wake.Wait(ctx, time.Until(checkedAt.Add(checkInterval)))
		k.mu.Lock()
		changes, done, id := k.disk.keyChanges, k.disk.keysRound.begin(), k.record.CacheID
		k.disk.keyChanges = map[string]*store.CachedKey{}
		k.mu.Unlock()
		for header, key := range changes {
			if key == nil {
				keys.Remove(header)
			} else {
				keys.Put(*key)
			}
		}
		if keys.Stale(id) {
			id = k.voidKeyCache()
		}
		if time.Since(checkedAt) >= checkInterval {
			checkedAt = time.Now()
			if keys.Repair(id) {
				k.refillKeyCache()
			}
		}
		k.noteProblem(&k.disk.keysHealth, keys.Problem())
		close(done)
	}
}

// voidKeyCache is for files that cannot be removed. It returns the id that later ones are to bear.
func (k *Keyring) voidKeyCache() (id string) {
	id = store.NewCacheID()
	k.mu.Lock()
	k.record.CacheID = id
	stored := k.disk.recordChanged()
	k.mu.Unlock()
	stored.wait()
	return id
}

func (k *Keyring) refillKeyCache() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for e := range k.all() {
		if row := e.row.Load(); row.Secret != nil && row.RefusedSince.IsZero() {
			k.disk.cache(e.id, *row)
		}
	}
}

// stateKeeper keeps stateDir in step with the record and the table.
type stateKeeper struct {
	*Keyring
	stored     store.Keyring
	storedRows uint64
	// rowsAt is when the table was last stored, and rowsTook how long that took.
	rowsAt    time.Time
	rowsTook  time.Duration
	checkedAt time.Time
	problem   error
}

func (s *stateKeeper) run(ctx context.Context) {
	wake := s.disk.stateRound.wake
	for wake.Wait(ctx, s.untilNextRound()) {
		s.round()
	}
	s.rowsAt = time.Time{}
	s.round()
}

// rowsMayFrom keeps a large file from taking a whole core while an API server starts.
func (s *stateKeeper) rowsMayFrom() time.Time { return s.rowsAt.Add(10 * s.rowsTook) }

func (s *stateKeeper) untilNextRound() time.Duration {
	if rest := time.Until(s.rowsMayFrom()); rest > 0 {
		return min(rest, checkInterval)
	}
	return checkInterval
}

func (s *stateKeeper) round() {
	checking := time.Since(s.checkedAt) >= checkInterval
	if checking {
		s.checkedAt, s.problem = time.Now(), s.disk.state.Check()
	}
	if checking && s.problem != nil {
		s.stored, s.rowsAt = store.Keyring{}, time.Time{}
		for id := range s.disk.rescues {
			s.disk.rescues[id] = store.Known{}
		}
	}
	err := cmp.Or(s.storeRecord(), s.storeRescues(), s.storeRows())
	if err != nil {
		s.problem = err
	} else if checking && s.problem != nil {
		s.problem = s.disk.state.Check()
	}
	s.noteProblem(&s.disk.stateHealth, s.problem)
}

// takeRecord returns what is to be stored, and what to close once it is.
func (s *stateKeeper) takeRecord() (record store.Keyring, own *kek, done chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	record, own = s.record, s.own
	record.Own, record.Notes = nil, map[string][]byte{}
	if s.revoked && len(record.Locks) == 0 {
		// No lock records that revocation, so a restart must not find the KEK.
		own = nil
	}
	if own != nil {
		record.Own = &store.Own{
			Header: own.header.Bytes(), Generation: own.generation, Losses: own.losses, Created: own.created,
			Reserved: own.messages.nextReservation(), Writers: own.writers, Period: own.period,
		}
	}
	for _, m := range s.members {
		if taker, ok := m.Backend.(backends.NoteTaker); ok {
			record.Notes[m.id()] = taker.Notes()
		}
	}
	return record, own, s.disk.stateRound.begin()
}

func (s *stateKeeper) storeRecord() error {
	record, own, done := s.takeRecord()
	defer close(done)
	if reflect.DeepEqual(record, s.stored) {
		return nil
	}
	if err := s.disk.state.WriteKeyring(record); err != nil {
		if own != nil && record.Own.Reserved > own.messages.reserved.Load() {
			own.messages.uncounted.Store(true)
		}
		// On a full disk, the former record would outlive a revocation or an epoch.
		outdated := s.stored.CacheID != "" && (record.CacheID != s.stored.CacheID || record.Epoch != s.stored.Epoch)
		if len(record.Locks) > 0 || own == nil || outdated {
			_ = s.disk.state.RemoveKeyring() // The first error says what is wrong.
		}
		return err
	}
	s.stored = record
	if own != nil {
		own.messages.countTo(record.Own.Reserved)
	}
	return nil
}

// takeRows returns the rows that match, the most recently used first.
func (s *stateKeeper) takeRows(match func(*entry) bool) (all []store.Known) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.byRecentUse(match) {
		row := e.row.Load()
		known := store.Known{Specimen: e.specimen, Guarded: true, Peer: row.Peer, RetiredAt: row.RetiredAt}
		if e.specimen == nil {
			known.Header = []byte(e.id)
		}
		if e.rescue != nil {
			known.Rescue, known.IdleSince = e.rescue.Bytes(), row.Rescue.IdleSince
		}
		all = append(all, known)
	}
	return all
}

func (s *stateKeeper) storeRescues() error {
	s.mu.Lock()
	none := s.rescued == 0
	s.mu.Unlock()
	if none && len(s.disk.rescues) == 0 {
		return nil
	}
	outdated := maps.Clone(s.disk.rescues)
	for _, row := range s.takeRows(func(e *entry) bool { return e.rescue != nil }) {
		id := string(row.Header)
		delete(outdated, id)
		if !reflect.DeepEqual(row, s.disk.rescues[id]) {
			if err := s.disk.state.WriteRescue(row); err != nil {
				return err
			}
			s.disk.rescues[id] = row
		}
	}
	for id := range outdated {
		if err := s.disk.state.RemoveRescue(id); err != nil {
			return err
		}
		delete(s.disk.rescues, id)
	}
	return nil
}

// storeRows writes the table if it has changed, or its order is old.
func (s *stateKeeper) storeRows() error {
	now := time.Now()
	s.mu.Lock()
	changes := s.disk.rowChanges
	s.mu.Unlock()
	if (changes == s.storedRows && now.Sub(s.rowsAt) < reorderInterval) || now.Before(s.rowsMayFrom()) {
		return nil
	}
	err := s.disk.state.WriteKnown(s.takeRows(func(e *entry) bool { return e.rescue == nil }))
	s.storedRows, s.rowsAt, s.rowsTook = changes, now, time.Since(now)
	return err
}
