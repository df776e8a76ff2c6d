//go:build !awsonly

package vault

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

const (
	// lookupEvery bounds the time between lookups. Something else may renew the token in place.
	lookupEvery   = 5 * time.Minute
	lookupTimeout = 5 * time.Second
	// expirySlack covers Vault's rounding of a ttl to whole seconds.
	expirySlack = 2 * time.Second
	// A token is ending in the last 1/endingPart of its life. Vault Agent renews or replaces it sooner.
	endingPart = 10
)

// term is the life of a token. Its zero value is that of a token with no known end.
type term struct {
	expiry time.Time
	// granted is the life that the token was created with.
	granted time.Duration
}

func (t term) endsWithin(d time.Duration) bool {
	return !t.expiry.IsZero() && time.Until(t.expiry) <= d
}

// lifetime is what Vault last said about the end of a token from a file.
type lifetime struct {
	mu   sync.Mutex
	term term
	// next is when a lookup is due.
	next time.Time
}

func (l *lifetime) known() term {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.term
}

// worked notes that Vault has accepted the token, and looks it up in the background if that is due.
func (l *lifetime) worked(ctx context.Context, c *api.Client) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.term.endsWithin(-transport.MaxCall) { // It was renewed, and no lookup has told.
		l.term = term{}
	}
	if time.Now().Before(l.next) {
		return
	}
	l.next = time.Now().Add(lookupEvery)
	go func() { _ = l.lookUp(ctx, c) }() // A policy may forbid it.
}

// denied returns what a denial means. Vault has the same words for a token that has expired and for
// one that was revoked, but only the latter is someone's decision. The former is an outage.
func (l *lifetime) denied(ctx context.Context, c *api.Client, denial *backends.Error) error {
	known := l.known()
	if !known.endsWithin(expirySlack) {
		if denial.BadCredentials {
			l.forget() // A revoked token must not pass for an expired one later.
		}
		return denial
	}
	if !denial.BadCredentials && l.lookUp(ctx, c) == nil { // It lives, so its policy is the cause.
		return denial
	}
	return &backends.Error{
		Kind: backends.Outage, Code: denial.Code, Action: denial.Action, Key: denial.Key, Principal: denial.Principal,
		Err:  fmt.Errorf("the token expired at %s", known.expiry.UTC().Format(time.RFC3339)),
		Cure: "put a live token in the file, and mend whatever should have renewed this one",
	}
}

func (l *lifetime) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.term, l.next = term{}, time.Time{}
}

func (l *lifetime) lookUp(ctx context.Context, c *api.Client) error {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	found, err := lookUpSelf(ctx, c)
	if err != nil {
		return sortError(err, refusal.outage)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.term = found
	if !found.expiry.IsZero() {
		l.next = time.Now().Add(min(max(time.Until(found.expiry)/2, time.Second), lookupEvery))
	}
	return nil
}

// lookUpSelf goes by the ttl, since Vault's clock may differ from ours.
func lookUpSelf(ctx context.Context, c *api.Client) (term, error) {
	began := time.Now()
	response, err := c.Logical().ReadRawWithContext(ctx, "auth/token/lookup-self")
	if response != nil {
		defer response.Body.Close()
	}
	if err != nil {
		return term{}, err
	}
	var answer struct {
		Data struct {
			Left       *uint32 `json:"ttl"`
			Granted    uint32  `json:"creation_ttl"`
			ExpireTime string  `json:"expire_time"`
		} `json:"data"`
	}
	if response.DecodeJSON(&answer) != nil || answer.Data.Left == nil {
		return term{}, errMalformed
	}
	if answer.Data.ExpireTime == "" { // A ttl of 0 is also that of a token in its last second.
		return term{}, nil
	}
	return term{
		expiry:  began.Add(time.Duration(*answer.Data.Left) * time.Second),
		granted: time.Duration(answer.Data.Granted) * time.Second,
	}, nil
}

// Identify has Vault confirm a token from a file, after which Info tells when it ends.
func (b *backend) Identify(ctx context.Context) (string, error) {
	principal := b.cfg.identity().principal
	if b.cfg.TokenFile == "" {
		return principal, nil
	}
	return principal, b.leases.Do(ctx, func(l *lease) error { return l.lifetime.lookUp(ctx, l.client) })
}

// TokenIsEnding reports whether a token from a file is near its end, or past it. The gateway warns of that.
func (b *backend) TokenIsEnding() bool {
	current, _, ok := b.leases.Peek()
	if !ok {
		return false
	}
	known := current.lifetime.known()
	return known.endsWithin(known.granted / endingPart)
}

// tokenNotes lets a gateway that restarts tell an expired token from a revoked one.
type tokenNotes struct {
	Version int `json:"version"`
	// Token is a short hash.
	Token   string        `json:"token"`
	Expiry  time.Time     `json:"expiry"`
	Granted time.Duration `json:"granted"`
}

func (b *backend) Notes() []byte {
	notes := b.recalled.Load()
	if current, _, ok := b.leases.Peek(); ok && b.cfg.TokenFile != "" {
		known := current.lifetime.known()
		notes = &tokenNotes{1, digest.Short(current.client.Token()), known.expiry, known.granted}
	}
	if notes == nil || notes.Expiry.IsZero() {
		return nil
	}
	text, _ := json.Marshal(notes)
	return text
}

func (b *backend) Recall(text []byte) {
	var notes tokenNotes
	if json.Unmarshal(text, &notes) == nil && notes.Version == 1 {
		b.recalled.Store(&notes)
	}
}
