package keyring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// minProbeGap is the fastest pace, except that a draft is taken up at once.
const minProbeGap = time.Second

// probe is one examination of a location.
type probe struct {
	member
	location *location
	settings policy.Settings
	began    time.Time
	// plaintext makes the round trip. It is the payload of draft, if that is set.
	plaintext []byte
	draft     *draft
	// slot is reopened, if it is set.
	slot *ownSlot
	// known, if set, is a key whose round trip is left out, since slot shows that it unwraps.
	known *backends.Key
}

// findings are a probe's results.
type findings struct {
	wrapped backends.Wrapped
	err     error
	slotKey *envelope.Key
	slotErr error
}

// configureCalls tells the backends of l how they are called.
func (k *Keyring) configureCalls(l lineup) {
	for _, m := range l.members {
		m.backend.calls.Configure(breaker.Options{
			Settings: l.Settings, Name: m.Name, Probed: m.writes(), Tracer: k.Tracer,
			OnAttempt: func(ctx context.Context, a breaker.Attempt) { l.Observer.Attempt(ctx, m.Name, a) },
			NeedsProbe: func(at *breaker.Location) {
				m.backend.locations[slices.Index(m.backend.calls.Locations(), at)].requestProbe()
			},
		})
	}
}

func (k *Keyring) startProbes(b *backend) {
	if b.stopProbes == nil && k.life != nil {
		var ctx context.Context
		ctx, b.stopProbes = context.WithCancel(k.life)
		for _, l := range b.locations {
			k.background.Go(func() { k.probeLoop(ctx, b, l) })
		}
	}
	for _, l := range b.locations {
		l.wake.Raise()
	}
}

func (k *Keyring) probeLoop(ctx context.Context, b *backend, l *location) {
	for ctx.Err() == nil {
		probeCtx, abort := context.WithCancel(ctx)
		if p, wait := k.nextProbe(b, l, abort); p != nil {
			k.runProbe(probeCtx, p)
		} else {
			l.wake.Wait(ctx, wait)
		}
		abort()
	}
}

// nextProbe returns the probe that is due, or else how long until one is.
func (k *Keyring) nextProbe(b *backend, l *location, abort context.CancelFunc) (*probe, time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	m, inUse := k.memberOf(b)
	d := k.draft
	slotWanted := d != nil && !d.hasSlotOf(b)
	if !inUse || !m.writes() || (b.escrow && !slotWanted) {
		return nil, idle
	}
	gap := l.Health().ProbeGap(k.ProbeInterval)
	unconfirmed := l.nextKey != nil || (b.slot != nil && b.slot.disowned == 1)
	routine := false
	switch {
	case slotWanted && !d.asked[l]:
		gap = 0
	case l.requested.Load(), l.Health().Err == nil && (slotWanted || unconfirmed):
		gap = min(gap, minProbeGap)
	case l.Health().Err == nil:
		routine, gap = l.Health().Probed(), gap-l.early
	}
	if wait := time.Until(l.probeBegan.Add(gap)); wait > 0 {
		return nil, wait
	}

	l.requested.Store(false)
	l.probeBegan, l.abortProbe = time.Now(), abort
	p := &probe{
		member: m, location: l, settings: k.Settings, began: l.probeBegan,
		plaintext: readpath.ProbeText(), draft: d, slot: b.slot,
	}
	l.early = 0
	if !routine {
		l.early = k.ProbeInterval - pause.UpTo(k.ProbeInterval)
	}
	// Two calls show a revocation. So routine probes take turns at the third, while that still renews the lease in
	// time.
	if routine && d == nil && b.slot != nil && b.slot.proven && b.slot.failure == nil &&
		6*k.ProbeInterval <= k.OutageLease {
		l.slotsTurn = !l.slotsTurn
		if l.slotsTurn {
			p.known = l.key
		} else {
			p.slot = nil
		}
	}
	if d != nil {
		d.asked[l] = true
		p.plaintext = d.secret.Payload(b.backendType)
	}
	return p, 0
}

