//go:build !awsonly

package vault

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// closeWait is how long Close tries to revoke the last token.
const closeWait = 500 * time.Millisecond

// lease is one token and the calls that are using it.
type lease struct {
	client *api.Client
	// lifetime is shared by the leases of one token.
	lifetime *lifetime

	mu      sync.Mutex
	retired bool
	calls   sync.WaitGroup
}

// newLease keeps what is known of a token when its file is read again.
func (b *backend) newLease(c *api.Client, token string) *lease {
	c.SetToken(token)
	if current, _, ok := b.leases.Peek(); ok && current.client.Token() == token {
		return &lease{client: c, lifetime: current.lifetime}
	}
	if notes := b.recalled.Load(); notes != nil && notes.Token == digest.Short(token) {
		return &lease{client: c, lifetime: &lifetime{term: term{notes.Expiry, notes.Granted}}}
	}
	return &lease{client: c, lifetime: new(lifetime)}
}

// use runs call with a token that is not revoked from our side meanwhile.
func (b *backend) use(ctx context.Context, call func(*api.Client) error) error {
	if current, _, ok := b.leases.Peek(); ok && b.cfg.TokenFile != "" {
		// While the file is being rewritten, the token in hand serves on.
		if token, err := readToken(b.cfg.TokenFile); err == nil && token != current.client.Token() {
			if err := b.leases.Refresh(ctx); err != nil {
				return err
			}
		}
	}
	return b.leases.Do(ctx, func(l *lease) error {
		for !l.enter() {
			next, _, _ := b.leases.Peek()
			if next == l {
				return fail.Outage("the Vault backend is closed", "")
			}
			l = next
		}
		defer l.calls.Done()
		err := call(l.client)
		switch {
		case b.cfg.TokenFile == "":
		case err == nil:
			l.lifetime.worked(b.background, l.client)
		case backends.AsError(err).Kind == backends.Denied:
			return l.lifetime.denied(ctx, l.client, backends.AsError(err))
		}
		return err
	})
}

// retire revokes a login's token once its calls have ended. Otherwise the
// logins of a probe that is denied would pile up in Vault, one a second.
func (b *backend) retire(ctx context.Context, l *lease) {
	l.mu.Lock()
	again := l.retired
	l.retired = true
	l.mu.Unlock()
	if again || b.cfg.TokenFile != "" { // A token from a file is not ours to revoke.
		return
	}
	idle := make(chan struct{})
	go func() { l.calls.Wait(); close(idle) }()
	select {
	case <-idle:
		_, _ = post(ctx, l.client, "auth/token/revoke-self", loginRequest{}) // Failing that, it expires.
	case <-ctx.Done():
	}
}

func (b *backend) LogOut() {
	defer b.pool.Close()
	b.stop()
	b.leases.Close()
	if l, _, ok := b.leases.Peek(); ok {
		ctx, cancel := context.WithTimeout(context.Background(), closeWait)
		defer cancel()
		b.retire(ctx, l)
	}
}

// enter counts a call, unless the lease is retired.
func (l *lease) enter() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.retired {
		l.calls.Add(1)
	}
	return !l.retired
}
