package keyring

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

const (
	// Reopening takes at most this much of a key service's quota.
	reopensPerSecond = 100
	reopensAtOnce    = 8
	// retryReopenAfter follows an outage.
	retryReopenAfter = time.Minute
	// confirmAfter follows a first refusal, which may be a permission in flux.
	confirmAfter = 10 * time.Second
)

// reopenLoop asks the backends for each known KEK at intervals. That renews its
// lease, and finds out in good time if it no longer opens.
func (k *Keyring) reopenLoop(ctx context.Context) {
	pace := rate.NewLimiter(reopensPerSecond, 1)
	for ctx.Err() == nil {
		now := time.Now()
		due, next := k.cache.due(now, now.Add(k.snapshot.Load().reopenInterval()))
		var calls errgroup.Group
		calls.SetLimit(reopensAtOnce)
		for _, raw := range due {
			s, header := k.snapshot.Load(), parsed(raw)
			if !s.worthReopening(header) {
				k.postpone(s, header)
			} else if pace.Wait(ctx) == nil {
				calls.Go(func() error {
					k.reopen(ctx, s, header)
					return nil
				})
			}
		}
		_ = calls.Wait() // None returns an error.
		if len(due) == 0 {
			k.reopenWake.Wait(ctx, time.Until(next))
		}
	}
}

// worthReopening reports whether a backend that holds a slot of header may answer.
func (s *snapshot) worthReopening(header *envelope.Header) bool {
	if s.phase == Locked || s.holdsReads() {
		return false
	}
	return slices.ContainsFunc(s.unrefused.Holders(header), func(r readpath.Reader) bool {
		for _, l := range r.Locations() {
			if l.Health().Reads() {
				return true
			}
		}
		return false
	})
}

func (k *Keyring) reopen(ctx context.Context, s *snapshot, header *envelope.Header) {
	callCtx, cancel := context.WithTimeout(ctx, 5*s.Settings.AttemptTimeout)
	defer cancel()
	key, err := s.path.OpenHeader(callCtx, header)
	if err == nil {
		// In case it was revoked meanwhile, and is not kept.
		k.postpone(s, header)
		k.keep(key)
		return
	}
	if ctx.Err() != nil {
		return
	}
	cause := backends.AsError(err)
	if cause.Kind != backends.Outage {
		k.reopenRefused(s, header, err)
		return
	}
	k.failures.failed(headerItem(header.Bytes()), header.Slots, err)
	k.postpone(s, header)
	if cause.Throttled {
		pause.For(ctx, time.Second)
	}
}

// postpone leaves a KEK for later, and drops it if its lease is over.
func (k *Keyring) postpone(s *snapshot, header *envelope.Header) {
	expired := k.cache.update(string(header.Bytes()), func(e *entry) bool {
		e.reopenAt = time.Now().Add(min(retryReopenAfter, s.reopenInterval()/2))
		return s.leaseIsOver(e) && k.cache.close(e)
	})
	if expired {
		k.reportDanger(s, Expired, header, nil)
	}
}

func (s *snapshot) leaseIsOver(e *entry) bool { return !time.Now().Before(e.lease.ends(s.Lease)) }

// reopenRefused deals with a KEK that its backends have turned down, for good
// if they do so twice.
func (k *Keyring) reopenRefused(s *snapshot, header *envelope.Header, err error) {
	raw, now := string(header.Bytes()), time.Now()
	if readpath.Revoked(err) {
		k.cache.doubt(header.Bytes())
	}
	var danger Danger
	var forget bool
	confirmed := k.cache.update(raw, func(e *entry) bool {
		if e.refusedSince.IsZero() {
			e.refusedSince, e.reopenAt = now, now.Add(min(confirmAfter, s.reopenInterval()/2))
			return false
		}
		e.reopenAt = now.Add(s.reopenInterval())
		if readpath.Revoked(err) {
			// A permission may still be on its way, so the gaps only double.
			e.reopenAt = now.Add(min(max(now.Sub(e.refusedSince), confirmAfter), s.reopenInterval()))
		}
		switch {
		case e.secret == nil:
			forget = now.Sub(e.refusedSince) > s.Lease
		case readpath.Revoked(err):
			danger = Revoked
			k.cache.close(e)
		case s.leaseIsOver(e):
			danger = Expired
			k.cache.close(e)
		case now.Sub(e.refusedSince) < s.reopenInterval():
			danger = Unrecognised
		}
		return true
	})
	if confirmed {
		k.failures.failed(headerItem(header.Bytes()), header.Slots, err)
	}
	if forget {
		k.cache.remove(raw)
	}
	if danger != "" {
		k.reportDanger(s, danger, header, err)
	}
}

func (k *Keyring) reportDanger(s *snapshot, danger Danger, header *envelope.Header, err error) {
	s.Observer.KeysEndangered(danger, 1)
	key := keyName(header.Slots)
	if _, due := k.repeats.Due(string(danger) + key); !due {
		return
	}
	message := map[Danger]string{
		Revoked: "dropped a KEK, since access to it is revoked; data under it cannot be read",
		Expired: "dropped a KEK, since no backend has opened it within the outage lease",
		Unrecognised: "no backend recognises a KEK any more, so this may be its last copy; " +
			"restore the backend's key, or rewrap the data before the lease ends and before any restart",
	}[danger]
	k.Log.Error(message, "key", key, "key_id", header.KeyID, "error", err)
}
