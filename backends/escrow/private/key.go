// Package private makes and reads the private halves of escrow keys: whole, in shares, or behind an age plugin.
// It is for recovery only. Anyone can write an escrow slot, so a gateway that opened one would accept forged data.
package private

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// Key is a backend that opens escrow slots with one private key.
type Key interface {
	backends.Backend
	// Recipient is the public half, or "" if a plugin keeps that to itself.
	Recipient() string
}

// wholeKey is a key in memory. It wraps as its public half does.
type wholeKey struct {
	backends.Backend
	identity  age.Identity
	recipient string
}

// Generate returns the public half of a new key, and a file in the format of age-keygen. X25519 keeps the slot small.
func Generate() (recipient string, file []byte, err error) {
	id, err := age.GenerateX25519Identity()
	if err != nil {
		return "", nil, err
	}
	return id.Recipient().String(), fmt.Appendf(nil, "# public key: %s\n%s\n", id.Recipient(), id), nil
}

// parseKey drops the errors of age, since they may quote the key.
func parseKey(text string) (Key, error) {
	var key wholeKey
	if id, err := age.ParseX25519Identity(text); err == nil {
		key.identity, key.recipient = id, id.Recipient().String()
	} else if id, err := age.ParseHybridIdentity(text); err == nil {
		key.identity, key.recipient = id, id.Recipient().String()
	} else {
		return nil, errors.New("it is damaged, or is no AGE-SECRET-KEY-… private key, share or plugin identity; " +
			"give the file as it was written, decrypted if it has a passphrase")
	}
	var err error
	key.Backend, err = escrow.New(escrow.Config{Recipient: key.recipient})
	if err != nil {
		return nil, err
	}
	return key, nil
}

func (k wholeKey) Recipient() string { return k.recipient }

func (k wholeKey) Info() backends.Info {
	return backends.Info{Type: escrow.Type, Key: k.Backend.Info().Key}
}

func (k wholeKey) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	if err := ctx.Err(); err != nil {
		return backends.Unwrapped{}, &backends.Error{Err: err}
	}
	out, err := decrypt(wrapped, k.identity)
	if err != nil {
		return out, fail.BadRequest("the data is damaged or under another escrow key", "")
	}
	return out, nil
}

func decrypt(wrapped backends.Wrapped, identity age.Identity) (backends.Unwrapped, error) {
	stream, err := age.Decrypt(bytes.NewReader(wrapped.Ciphertext), identity)
	if err != nil {
		return backends.Unwrapped{}, err
	}
	plaintext, err := io.ReadAll(io.LimitReader(stream, backends.MaxPlaintext+1))
	if err != nil || len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		clear(plaintext)
		return backends.Unwrapped{}, errors.New("the data is damaged")
	}
	return backends.Unwrapped{Plaintext: plaintext}, nil
}
