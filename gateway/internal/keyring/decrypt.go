package keyring

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

const (
	// handoverMargin lets the cause of a shared call reach the caller who began it.
	handoverMargin = 80 * time.Millisecond
	// Peers' headers get this share of a key service's quota.
	peerCallsPerSecond = 1
	peerCallBurst      = 32
)

// Decrypt opens data in either format, or another plugin's. keyID is the
// request's or, for an envelope that opened under KMS v1, its header's.
func (k *Keyring) Decrypt(ctx context.Context, stored backends.Stored) (plaintext []byte, keyID string, err error) {
	keyID = stored.KeyID
	if len(stored.Ciphertext) == 0 {
		return nil, keyID, badRequest(errors.New("the ciphertext is empty"))
	}
	s := k.await(ctx, (*snapshot).holdsReads)
	if s.phase == Locked || s.holdsReads() {
		return nil, keyID, s.whyClosed()
	}
	if envelope.IsEnvelope(stored.Ciphertext, stored.Annotations) {
		plaintext, keyID, err = k.decryptEnvelope(ctx, s, stored)
	} else {
		plaintext, err = k.decryptLegacy(ctx, s, stored)
	}
	// The keyring may have locked while a backend was being asked.
	if latest := k.snapshot.Load(); latest.phase == Locked {
		return nil, keyID, latest.whyClosed()
	}
	return plaintext, keyID, err
}

func (k *Keyring) decryptEnvelope(ctx context.Context, s *snapshot, stored backends.Stored) ([]byte, string, error) {
	sealed, err := envelope.Split(stored.Ciphertext, stored.Annotations, stored.V1)
	if err != nil {
		return nil, stored.KeyID, k.damaged(ctx, stored, err)
	}
	key := k.cachedKey(s, sealed.Header)
	if span := trace.SpanFromContext(ctx); span.IsRecording() {
		span.SetAttributes(attribute.Bool("kms.cache.hit", key != nil))
	}
	if key == nil {
		header, err := envelope.ParseHeader(sealed.Header)
		if err != nil {
			return nil, stored.KeyID, k.damaged(ctx, stored, err)
		}
		key, err = k.fetchKey(ctx, s, header)
		if err != nil {
			return nil, stored.KeyID, err
		}
	}
	if key != s.key {
		k.use(k.index.find(string(sealed.Header)))
	}
	if !stored.V1 && stored.KeyID != key.Header.KeyID {
		err := errors.New("the request's key_id is not the one in the envelope's header")
		return nil, stored.KeyID, k.damaged(ctx, stored, err)
	}
	plaintext, err := key.Open(sealed)
	if err != nil {
		return nil, stored.KeyID, k.damaged(ctx, stored, err)
	}
	return plaintext, key.Header.KeyID, nil
}

// cachedKey returns the KEK of a stored header if it is open and its lease runs.
func (k *Keyring) cachedKey(s *snapshot, header []byte) *envelope.Key {
	if s.phase.writes() && s.key != nil && bytes.Equal(header, s.key.Header.Bytes()) {
		return s.key
	}
	return k.index.find(string(header)).openKey()
}

// use notes that data needs e, which may be nil.
func (k *Keyring) use(e *entry) {
	if e == nil {
		return
	}
	k.index.touch(e)
	if e.row.Load().Watched() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.tell(e, table.Event{Kind: table.Used})
	}
}

// opening is one call for a header's KEK, which concurrent misses share.
type opening struct {
	done chan struct{}
	key  *envelope.Key
	err  error
}

// fetchKey has the backends open a header, or joins a call that does.
func (k *Keyring) fetchKey(ctx context.Context, s *snapshot, header *envelope.Header) (*envelope.Key, error) {
	ctx, cancel := s.withMargin(ctx)
	defer cancel()
	for {
		began := time.Now()
		key, err := k.awaitOpening(ctx, s, header)
		if err == nil {
			return key, nil
		}
		// The call that was joined may have had less time than this caller has.
		deadline, _ := ctx.Deadline()
		timedOut := errors.Is(err, context.DeadlineExceeded) && time.Since(began) > 0
		if timedOut && ctx.Err() == nil && time.Until(deadline) > deadlineMargin {
			continue
		}
		if ends := k.rowOf(string(header.Bytes())).LeaseEnds(); !ends.IsZero() && !time.Now().Before(ends) {
			err = fmt.Errorf("the outage lease of %v has ended: %w", s.OutageLease, err)
		}
		return nil, err
	}
}

func (k *Keyring) awaitOpening(ctx context.Context, s *snapshot, header *envelope.Header) (*envelope.Key, error) {
	resume, release, err := k.Wait(ctx)
	if err != nil {
		return nil, err
	}
	defer resume()
	o, q := k.joinOpening(header)
	if q == nil {
		defer release()
	} else {
		// The call outlasts a first caller who leaves, or who is in a hurry.
		deadline, _ := ctx.Deadline()
		limit := max(time.Until(deadline)-handoverMargin, s.AttemptTimeout*13/10)
		shared, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
		go func() {
			defer release()
			defer cancel()
			k.endOpening(shared, o, *q, q.askForCaller(shared, s.paths))
		}()
	}
	select {
	case <-o.done:
		return o.key, o.err
	case <-ctx.Done():
		return nil, &backends.Error{Err: fmt.Errorf("no backend opened the KEK in time: %w", ctx.Err())}
	}
}

