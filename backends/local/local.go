// Package local wraps with a key held in a file. It is for trying the gateway
// out: whoever can read the node's disk can read the data.
package local

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
)

const (
	keySize = 32
	// keyName is every local key's name, so that the file may move.
	keyName = "local"
	howTo   = "make one with: (umask 077; head -c 32 /dev/urandom | base64 > FILE)"
)

// Config names the key file.
type Config struct {
	// KeyFile holds 32 random bytes in base64. Others must have no access to it.
	KeyFile string `yaml:"keyFile"`
}

// backend reads its file on every call, so that a probe notices a key that
// would be gone after a restart.
type backend struct{ path string }

// New checks the key file and returns its backend.
func New(cfg Config) (backends.Backend, error) {
	if _, _, err := (&backend{path: cfg.KeyFile}).load(context.Background()); err != nil && cfg.KeyFile != "" {
		return nil, err
	}
	return cfg.Unread()
}

// Unread is New without a look at the key file.
func (cfg Config) Unread() (backends.Backend, error) {
	if cfg.KeyFile == "" {
		return nil, errors.New("no keyFile is given; " + howTo)
	}
	return &backend{path: cfg.KeyFile}, nil
}

const warning = "the local backend is for trying out: whoever reads its key file reads the data"

func (b *backend) Info() backends.Info {
	return backends.Info{Type: "local", Key: b.path, Warning: warning}
}

func (b *backend) Holds(key backends.Key) bool   { return key.Name == keyName }
func (b *backend) Refresh(context.Context) error { return nil }
func (b *backend) Close() error                  { return nil }

func (b *backend) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	aead, fingerprint, err := b.load(ctx)
	if err != nil {
		return backends.Wrapped{}, err
	}
	return backends.Wrapped{
		Key:        backends.Key{Name: keyName, Fingerprint: fingerprint},
		Ciphertext: aead.Seal(nil, nil, plaintext, nil),
	}, nil
}

func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	aead, _, err := b.load(ctx)
	if err != nil {
		return backends.Unwrapped{}, err
	}
	plaintext, err := aead.Open(nil, nil, wrapped.Ciphertext, nil)
	if err != nil {
		return backends.Unwrapped{}, &backends.Error{
			Kind: backends.BadRequest, Action: "unwrap", Key: b.path,
			Err: errors.New("the data is damaged or under another local key"),
		}
	}
	return backends.Unwrapped{Plaintext: plaintext}, nil
}

func (b *backend) load(ctx context.Context) (aead cipher.AEAD, fingerprint string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, "", &backends.Error{Err: err}
	}
	secret, err := b.read()
	if err != nil {
		return nil, "", err
	}
	defer clear(secret)
	key, err := hkdf.Key(sha256.New, secret, nil, "kms-gateway local v1 wrap", keySize)
	if err != nil {
		return nil, "", err
	}
	defer clear(key)
	mark, err := hkdf.Key(sha256.New, secret, nil, "kms-gateway local v1 fingerprint", keySize)
	if err != nil {
		return nil, "", err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, "", err
	}
	aead, err = cipher.NewGCMWithRandomNonce(block)
	return aead, hex.EncodeToString(mark[:8]), err
}

func (b *backend) read() ([]byte, error) {
	fail := func(kind backends.Kind, err error, cure string) ([]byte, error) {
		missing := errors.Is(err, fs.ErrNotExist)
		return nil, &backends.Error{Kind: kind, Missing: missing, Action: "read the local key", Err: err, Cure: cure}
	}
	text, err := secretfile.Read(b.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fail(backends.KeyUnusable, err, "restore the file or, if nothing was stored under it, "+howTo)
	case errors.Is(err, fs.ErrPermission):
		return fail(backends.Denied, err, "let the gateway's user read it")
	case err != nil:
		return fail(backends.Outage, err, "")
	}
	if info, err := os.Stat(b.path); err == nil && info.Mode().Perm()&0o007 != 0 {
		return fail(backends.Outage, fmt.Errorf("%s is open to every user", b.path), "chmod 600 it")
	}
	secret, err := base64.StdEncoding.DecodeString(text)
	if err != nil || len(secret) != keySize {
		return fail(backends.KeyUnusable, fmt.Errorf("%s does not hold %d bytes in base64", b.path, keySize), howTo)
	}
	return secret, nil
}
