package keyring

import (
	"cmp"
	"context"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	// messageBlock is how many messages are reserved at a time. A restart gives
	// up what is left of a block.
	messageBlock = 1 << 16
	// diskLimit is how long a reservation, or the record of a lock, is waited for.
	diskLimit = 500 * time.Millisecond
	// checkInterval is how often the directories are looked at and repaired.
	checkInterval = 5 * time.Second
	// reorderInterval is how often headers are stored for their order of use alone.
	reorderInterval = time.Hour
)

// DirectoryReport is the state of stateDir or keyCacheDir.
type DirectoryReport struct {
	// Setting is the key in the config file.
	Setting string
	Path    string
	// Problem says why the directory cannot be used now.
	Problem error
	// Damage says what could not be read at the start.
	Damage error
}

// directories keeps stateDir and keyCacheDir in step with a keyring. Only its own
// goroutine waits for the disk.
type directories struct {
	state *store.State
	// keys is nil without keyCacheDir.
	keys  *store.KeyCache
	cache *cache
	log   *slog.Logger
	wake  pause.Signal
	// running says that run has begun.
	running atomic.Bool

	mu                      sync.Mutex
	stateStatus, keysStatus DirectoryReport
	// record, own and writers are what is to be stored.
	record  store.Keyring
	own     *kek
	writers []string
	// stored is closed when a round that begins after now has stored the record.
	stored chan struct{}

	// The rest belongs to the goroutine in run.
	written        store.Keyring
	writtenHeaders uint64
	headersAt      time.Time
	headersTook    time.Duration
	checkedAt      time.Time
	nextRound      time.Duration
}

func newDirectories(o Options, c *cache) *directories {
	m := &directories{
		state: store.NewState(o.StateDir, o.Socket), cache: c, log: o.Log,
		wake: pause.NewSignal(), stored: make(chan struct{}),
		stateStatus: DirectoryReport{Setting: "stateDir", Path: o.StateDir},
		keysStatus:  DirectoryReport{Setting: "keyCacheDir", Path: o.KeyCacheDir},
	}
	if o.KeyCacheDir != "" {
		m.keys = store.NewKeyCache(o.KeyCacheDir, o.Socket)
	}
	c.keys, c.onChange = m.keys, m.wake.Raise
	return m
}

// begin sets what was read at the start. A decision that came first stands.
func (m *directories) begin(record store.Keyring) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.record.Since, m.record.CacheID = record.Since, record.CacheID
	m.record.Locks = append(m.record.Locks, record.Locks...)
	m.record.Epoch = cmp.Or(m.record.Epoch, record.Epoch)
}

// keepUpWith has s stored. Whoever then sees a lock or an epoch in it can rely on
// a restart to find that. The first decision comes before there is anyone to store it.
func (m *directories) keepUpWith(s *snapshot) {
	urgent := m.follow(s)
	if urgent && m.running.Load() {
		m.awaitStored()
	}
}

