// Package keyring serves Encrypt, Decrypt and Status over a set of backends,
// in the direct or the envelope format. It knows nothing of gRPC.
//
// Its rules are the pure function in decide.go. Probes feed it, a setup carries
// its decisions out, and calls read the snapshot that results.
package keyring

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// idle is a wait with no end in sight.
const idle = 24 * time.Hour

// Keyring is one socket's keys. It lasts as long as the process.
type Keyring struct {
	Options
	// snapshot is all that calls read.
	snapshot atomic.Pointer[snapshot]
	cache    *cache
	failures *failures
	legacy   *legacyKeys
	repeats  *repeats.Filter
	// directories is nil without stateDir.
	directories *directories
	// openings lets concurrent misses share one call, and openingRoom bounds
	// the memory of those calls, which may outlive their callers.
	openings    singleflight.Group
	openingRoom *semaphore.Weighted
	peerCalls   *rate.Limiter

	// wake is for the loop in Run, and reopenWake for reopenLoop.
	wake, reopenWake pause.Signal
	background       sync.WaitGroup

	// mu guards the rest. It is never held while a backend is called.
	mu sync.Mutex
	// life is the context of Run. It is nil until then.
	life   context.Context
	active *setup
	// candidate is the config that a reload is trying, if any.
	candidate *setup
	backends  []*backend
	epoch     store.Epoch
}

// New returns a keyring that serves once Run is called.
func New(cfg Config, options Options) *Keyring {
	k := &Keyring{
		Options: options, cache: newCache(), failures: newFailures(), legacy: newLegacyKeys(),
		repeats:     repeats.New(time.Minute),
		openingRoom: semaphore.NewWeighted(maxOpeningBytes),
		peerCalls:   rate.NewLimiter(peerCallsPerSecond, peerCallBurst),
		wake:        pause.NewSignal(), reopenWake: pause.NewSignal(),
	}
	if options.StateDir != "" {
		k.directories = newDirectories(options, k.cache)
	}
	k.active = k.newSetup(cfg)
	k.active.decision.phase = Starting
	k.snapshot.Store(newSnapshot(k.active))
	return k
}

// Run probes the backends and keeps the keys fresh until ctx is done.
func (k *Keyring) Run(ctx context.Context) {
	start := sync.OnceFunc(func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.life, k.active.began = ctx, time.Now()
		k.advance()
		k.reconcileBackends()
	})
	if k.directories != nil {
		defer k.remember(ctx, start)()
	}
	start()
	k.background.Go(func() { k.reopenLoop(ctx) })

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
}

// remember reads the directories, calls start, and keeps them up to date until
// stop is called. A disk that hangs holds up neither the start nor the stop.
func (k *Keyring) remember(ctx context.Context, start func()) (stop func()) {
	recalled, ended := pause.NewSignal(), pause.NewSignal()
	storing, stopStoring := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer ended.Raise()
		k.recall(k.directories.read(ctx))
		recalled.Raise()
		start()
		k.directories.run(storing)
	}()
	recalled.Wait(ctx, recallLimit)
	return func() {
		stopStoring()
		ended.Wait(context.WithoutCancel(ctx), recallLimit)
	}
}

func (k *Keyring) untilRecheck() time.Duration {
	if recheck := k.snapshot.Load().recheck; !recheck.IsZero() {
		return time.Until(recheck)
	}
	return idle
}

// newSetup returns cfg over the backends that k has, and over new ones for the rest.
func (k *Keyring) newSetup(cfg Config) *setup {
	cfg = cfg.withDefaults()
	s := &setup{Config: &cfg, began: time.Now()}
	for _, m := range cfg.Members {
		i := slices.IndexFunc(k.backends, func(b *backend) bool {
			_, listedTwice := s.memberOf(b)
			return b.Backend == m.Backend && !listedTwice
		})
		if i < 0 {
			i = len(k.backends)
			k.backends = append(k.backends, newBackend(m.Backend))
		}
		s.members = append(s.members, member{m, k.backends[i]})
	}
	return s
}

// partOf returns the setup that decides how b is called, and b's part in it.
// That is the active one, unless only a reload's candidate would write through b.
func (k *Keyring) partOf(b *backend) (*setup, member, bool) {
	active, isActive := k.active.memberOf(b)
	candidate, isCandidate := k.candidate.memberOf(b)
	if isCandidate && (!isActive || (!active.writes() && candidate.writes())) {
		return k.candidate, candidate, true
	}
	return k.active, active, isActive
}

