//go:build !awsonly

package vault

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/session"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// closeWait is how long Close tries to revoke the last token.
const closeWait = 500 * time.Millisecond

// tokens hands out the current token and gives up those that it replaces.
type tokens struct {
	*session.Keeper[*lease]
	// file is set if tokens come from a file, and so are not ours to revoke.
	file string
	pool transport.Pool
	// recalled is what an earlier process knew of the token in file.
	recalled atomic.Pointer[tokenNotes]
	// background ends, by stop, when the backend is closed.
	background context.Context
	stop       context.CancelFunc
}

// lease is one token and the calls that are using it.
type lease struct {
	client *api.Client
	// lifetime is shared by the leases of one token.
	lifetime *lifetime

	mu      sync.Mutex
	retired bool
	calls   sync.WaitGroup
}

func newTokens(cfg Config) *tokens {
	t := &tokens{file: cfg.TokenFile}
	t.background, t.stop = context.WithCancel(context.Background())
	guard := new(lockoutGuard)
	t.Keeper = session.New(session.Source[*lease]{
		Origin: "Vault at " + cfg.Address,
		Acquire: func(ctx context.Context) (*lease, time.Time, error) {
			c, expiry, err := cfg.login(ctx, &t.pool, guard)
			if err != nil {
				return nil, expiry, err
			}
			return &lease{client: c, lifetime: t.lifetimeOf(c.Token())}, expiry, nil
		},
		Rejected: session.DeniedOrUntrusted,
		Retire:   t.retire,
	})
	return t
}

// lifetimeOf keeps what is known of a token when its file is read again.
func (t *tokens) lifetimeOf(token string) *lifetime {
	if current, _, ok := t.Peek(); ok && current.client.Token() == token {
		return current.lifetime
	}
	if notes := t.recalled.Load(); notes != nil && notes.Token == digest.Short(token) {
		return &lifetime{term: term{notes.Expiry, notes.Granted}}
	}
	return new(lifetime)
}

// use runs call with a token that is not revoked from our side meanwhile.
func (t *tokens) use(ctx context.Context, call func(*api.Client) error) error {
	if current, _, ok := t.Peek(); ok && t.file != "" {
		// While the file is being rewritten, the token in hand serves on.
		if token, err := readToken(t.file); err == nil && token != current.client.Token() {
			if err := t.Refresh(ctx); err != nil {
				return err
			}
		}
	}
	return t.Do(ctx, func(l *lease) error {
		for !l.enter() {
			next, _, _ := t.Peek()
			if next == l {
				return &backends.Error{Err: errors.New("the Vault backend is closed")}
			}
			l = next
		}
		defer l.calls.Done()
		err := call(l.client)
		switch {
		case t.file == "":
		case err == nil:
			l.lifetime.worked(t.background, l.client)
		case backends.AsError(err).Kind == backends.Denied:
			return l.lifetime.denied(ctx, l.client, backends.AsError(err))
		}
		return err
	})
}

// retire revokes a login's token once its calls have ended. Otherwise the
// logins of a probe that is denied would pile up in Vault, one a second.
func (t *tokens) retire(ctx context.Context, l *lease) {
	l.mu.Lock()
	again := l.retired
	l.retired = true
	l.mu.Unlock()
	if again || t.file != "" {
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

func (t *tokens) close() {
	defer t.pool.Close()
	t.stop()
	t.Close()
	if l, _, ok := t.Peek(); ok {
		ctx, cancel := context.WithTimeout(context.Background(), closeWait)
		defer cancel()
		t.retire(ctx, l)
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
