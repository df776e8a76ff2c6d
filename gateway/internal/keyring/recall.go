package keyring

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	// recallLimit is how long the start waits for the directories.
	recallLimit = 3 * time.Second
	// handoverLimit is how long a former process may take to let go of them.
	handoverLimit = 1500 * time.Millisecond
)

// recalled is what the directories held at the start.
type recalled struct {
	record  store.Keyring
	headers []string
	keys    []store.CachedKey
	// writable says that stateDir could have recorded a lock.
	writable bool
}

// read loads both directories, and notes what is wrong with them.
func (m *directories) read(ctx context.Context) recalled {
	giveUp := time.Now().Add(handoverLimit)
	claimErr := m.state.Claim()
	for errors.Is(claimErr, store.ErrInUse) && time.Now().Before(giveUp) && pause.For(ctx, 50*time.Millisecond) {
		claimErr = m.state.Claim()
	}

	found := recalled{record: store.NewKeyring()}
	var recordErr, headersErr, keysErr error
	if claimErr == nil {
		found.record, recordErr = m.state.ReadKeyring()
		found.writable = m.state.WriteKeyring(found.record) == nil
	}
	// Headers are only ever tried, so another gateway's are as good as ours.
	if claimErr == nil || errors.Is(claimErr, store.ErrInUse) {
		found.headers, headersErr = m.state.ReadHeaders()
	}
	if headersErr != nil {
		found.record.Since = time.Now()
	}
	if errors.Is(headersErr, fs.ErrNotExist) {
		headersErr = nil
	}
	if m.keys != nil {
		found.keys, keysErr = m.keys.Load(found.record.CacheID)
	}
	m.noteDamage(&m.stateStatus, errors.Join(recordErr, headersErr))
	m.noteDamage(&m.keysStatus, keysErr)
	return found
}

// recall takes over what the directories held.
func (k *Keyring) recall(found recalled) {
	k.mu.Lock()
	defer k.mu.Unlock()
	// A disk that was slow to answer has only headers to add to a running keyring.
	if late := k.life != nil; late {
		found.keys, found.record.Own, found.record.Locks = nil, nil, nil
		found.record.CacheID = store.NewCacheID()
	}
	k.cache.recall(found.headers, found.keys)
	path := k.active.readPath()
	stranded := k.cache.closeAll(func(h *envelope.Header) bool { return len(path.Holders(h)) == 0 })
	if stranded > 0 {
		k.Log.Error("dropped cached KEKs that no configured backend holds", "keys", stranded)
		k.active.Observer.KeysEndangered(Stranded, stranded)
	}
	found.record.Locks = k.recallLocks(found.record.Locks)
	if own := found.record.Own; own != nil {
		// Had the keyring been locked, the key cache would be empty.
		isOwn := func(key store.CachedKey) bool { return key.Header == string(own.Header) }
		if found.writable || slices.ContainsFunc(found.keys, isOwn) {
			k.recallOwn(*own)
		}
	}
	if k.life == nil && found.writable {
		k.epoch = found.record.Epoch
	}
	found.record.Epoch = k.epoch
	k.directories.begin(found.record)
	k.reopenWake.Raise()
	open, known := k.cache.size()
	k.Log.Info("remembered KEKs", "headers", known, "cached", open, "own", k.active.kek != nil)
}

func lockID(b *backend) string { return b.backendType + ":" + b.Info().Key }

// recallLocks has a lock hold until its backend passes a probe. It returns those
// that the config has not ended.
func (k *Keyring) recallLocks(locks []store.Lock) (holding []store.Lock) {
	for _, m := range k.active.members {
		i := slices.IndexFunc(locks, func(l store.Lock) bool { return l.Backend == lockID(m.backend) })
		if i < 0 || !m.probed() || m.OnDenied == policy.Failover {
			continue
		}
		refusal := &backends.Error{Kind: backends.Denied, Err: rememberedError(locks[i].Cause)}
		if locks[i].KeyUnusable {
			refusal.Kind = backends.KeyUnusable
		}
		m.backend.locations[0].SetHealth(policy.Health{Refusal: refusal})
		holding = append(holding, locks[i])
	}
	return holding
}

// recallOwn goes on with the node's own KEK, if the config could make it today.
// It stays closed until a probe reopens it.
func (k *Keyring) recallOwn(own store.Own) {
	s := k.active
	header, err := envelope.ParseHeader(own.Header)
	if err != nil || s.Direct || own.Generation != s.Generation {
		return
	}
	if len(assignSlots(header, s.members)) != len(header.Slots) {
		return
	}
	// The clock may have been set back.
	age := max(time.Since(own.Created), 0)
	s.kek = newKEK(header, own.Generation, own.Losses, time.Now().Add(-age))
	s.kek.messages.Store(own.Reserved)
	s.kek.reserved.Store(own.Reserved)
	s.kek.onDisk.Store(true)
	s.kek.lease = k.cache.leaseOf(string(own.Header))
	s.ownWriters = own.Writers
}

// writerIDs identifies the settings of the writing backends.
func writerIDs(members []member) []string {
	var ids []string
	for _, m := range members {
		if m.writes() {
			ids = append(ids, lockID(m.backend)+"#"+m.SettingsID)
		}
	}
	slices.Sort(ids)
	return ids
}

// openOwnFromKeyCache opens the node's own KEK when no backend can. Nothing has
// then checked its slots, so the settings must be those that it was stored with.
func (k *Keyring) openOwnFromKeyCache() {
	s := k.active
	if s.kek == nil || s.key != nil || !slices.Equal(s.ownWriters, writerIDs(s.members)) {
		return
	}
	s.observe(time.Now())
	mayOpenIt := func(w writer) bool { return w.slot != nil && !w.escrow && !w.failing() }
	if s.facts.verdictsAreIn() && !s.facts.revoked() && s.facts.count(mayOpenIt) == 0 {
		s.key = k.cache.confirm(s.kek.header.Bytes(), s.Lease)
	}
}

// fromKeyCache returns a KEK of the key cache, for a header whose backends are
// in an outage. Until the first probes have ended, that may yet be a revocation.
func (k *Keyring) fromKeyCache(header []byte) *envelope.Key {
	s := k.snapshot.Load()
	if !s.verdictsAreIn {
		return nil
	}
	return k.cache.confirm(header, s.Lease)
}
