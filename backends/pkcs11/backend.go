//go:build cgo

package pkcs11

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// closeWait is how long Close waits for the module.
const closeWait = time.Second

type backend struct {
	cfg Config

	mu     sync.Mutex
	token  *token // Nil until the first call.
	closed bool
}

func newBackend(cfg Config) (backends.Backend, error) { return &backend{cfg: cfg}, nil }

func (b *backend) Info() backends.Info {
	return backends.Info{
		Type:             "pkcs11",
		Key:              b.cfg.Key,
		Principal:        b.principal(),
		CredentialSource: "PIN file " + b.cfg.PINFile,
	}
}

func (b *backend) principal() string           { return "the user of token " + b.cfg.Token }
func (b *backend) Holds(key backends.Key) bool { return key.Name == b.cfg.Key }

func (b *backend) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	if len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		return backends.Wrapped{}, b.sorted("C_Encrypt",
			fail.BadRequest(fmt.Sprintf("the plaintext must be 1 to %d bytes", backends.MaxPlaintext), ""))
	}
	return call(ctx, b, "C_Encrypt", plaintext, func(s session, plaintext []byte) (backends.Wrapped, error) {
		return s.wrap(b.cfg, plaintext)
	})
}

func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	if !b.Holds(wrapped.Key) {
		return backends.Unwrapped{}, b.sorted("C_Decrypt",
			fail.BadRequest("the data is under a key of another label", ""))
	}
	m, known := recordedMechanism(b.cfg, wrapped.Data)
	if !known {
		return backends.Unwrapped{}, b.sorted("C_Decrypt",
			fail.BadRequest("the data is damaged, or names a mechanism that only a later release knows", ""))
	}
	if size := len(wrapped.Ciphertext); size < m.sealedSize(1) || size > m.sealedSize(backends.MaxPlaintext) {
		return backends.Unwrapped{}, b.sorted("C_Decrypt",
			fail.BadRequest("the data has a size that this backend never writes", ""))
	}
	version := wrapped.Key.Version
	plaintext, err := call(ctx, b, "C_Decrypt", wrapped.Ciphertext, func(s session, ciphertext []byte) ([]byte, error) {
		return s.unwrap(b.cfg, m, version, ciphertext)
	})
	return backends.Unwrapped{Plaintext: plaintext}, err
}

// CheckUnwrap looks for a key of the label that may decrypt.
func (b *backend) CheckUnwrap(ctx context.Context) error {
	_, err := call(ctx, b, "C_Decrypt", nil, func(s session, _ []byte) ([]key, error) {
		return s.keys(b.cfg.Key, p11.CKA_DECRYPT)
	})
	return err
}

// Refresh logs in with what the PIN file holds now, unless the process is
// logged in. It never logs out: that would cut off the token's other backends.
func (b *backend) Refresh(ctx context.Context) error {
	_, err := call(ctx, b, "C_Login", nil, func(session, []byte) (struct{}, error) { return struct{}{}, nil })
	return err
}

func (b *backend) Close() error {
	b.mu.Lock()
	t := b.token
	b.token, b.closed = nil, true
	b.mu.Unlock()
	if t != nil && t.users.Add(-1) == 0 {
		ctx, cancel := context.WithTimeout(context.Background(), closeWait)
		defer cancel()
		// What a hung module keeps is freed when the process ends.
		_, _ = detach(ctx, t, nil, func([]byte) (struct{}, error) { t.release(); return struct{}{}, nil })
	}
	return nil
}

func (b *backend) attach() (*token, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil, errors.New("the backend is closed")
	}
	if b.token == nil {
		t, err := process.token(b.cfg.ModuleFile, b.cfg.Token)
		if err != nil {
			return nil, err
		}
		t.users.Add(1)
		b.token = t
	}
	return b.token, nil
}

// call runs work on input in a session that is logged in.
func call[T any](
	ctx context.Context, b *backend, action string, input []byte, work func(session, []byte) (T, error),
) (T, error) {
	var none T
	t, err := b.attach()
	if err != nil {
		return none, b.sorted(action, err)
	}
	out, err := detach(ctx, t, input, func(input []byte) (out T, err error) {
		err = t.use(b.cfg, func(s session) (err error) {
			out, err = work(s, input)
			return err
		})
		return out, err
	})
	if err != nil {
		return none, b.sorted(action, err)
	}
	return out, nil
}

// detach runs work where the caller can leave it behind, since a call into C
// cannot be interrupted. So work gets a copy of input, and keeps its place among
// the token's calls until it really ends.
func detach[T any](ctx context.Context, t *token, input []byte, work func([]byte) (T, error)) (T, error) {
	var none T
	if err := ctx.Err(); err != nil {
		return none, err
	}
	select {
	case t.calls <- struct{}{}:
	case <-ctx.Done():
		return none, &backends.Error{
			Err:  fmt.Errorf("%d earlier calls are still in the module: %w", maxCalls, ctx.Err()),
			Cure: "check that the HSM answers; if it does, restart the gateway",
		}
	}
	var out T
	input, done := bytes.Clone(input), make(chan error, 1)
	go func() {
		var err error
		out, err = work(input)
		clear(input)
		<-t.calls
		done <- err
	}()
	select {
	case err := <-done:
		return out, err
	case <-ctx.Done():
		return none, &backends.Error{
			Err:  fmt.Errorf("the module did not return: %w", ctx.Err()),
			Cure: "check that the HSM answers",
		}
	}
}