// reconcileBackends configures the backends that a setup has, starts their
// probes, and lets go of the others.
func (k *Keyring) reconcileBackends() {
	var kept []*backend
	for _, b := range k.backends {
		s, m, inUse := k.partOf(b)
		if inUse {
			kept = append(kept, b)
			b.calls.Configure(k.callOptions(s, m))
			k.startProbes(b)
		} else if b.stopProbes != nil {
			b.stopProbes()
		}
	}
	k.backends = kept
}

func (k *Keyring) callOptions(s *setup, m member) breaker.Options {
	observer := s.Observer
	return breaker.Options{
		Settings: s.Settings, Name: m.Name, Probed: m.writes(), Tracer: k.Tracer,
		OnAttempt: func(ctx context.Context, a breaker.Attempt) { observer.Attempt(ctx, m.Name, a) },
		NeedsProbe: func(at *breaker.Location) {
			m.backend.locations[slices.Index(m.backend.calls.Locations(), at)].requestProbe()
		},
	}
}

// advance takes the active setup one step, and publishes the result. k.mu is held.
func (k *Keyring) advance() {
	s, previous := k.active, k.snapshot.Load()
	k.openOwnFromKeyCache()
	if err := s.step(time.Now()); err != nil {
		k.Log.Error("cannot make a KEK", "error", err)
	}
	k.followSlots()
	next := newSnapshot(s)
	status, _ := next.status()
	k.epoch = k.epoch.Under(status.KeyID)
	next.epoch = k.epoch
	k.dropRevoked(previous, next)
	if next.key != nil && (next.key != previous.key || !next.leaseEnds.Equal(previous.leaseEnds)) {
		k.cache.put(next.key, next.kek.lease, next.reopenInterval())
	}
	if k.directories != nil {
		k.directories.keepUpWith(next)
	}
	k.snapshot.Store(next)
	close(previous.superseded)
	k.logChanges(previous, next)
	if !next.recheck.IsZero() && (previous.recheck.IsZero() || next.recheck.Before(previous.recheck)) {
		k.wake.Raise()
	}
	k.OnChange()
}

// followSlots has each backend's probe reopen its slot of the current KEK.
func (k *Keyring) followSlots() {
	s := k.active
	for _, b := range k.backends {
		index, holdsSlot := s.slots[b]
		holdsSlot = holdsSlot && !b.escrow
		if old := b.slot; old != nil && (!holdsSlot || old.kek != s.kek || old.index != index) {
			if old.disowned < lostAfter {
				// From now on, reopening its header says whether it can be read.
				k.failures.succeeded(slotItem(old))
			}
			b.slot = nil
		}
		if holdsSlot && b.slot == nil {
			// The round trip that made a slot has opened it.
			made := s.freshKEK && b.key() == identityOf(s.kek.header.Slots[index])
			b.slot = &ownSlot{kek: s.kek, index: index, proven: made}
		}
	}
}

// dropRevoked takes out of the cache what a new refusal revokes, and has it
// reopened when a refusal ends.
func (k *Keyring) dropRevoked(previous, next *snapshot) {
	sameReaders := slices.EqualFunc(next.unrefused, previous.unrefused, func(a, b readpath.Reader) bool {
		return a.Backend == b.Backend
	})
	if !previous.admits && next.admits {
		k.cache.hurryClosed()
		k.reopenWake.Raise()
	}
	if sameReaders && (next.phase == Locked) == (previous.phase == Locked) {
		return
	}
	if dropped := k.cache.closeAll(next.revokes); dropped > 0 && next.refusal != nil {
		k.Log.Error("dropped KEKs, since access to them is revoked", "keys", dropped, "error", next.refusal)
		next.Observer.KeysEndangered(Revoked, dropped)
	}
	k.failures.forgetRefusals()
	k.cache.hurryClosed()
	k.reopenWake.Raise()
}

func (k *Keyring) logChanges(previous, next *snapshot) {
	if next.kek != nil && next.kek != previous.kek && k.active.madeBecause != "" {
		k.Log.Info("new KEK", "reason", k.active.madeBecause,
			"key_id", next.kek.header.KeyID, "slots", len(next.kek.header.Slots))
		if next.lacksSlot {
			k.Log.Warn("writing with fewer slots than there are backends", "key_id", next.kek.header.KeyID)
		}
	}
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
	s := k.snapshot.Load()
	for _, w := range s.writers {
		if w.locking() && w.health.Exits(w.onDenied, grace) {
			return true, w.health.Err
		}
	}
	return s.phase == Locked, nil
}
