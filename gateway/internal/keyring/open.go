package keyring

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/singleflight"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

const (
	// maxOpeningBytes bounds the headers that backends are being asked for.
	// Each counts with its copies, and openingBytes for its goroutines.
	maxOpeningBytes = 16 << 20
	openingBytes    = 16 << 10
	// handoverMargin lets the cause of a shared call reach the caller who began it.
	handoverMargin = 20 * time.Millisecond
)

func (k *Keyring) decryptLegacy(ctx context.Context, s *snapshot, stored backends.Stored) ([]byte, error) {
	item := legacyItem(stored)
	if err := k.failures.recentRefusal(item); err != nil {
		return nil, err
	}
	ctx, cancel := s.withMargin(ctx)
	defer cancel()
	plaintext, err := s.path.OpenLegacy(ctx, stored)
	switch {
	case err == nil:
		k.failures.succeeded(item)
		k.legacy.note(stored)
	case !errors.Is(ctx.Err(), context.Canceled):
		k.failures.failed(item, legacySlots(stored), err)
	}
	return plaintext, err
}

func (k *Keyring) decryptEnvelope(ctx context.Context, s *snapshot, stored backends.Stored) ([]byte, string, error) {
	sealed, err := envelope.Split(stored.Ciphertext, stored.Annotations, stored.V1)
	if err != nil {
		return nil, stored.KeyID, badRequest(err)
	}
	key := k.cachedKey(s, sealed.Header)
	if span := trace.SpanFromContext(ctx); span.IsRecording() {
		span.SetAttributes(attribute.Bool("kms.cache.hit", key != nil))
	}
	if key == nil {
		key, err = k.openOnMiss(ctx, s, sealed.Header)
		if err != nil {
			return nil, stored.KeyID, err
		}
	}
	if !stored.V1 && stored.KeyID != key.Header.KeyID {
		return nil, stored.KeyID, badRequest(errors.New("the request's key_id is not the one in the envelope's header"))
	}
	plaintext, err := key.Open(sealed)
	if err != nil {
		return nil, stored.KeyID, badRequest(err)
	}
	return plaintext, key.Header.KeyID, nil
}

// IsCached reports whether Decrypt would need no backend for stored.
func (k *Keyring) IsCached(stored backends.Stored) bool {
	sealed, err := envelope.Split(stored.Ciphertext, stored.Annotations, stored.V1)
	return err == nil && k.cachedKey(k.snapshot.Load(), sealed.Header) != nil
}

// cachedKey returns the KEK of a stored header if it is open and its lease runs.
func (k *Keyring) cachedKey(s *snapshot, header []byte) *envelope.Key {
	if s.phase.writes() && s.key != nil && bytes.Equal(header, s.key.Header.Bytes()) {
		return s.key
	}
	return k.cache.get(header, s.Lease)
}

// openOnMiss asks the backends for a header's KEK, or joins a call that does.
func (k *Keyring) openOnMiss(ctx context.Context, s *snapshot, header []byte) (*envelope.Key, error) {
	if k.cache.isUnconfirmed(header) && !s.worthReopening(parsed(string(header))) {
		if key := k.fromKeyCache(header); key != nil {
			return key, nil
		}
	}
	if err := k.failures.recentRefusal(headerItem(header)); err != nil {
		return nil, err
	}
	ctx, cancel := s.withMargin(ctx)
	defer cancel()
	for {
		began := time.Now()
		key, err := k.joinOpening(ctx, s, header)
		if err == nil {
			return key, nil
		}
		// The call that was joined may have had less time than this caller has.
		deadline, _ := ctx.Deadline()
		timedOut := errors.Is(err, context.DeadlineExceeded) && time.Since(began) > 0
		if timedOut && ctx.Err() == nil && time.Until(deadline) > deadlineMargin {
			continue
		}
		if k.cache.leaseHasEnded(header, s.Lease) {
			err = fmt.Errorf("the outage lease of %v has ended: %w", s.Lease, err)
		}
		return nil, err
	}
}

func (k *Keyring) joinOpening(ctx context.Context, s *snapshot, raw []byte) (*envelope.Key, error) {
	weight := int64(openingBytes + 3*len(raw))
	if err := k.openingRoom.Acquire(ctx, weight); err != nil {
		return nil, notOpenedInTime(err)
	}
	header := string(raw)
	shared := k.openings.DoChan(header, func() (any, error) { return k.openForCallers(ctx, s, []byte(header)) })
	// The room stays taken until the call ends, even if this caller leaves.
	answer := make(chan singleflight.Result, 1)
	go func() {
		answer <- <-shared
		k.openingRoom.Release(weight)
	}()
	select {
	case result := <-answer:
		key, _ := result.Val.(*envelope.Key)
		return key, result.Err
	case <-ctx.Done():
		return nil, notOpenedInTime(ctx.Err())
	}
}

func notOpenedInTime(cause error) error {
	return &backends.Error{Err: fmt.Errorf("no backend opened the KEK in time: %w", cause)}
}

// openForCallers is the call that concurrent misses share. So it outlasts a
// first caller who leaves, or who is in a hurry.
func (k *Keyring) openForCallers(first context.Context, s *snapshot, raw []byte) (*envelope.Key, error) {
	if key := k.cache.get(raw, s.Lease); key != nil {
		return key, nil
	}
	header, err := envelope.ParseHeader(raw)
	if err != nil {
		return nil, badRequest(err)
	}
	deadline, _ := first.Deadline()
	limit := max(time.Until(deadline)-handoverMargin, s.Settings.AttemptTimeout*7/5)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(first), limit)
	defer cancel()
	key, err := s.path.OpenHeader(ctx, header)
	if err != nil && backends.AsError(err).Kind == backends.Outage {
		if cached := k.fromKeyCache(raw); cached != nil {
			return cached, nil
		}
	}
	if readpath.Revoked(err) {
		k.cache.doubt(raw)
	}
	if err != nil {
		k.failures.failed(headerItem(raw), header.Slots, err)
		return nil, err
	}
	k.keep(key)
	return key, nil
}

// keep caches a KEK that a backend has just opened, unless that was revoked meanwhile.
func (k *Keyring) keep(key *envelope.Key) {
	k.failures.succeeded(headerItem(key.Header.Bytes()))
	k.mu.Lock()
	defer k.mu.Unlock()
	s := k.snapshot.Load()
	if s.revokes(key.Header) {
		return
	}
	held := new(lease)
	isCurrent := s.kek != nil && bytes.Equal(key.Header.Bytes(), s.kek.header.Bytes())
	if isCurrent {
		held = s.kek.lease
	}
	held.renew(time.Now())
	k.cache.put(key, held, s.reopenInterval())
}