// joinOpening returns the opening to wait for. If that is a new one, the caller must ask its question.
func (k *Keyring) joinOpening(header *envelope.Header) (*opening, *question) {
	id := string(header.Bytes())
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.index.find(id)
	if e != nil && e.row.Load().Reach.Live != table.Up {
		k.fallBack(e)
	}
	o := &opening{done: make(chan struct{}), key: e.openKey()}
	if o.key == nil {
		o.err = k.unreadable.recentRefusal(headerItem(id))
	}
	if o.key != nil || o.err != nil {
		close(o.done)
		return o, nil
	}
	if under := k.openings[id]; under != nil {
		return under, nil
	}
	k.openings[id] = o
	q := &question{header: header}
	if e != nil {
		q.rescue = e.rescue
	}
	return o, q
}

func (k *Keyring) endOpening(ctx context.Context, o *opening, q question, a answer) {
	defer close(o.done)
	id := string(q.header.Bytes())
	k.mu.Lock()
	delete(k.openings, id)
	o.key, o.err = a.KEK, a.err
	e := k.index.find(id)
	if a.err == nil {
		e = k.addHeader(q.header, table.Row{})
	}
	k.hear(e, a)
	if a.event == table.Unanswered {
		k.fallBack(e)
		if key := e.openKey(); key != nil {
			o.key, o.err = key, nil
		}
	}
	if o.err != nil && !k.IsTrial(ctx) {
		k.unreadable.note(q.item(), keyName(q.slots()), o.err)
	}
	cached := k.disk.keysStored()
	k.mu.Unlock()
	// What has been served must also be there after a restart in an outage.
	cached.wait()
}

// fallBack lets a KEK from the key cache serve, since its backends are in an outage. Until the
// first probes have ended, that may yet be a revocation. k.mu is held.
func (k *Keyring) fallBack(e *entry) {
	if e != nil && e.row.Load().Recalled && k.facts.verdictsAreIn() {
		k.tell(e, table.Event{Kind: table.FellBack})
	}
}

func (k *Keyring) decryptLegacy(ctx context.Context, s *snapshot, stored backends.Stored) ([]byte, error) {
	resume, release, err := k.Wait(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	defer resume()
	q := question{stored: stored}
	item := q.item()
	k.mu.Lock()
	refusal := k.unreadable.recentRefusal(item)
	k.mu.Unlock()
	if refusal != nil {
		return nil, refusal
	}
	callCtx, cancel := s.withMargin(ctx)
	defer cancel()
	a := q.askForCaller(callCtx, s.paths)

	k.mu.Lock()
	defer k.mu.Unlock()
	if a.err != nil {
		if !k.IsTrial(ctx) {
			k.unreadable.note(item, keyName(q.slots()), a.err)
		}
		return nil, a.err
	}
	k.unreadable.opened(item)
	k.noteSpecimen(stored, a)
	return a.Plaintext, nil
}

// noteSpecimen keeps one ciphertext for each key, with which a config can be tried. k.mu is held.
func (k *Keyring) noteSpecimen(stored backends.Stored, a answer) *entry {
	specimen := store.Specimen{
		Type: a.By.Type, Key: a.Key,
		V1: stored.V1, Ciphertext: stored.Ciphertext, KeyID: stored.KeyID, Annotations: stored.Annotations,
	}
	e := k.index.find(specimenID(specimen))
	if e != nil && e.group.openers[a.By.ID] && a.event == table.Opened && e.row.Load().RefusedSince.IsZero() {
		return e
	}
	specimen.Ciphertext = bytes.Clone(stored.Ciphertext)
	e = k.addSpecimen(specimen, table.Row{})
	k.hear(e, a)
	return e
}

// damaged lists an envelope that fails for no fault of a key, and returns its error.
func (k *Keyring) damaged(ctx context.Context, stored backends.Stored, cause error) error {
	err := badRequest(cause)
	if !k.IsTrial(ctx) {
		item := storedItem(stored)
		k.mu.Lock()
		defer k.mu.Unlock()
		k.unreadable.note(item, damagedData, err)
	}
	return err
}

// ErrPeerQuota says that a peer's header was not tried.
var ErrPeerQuota = errors.New("too many peers' headers were offered; it will be tried again")

// OpenPeerHeader opens and remembers another node's KEK, so that data under it
// can be read in an outage. Anyone may have made the header: it is never written
// under, and its failure is not listed as unreadable data.
func (k *Keyring) OpenPeerHeader(ctx context.Context, raw []byte) error {
	header, err := envelope.ParseHeader(raw)
	if err != nil {
		return badRequest(err)
	}
	s := k.await(ctx, (*snapshot).holdsReads)
	switch row := k.rowOf(string(raw)); {
	case s.phase == Locked, s.holdsReads():
		return s.whyClosed()
	case row.Serves(time.Now()) && row.RefusedSince.IsZero():
		return k.touchPeer(raw)
	case !k.peerCalls.Allow():
		return ErrPeerQuota
	}
	ctx, cancel := s.withMargin(ctx)
	defer cancel()
	a := question{header: header}.ask(breaker.InBackground(ctx), s.live)
	if a.err != nil {
		return a.err
	}
	k.mu.Lock()
	k.hear(k.addHeader(header, table.Row{Peer: true}), a)
	cached := k.disk.keysStored()
	k.mu.Unlock()
	cached.wait()
	return k.touchPeer(raw)
}

// touchPeer keeps a header that peers still show from being the next to go.
func (k *Keyring) touchPeer(raw []byte) error {
	e := k.index.find(string(raw))
	if e.openKey() == nil {
		return k.snapshot.Load().explain("its KEK was revoked meanwhile")
	}
	k.index.touch(e)
	return nil
}
