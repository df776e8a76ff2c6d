package keyring

import (
	"context"
	"fmt"
	"path"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

const (
	maxPlaintext = 4096
	// deadlineMargin is how early a call gives up, so that its caller has the
	// cause 150 ms before its own deadline.
	deadlineMargin = 180 * time.Millisecond
)

// Status is what the API server is told.
type Status struct {
	KeyID string
	// Outage says why calls are failing. The API server goes on writing with
	// the seed that it has, because it still gets a KeyID.
	Outage error
}

// await returns the first snapshot that does not hold the call, or else the
// latest one when the caller's time is up.
func (k *Keyring) await(ctx context.Context, holds func(*snapshot) bool) *snapshot {
	s := k.snapshot.Load()
	if !holds(s) {
		return s
	}
	resume, release, err := k.Wait(ctx)
	if err != nil {
		return s
	}
	defer release()
	defer resume()
	ctx, cancel := s.withMargin(ctx)
	defer cancel()
	return k.outwait(ctx, holds)
}

// outwait returns the first snapshot that does not hold, or else the latest one when ctx is done.
func (k *Keyring) outwait(ctx context.Context, holds func(*snapshot) bool) *snapshot {
	s := k.snapshot.Load()
	for holds(s) && ctx.Err() == nil {
		select {
		case <-s.superseded:
		case <-ctx.Done():
		}
		s = k.snapshot.Load()
	}
	return s
}

// withMargin ends a little before ctx, and also if that has no deadline.
func (s *snapshot) withMargin(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok {
		return context.WithTimeout(ctx, answeringLimit+s.AttemptTimeout)
	}
	return context.WithDeadline(ctx, deadline.Add(-min(deadlineMargin, time.Until(deadline)/2)))
}

// Encrypted is the answer to Encrypt.
type Encrypted struct {
	Ciphertext []byte
	KeyID      string
	// Annotations is shared between calls and must not be changed.
	Annotations map[string][]byte
	// LacksSlot says that a writing backend has no slot in the KEK.
	LacksSlot bool
	// AliasOf is the key that was used, if KeyID is an alias.
	AliasOf string
}

// whyClosed explains a snapshot that is locked or admits no call.
func (s *snapshot) whyClosed() error {
	if s.fault != nil {
		return s.settled().fault
	}
	return s.explain("the keyring is starting")
}

func badRequest(err error) error { return &backends.Error{Kind: backends.BadRequest, Err: err} }

// Status calls no backend. An error makes the API server stop writing.
func (k *Keyring) Status(ctx context.Context) (Status, error) {
	return k.await(ctx, (*snapshot).holdsWrites).settled().status()
}

func (s *snapshot) status() (Status, error) {
	switch {
	case s.fault != nil && (s.phase == Locked || !s.keepsKeyID):
		return Status{}, s.fault
	case s.direct():
		return Status{KeyID: s.members[0].Backend.Info().Key, Outage: s.fault}, nil
	default:
		return Status{KeyID: s.own.header.KeyID, Outage: s.fault}, nil
	}
}

// Await returns once the keyring has started, whatever it found, or ctx is done.
func (k *Keyring) Await(ctx context.Context) { k.outwait(ctx, (*snapshot).holdsWrites) }

// Encrypt protects plaintext in the configured format.
func (k *Keyring) Encrypt(ctx context.Context, plaintext []byte, v1 bool) (Encrypted, error) {
	if len(plaintext) == 0 || len(plaintext) > maxPlaintext {
		return Encrypted{}, badRequest(fmt.Errorf("a plaintext has 1 to %d bytes, not %d",
			maxPlaintext, len(plaintext)))
	}
	s := k.await(ctx, func(s *snapshot) bool { return !s.started || (!s.direct() && s.holdsWrites()) })
	switch {
	case s.direct() && s.started:
		return k.encryptDirect(ctx, s, plaintext)
	case s.fault != nil:
		return Encrypted{}, s.whyClosed()
	}
	message := s.own.messages.sealed.Add(1)
	if message > maxMessages {
		return Encrypted{}, s.explain("the KEK has reached its limit of messages and could not be replaced")
	}
	k.reserve(&s.own.messages, message)
	// The keyring may have locked while the disk was being waited for.
	if latest := k.snapshot.Load(); latest.revoked {
		return Encrypted{}, latest.whyClosed()
	}
	out := Encrypted{Ciphertext: s.key.Seal(plaintext, v1), KeyID: s.own.header.KeyID, LacksSlot: s.lacksSlot}
	if !v1 {
		out.Annotations = s.own.annotations
	}
	return out, nil
}

// encryptDirect does not wait for the first verdict before it calls a backend,
// which may be slow, but does before it answers: what cannot be read must not
// be stored.
func (k *Keyring) encryptDirect(ctx context.Context, s *snapshot, plaintext []byte) (Encrypted, error) {
	if s.refusal != nil {
		return Encrypted{}, s.whyClosed()
	}
	if s.live.IsSlot(plaintext) {
		return Encrypted{}, badRequest(readpath.ErrSlotReplay)
	}
	primary := s.members[0]
	wrap := func(ctx context.Context, at backends.Backend) (backends.Wrapped, error) {
		return at.Wrap(ctx, plaintext)
	}
	resume, release, err := k.Wait(ctx)
	if err != nil {
		return Encrypted{}, err
	}
	callCtx, cancel := s.withMargin(ctx)
	defer cancel()
	call := breaker.Call[backends.Wrapped]{Backend: primary.backend.calls, Run: wrap}
	wrapped, err := breaker.Do(callCtx, "wrap", call)
	resume()
	release()
	if err != nil {
		return Encrypted{}, err
	}
	s = k.await(ctx, (*snapshot).holdsWrites)
	if !s.admits || s.phase == Locked || (s.direct() && s.refusal != nil) {
		return Encrypted{}, s.whyClosed()
	}
	primary.backend.lastWrap.Store(&wrapped.Key)
	return primary.directly(wrapped), nil
}

// directly returns what the direct format stores for the result of a Wrap.
func (m member) directly(wrapped backends.Wrapped) Encrypted {
	writer := m.Backend.(backends.DirectWriter) //nolint:forcetypeassert // The config has been checked.
	return Encrypted{
		Ciphertext: writer.DirectCiphertext(wrapped), KeyID: m.Backend.Info().Key, AliasOf: m.aliasOf(wrapped.Key),
	}
}

// aliasOf returns the last part of a key's name, which its replicas share, unless m's config names the key so.
func (m member) aliasOf(key backends.Key) string {
	if key.Name == "" || path.Base(key.Name) == path.Base(m.Backend.Info().Key) {
		return ""
	}
	return path.Base(key.Name)
}