// runProbe examines a location, and again with new credentials if it refuses.
func (k *Keyring) runProbe(ctx context.Context, p *probe) {
	name := "backend.probe"
	if p.draft != nil {
		name = "keyring.new_key"
	}
	ctx, span := k.Tracer.Start(ctx, name, trace.WithAttributes(
		attribute.String("kms.backend", p.Name), attribute.String("kms.backend.type", p.backend.backendType)))
	defer span.End()

	found := k.examine(ctx, p)
	if suspected := k.judge(ctx, p, found); suspected {
		p.known = nil
		found = findings{err: p.refreshCredentials(ctx)}
		if found.err == nil {
			found = k.examine(ctx, p)
		}
		k.judge(ctx, p, found)
	}
	if found.err != nil && ctx.Err() == nil {
		span.SetStatus(codes.Error, found.err.Error())
		span.SetAttributes(attribute.String("error.type", backends.AsError(found.err).Kind.String()))
	}
}

func (p *probe) refreshCredentials(ctx context.Context) error {
	// Some sources, such as an external program, are far slower than a KMS.
	ctx, cancel := context.WithTimeout(ctx, 5*p.settings.AttemptTimeout)
	defer cancel()
	return p.location.Backend().Refresh(ctx)
}

// isUnder allows for a service that tells the version only when it unwraps.
func isUnder(wrapped backends.Wrapped, key backends.Key) bool {
	wrapped.Key.Version = cmp.Or(wrapped.Key.Version, key.Version)
	return wrapped.Key == key
}

// examine makes a round trip and reopens the backend's slot, side by side.
func (k *Keyring) examine(ctx context.Context, p *probe) findings {
	var found findings
	var reopening sync.WaitGroup
	slotCtx, skipSlot := context.WithCancel(ctx)
	defer skipSlot()
	if p.slot != nil {
		reopening.Go(func() {
			open := readpath.SlotOpener(p.slot.kek.header, p.slot.index)
			found.slotKey, found.slotErr = breaker.Probe(slotCtx, p.location.Location, "unwrap", open)
		})
	}
	found.wrapped, found.err = readpath.Wrap(ctx, p.location.Location, p.plaintext)
	if found.err == nil && p.known != nil && isUnder(found.wrapped, *p.known) {
		reopening.Wait()
		if found.slotErr == nil {
			found.wrapped.Key = *p.known
			return found
		}
	}
	if found.err == nil {
		k.noteAnswer(p)
		p.backend.lastWrap.Store(new(found.wrapped.Key))
		found.wrapped, found.err = readpath.Prove(ctx, p.location.Location, found.wrapped, p.plaintext)
	}
	readOnly := found.err != nil && backends.AsError(found.err).StillUnwraps
	if found.err != nil && !readOnly {
		skipSlot()
		if backends.AsError(found.err).Kind == backends.BadRequest {
			found.err = &backends.Error{Err: fmt.Errorf("the probe's round trip failed: %w", found.err)}
		}
	}
	reopening.Wait()
	// A key that no longer wraps can still be revoked, and only its slot shows that.
	if readOnly && policy.IsRefusal(found.slotErr) {
		found.err = found.slotErr
	}
	return found
}

// checkReaders asks each backend that only decrypts whether it may, until it has once said so.
// A reload asks before it takes a file, and a start cannot wait for that.
func (k *Keyring) checkReaders(ctx context.Context) {
	settled := map[*backend]bool{}
	for pause.For(ctx, minProbeGap) {
		s := k.snapshot.Load()
		unsettled := func(m member) bool { return m.DecryptOnly && !m.Retired && !settled[m.backend] }
		for _, t := range tryAll(ctx, s.those(unsettled), nil) {
			settled[t.backend] = t.err == nil || errors.Is(t.err, readpath.ErrUntold)
			if settled[t.backend] || policy.IsRefusal(t.err) {
				t.backend.unwrapAnswer.Store(&t.err)
			}
		}
		if !slices.ContainsFunc(s.members, unsettled) {
			return
		}
		pause.For(ctx, s.ProbeInterval)
	}
}