// follow has the next round store what s shows. It reports whether that must
// happen before any call sees s.
func (m *directories) follow(s *snapshot) (urgent bool) {
	var locks []store.Lock
	for _, member := range s.members {
		health := member.backend.spokesman().Health()
		if member.probed() && health.Locks(member.OnDenied) {
			locks = append(locks, store.Lock{
				Backend: lockID(member.backend), Cause: text.Clip(health.Refusal.Error(), maxCause),
				KeyUnusable: backends.AsError(health.Refusal).Kind == backends.KeyUnusable,
			})
		}
	}
	own := s.kek
	if s.phase != Locked && s.revoked {
		// No lock records that revocation, so a restart must not find the header.
		own = nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	// A cause may name a request, and so differ each time.
	sameBackend := func(a, b store.Lock) bool { return a.Backend == b.Backend }
	sameLocks := slices.EqualFunc(locks, m.record.Locks, sameBackend)
	newLock := len(locks) > len(m.record.Locks) || (s.revoked && own == nil && m.own != nil)
	newEpoch := s.epoch != m.record.Epoch
	m.record.Epoch = s.epoch
	if !sameLocks {
		m.record.Locks = locks
	}
	if newEpoch || !sameLocks || own != m.own || !slices.Equal(s.ownWriters, m.writers) {
		m.own, m.writers = own, s.ownWriters
		m.wake.Raise()
	}
	return newLock || newEpoch
}

// awaitStored reports whether the record was stored, or failed to be, in time.
func (m *directories) awaitStored() bool {
	m.mu.Lock()
	stored := m.stored
	m.mu.Unlock()
	m.wake.Raise()
	select {
	case <-stored:
		return true
	case <-time.After(diskLimit):
		return false
	}
}

// reserve returns once message number n of c is counted on disk, or cannot be.
func (m *directories) reserve(c *kek, n uint64) {
	reserved := c.reserved.Load()
	switch {
	case n+messageBlock/2 <= reserved, c.uncounted.Load():
	case n <= reserved:
		m.wake.Raise()
	case !m.awaitStored():
		c.stopCounting()
	}
}

// run stores what changes until ctx is done, and once more then.
func (m *directories) run(ctx context.Context) {
	m.running.Store(true)
	defer m.state.Release()
	if m.keys != nil {
		defer m.keys.Release()
	}
	for m.wake.Wait(ctx, m.nextRound) {
		m.nextRound = checkInterval
		m.round()
	}
	m.headersAt = time.Time{}
	m.round()
}

func (m *directories) round() {
	now := time.Now()
	checking := now.Sub(m.checkedAt) >= checkInterval
	problem := m.stateProblem()
	if checking {
		m.checkedAt = now
		problem = m.state.Check()
	}
	if checking && problem != nil {
		m.written, m.headersAt = store.Keyring{}, time.Time{}
	}

	recordErr := m.storeRecord()
	headersErr := m.storeHeaders(time.Now())
	switch {
	case recordErr != nil:
		problem = recordErr
	case headersErr != nil:
		problem = headersErr
	case checking && problem != nil:
		problem = m.state.Check()
	}
	m.noteProblem(&m.stateStatus, problem)
	if m.keys != nil {
		if checking && m.keys.Repair(m.cacheID()) {
			m.cache.refillKeyCache()
		}
		m.noteProblem(&m.keysStatus, m.keys.Problem())
	}
}

// storeRecord writes the keyring's record if it has changed.
func (m *directories) storeRecord() error {
	m.mu.Lock()
	if m.keys != nil && m.keys.Stale(m.record.CacheID) {
		m.record.CacheID = store.NewCacheID()
	}
	record, own, writers, stored := m.record, m.own, m.writers, m.stored
	m.stored = make(chan struct{})
	m.mu.Unlock()
	defer close(stored)

	if own != nil {
		record.Own = &store.Own{
			Header: own.header.Bytes(), Generation: own.generation, Losses: own.losses, Created: own.created,
			Reserved: own.nextReservation(), Writers: writers,
		}
	}
	if reflect.DeepEqual(record, m.written) {
		return nil
	}
	if err := m.state.WriteKeyring(record); err != nil {
		if own != nil && record.Own.Reserved > own.reserved.Load() {
			own.stopCounting()
		}
		// On a full disk, the former record would outlive a revocation or an epoch.
		outdated := m.written.CacheID != "" && (record.CacheID != m.written.CacheID || record.Epoch != m.written.Epoch)
		if len(record.Locks) > 0 || own == nil || outdated {
			_ = m.state.RemoveKeyring() // The first error says what is wrong.
		}
		return err
	}
	m.written = record
	if own != nil {
		own.countTo(record.Own.Reserved)
	}
	return nil
}

// storeHeaders writes the headers if there are new ones, or their order is old.
func (m *directories) storeHeaders(now time.Time) error {
	changes := m.cache.changeCount()
	if changes == m.writtenHeaders && now.Sub(m.headersAt) < reorderInterval {
		return nil
	}
	// A large file must not take a whole core while an API server starts.
	if rest := m.headersAt.Add(10 * m.headersTook).Sub(now); rest > 0 {
		m.nextRound = min(rest, checkInterval)
		return nil
	}
	headers := m.cache.headers()
	slices.Reverse(headers)
	err := m.state.WriteHeaders(headers)
	m.writtenHeaders, m.headersAt, m.headersTook = changes, now, time.Since(now)
	return err
}

func (m *directories) cacheID() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.record.CacheID
}

func (m *directories) stateProblem() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stateStatus.Problem
}

func (m *directories) noteProblem(of *DirectoryReport, problem error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case problem != nil && of.Problem == nil:
		m.log.Error("cannot use "+of.Setting+"; the gateway serves, and will remember less after a restart",
			"error", problem)
	case problem == nil && of.Problem != nil:
		m.log.Info(of.Setting + " works again")
	}
	of.Problem = problem
}

func (m *directories) noteDamage(of *DirectoryReport, damage error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if damage != nil {
		m.log.Warn("passed over some of "+of.Setting+"; no data is lost", "error", damage)
	}
	of.Damage = damage
}

// report returns the directories in use, and since when headers are remembered.
func (m *directories) report() ([]DirectoryReport, time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.keys == nil {
		return []DirectoryReport{m.stateStatus}, m.record.Since
	}
	return []DirectoryReport{m.stateStatus, m.keysStatus}, m.record.Since
}
