package escrow

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
)

// reader wraps to its first identity, and opens with any.
type reader struct {
	*writer
	identities []age.Identity
	names      []string
}

// NewReader returns a backend that opens escrow slots with the private keys in
// a file from age-keygen. It is for recovery only: anyone can write such a
// slot, so a gateway that served with it would accept forged data.
func NewReader(identityFile string) (backends.Backend, error) {
	text, err := secretfile.Read(identityFile)
	if err != nil {
		return nil, fmt.Errorf("read the escrow identity: %w", err)
	}
	r, number := &reader{}, 0
	for line := range strings.Lines(text) {
		number++
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		if !r.parse(line) {
			return nil, fmt.Errorf("line %d of %s is not a whole AGE-SECRET-KEY-… private key; "+
				"give the file that age-keygen wrote, decrypted if it has a passphrase", number, identityFile)
		}
	}
	if r.writer == nil {
		return nil, fmt.Errorf("%s holds only comments; give the file that age-keygen wrote", identityFile)
	}
	return r, nil
}

// InFile reports whether a file has, among any other text, the private half of the key with that name.
func InFile(file, name string) bool {
	text, _ := secretfile.Read(file) // What cannot be read shows no key.
	r := &reader{}
	for _, word := range regexp.MustCompile(`AGE-SECRET-KEY-[0-9A-Z-]+`).FindAllString(text, -1) {
		r.parse(word)
	}
	return slices.Contains(r.names, name)
}

// parse adds a private key, if text is one. It drops the errors of age, since they may quote the key.
func (r *reader) parse(text string) bool {
	if id, err := age.ParseX25519Identity(text); err == nil {
		r.add(id, id.Recipient())
		return true
	}
	id, err := age.ParseHybridIdentity(text)
	if err == nil {
		r.add(id, id.Recipient())
	}
	return err == nil
}

func (r *reader) add(private age.Identity, public recipient) {
	w := newWriter(public)
	if r.writer == nil {
		r.writer = w
	}
	r.identities, r.names = append(r.identities, private), append(r.names, w.name)
}

func (r *reader) Info() backends.Info         { return backends.Info{Type: backendType, Key: r.name} }
func (r *reader) Holds(key backends.Key) bool { return slices.Contains(r.names, key.Name) }

func (r *reader) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	if err := ctx.Err(); err != nil {
		return backends.Unwrapped{}, &backends.Error{Err: err}
	}
	var plaintext []byte
	stream, err := age.Decrypt(bytes.NewReader(wrapped.Ciphertext), r.identities...)
	if err == nil {
		plaintext, err = io.ReadAll(io.LimitReader(stream, maxPlaintext+1))
	}
	if err != nil || len(plaintext) == 0 || len(plaintext) > maxPlaintext {
		clear(plaintext)
		return backends.Unwrapped{}, badRequest("the data is damaged or under another escrow key", "")
	}
	return backends.Unwrapped{Plaintext: plaintext}, nil
}
