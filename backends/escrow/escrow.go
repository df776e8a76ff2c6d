// Package escrow wraps to an age public key whose private half stays offline.
// What it returns is an ordinary binary age file.
package escrow

import (
	"bytes"
	"context"
	"crypto/fips140"
	"errors"
	"fmt"
	"strings"

	"filippo.io/age"
	"filippo.io/age/tag"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

const (
	// Type is the backend's type, as a slot has it.
	Type = "escrow"

	howTo = `give the one line that "kms-gatewayctl escrow new" or "age-keygen -y FILE" prints`
)

// Config names the public key.
type Config struct {
	// Recipient is X25519 (age1…), post-quantum (age1pq1…), or in hardware (age1tag1…, age1tagpq1…).
	Recipient string `yaml:"recipient"`
}

type recipient interface {
	age.Recipient
	fmt.Stringer
}

// writer holds only the public key.
type writer struct {
	recipient recipient
	name      string
}

// New returns a backend that wraps to the recipient and cannot unwrap.
func New(cfg Config) (backends.Backend, error) {
	if fips140.Enforced() {
		return nil, errors.New("escrow uses age, whose algorithms GODEBUG=fips140=only forbids; " +
			"use fips140=on, or do without escrow")
	}
	r, err := parseRecipient(strings.TrimSpace(cfg.Recipient))
	if err != nil {
		return nil, err
	}
	w := &writer{recipient: r, name: digest.Short(r.String())}
	// Some well-formed keys, such as points of low order, fail only in use.
	if _, err := w.Wrap(context.Background(), []byte{0}); err != nil {
		return nil, fmt.Errorf("the escrow recipient is not usable (%w); %s", err, howTo)
	}
	return w, nil
}

// parseRecipient drops age's errors, which quote what may be a private key.
func parseRecipient(text string) (recipient, error) {
	switch upper := strings.ToUpper(text); {
	case text == "":
		return nil, errors.New("no escrow recipient is given; " + howTo)
	case strings.Contains(upper, "AGE-SECRET-KEY-") || strings.Contains(upper, "AGE-PLUGIN-") ||
		strings.Contains(upper, "PRIVATE KEY"):
		return nil, errors.New("the escrow recipient is a private key, which must stay offline; " +
			"make a new pair and " + howTo)
	}
	if r, err := age.ParseX25519Recipient(text); err == nil {
		return r, nil
	}
	if r, err := age.ParseHybridRecipient(text); err == nil {
		return r, nil
	}
	if r, err := tag.ParseRecipient(text); err == nil {
		return r, nil
	}
	return nil, errors.New("the escrow recipient is not a whole age1…, age1pq1…, age1tag1… or age1tagpq1… " +
		"public key (SSH keys and the recipients of plugins are not supported); " + howTo)
}

func (w *writer) Info() backends.Info {
	return backends.Info{Type: Type, Key: w.name, WrapOnly: true}
}

func (w *writer) Holds(key backends.Key) bool   { return key.Name == w.name }
func (w *writer) Refresh(context.Context) error { return nil }
func (w *writer) Close() error                  { return nil }

func (w *writer) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	if err := ctx.Err(); err != nil {
		return backends.Wrapped{}, &backends.Error{Err: err}
	}
	if len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		problem := fmt.Sprintf("escrow wraps 1 to %d bytes, not %d", backends.MaxPlaintext, len(plaintext))
		return backends.Wrapped{}, fail.BadRequest(problem, "")
	}
	var file bytes.Buffer
	stream, err := age.Encrypt(&file, w.recipient)
	if err == nil {
		_, err = stream.Write(plaintext)
		err = errors.Join(err, stream.Close())
	}
	if err != nil {
		return backends.Wrapped{}, &backends.Error{Action: "wrap", Key: w.name, Err: err}
	}
	return backends.Wrapped{Key: backends.Key{Name: w.name}, Ciphertext: file.Bytes()}, nil
}

func (w *writer) Unwrap(context.Context, backends.Wrapped) (backends.Unwrapped, error) {
	return backends.Unwrapped{}, fail.BadRequest("an escrow backend holds only the public key",
		"open the data offline, with the private key")
}
