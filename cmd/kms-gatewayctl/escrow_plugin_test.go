package main

import (
	"crypto/ecdh"
	"crypto/hpke"
	"encoding/base64"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"
	"filippo.io/age/plugin"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/starter"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// tokenProgram is a name under which the test program is an age plugin.
const tokenProgram = "age-plugin-token"

// token stands in for hardware. Its identity is a stanza's type, a space and the private key.
type token struct {
	*plugin.Plugin
	kind, secret string
}

func serveToken() int {
	p, err := plugin.New("token")
	if err != nil {
		return 1
	}
	p.HandleIdentity(func(data []byte) (age.Identity, error) {
		kind, secret, _ := strings.Cut(string(data), " ")
		return token{p, kind, secret}, nil
	})
	return p.Main()
}

func tagKEM(kind string) hpke.KEM {
	if kind == "p256tag" {
		return hpke.DHKEM(ecdh.P256())
	}
	return hpke.MLKEM768P256()
}

func (k token) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	key, err := tagKEM(k.kind).NewPrivateKey([]byte(k.secret))
	if err != nil {
		return nil, errors.New("unplugged: " + plugin.EncodeIdentity("token", []byte(k.kind+" "+k.secret)))
	}
	for _, s := range stanzas {
		if s.Type != k.kind {
			continue
		}
		enc, err := base64.RawStdEncoding.DecodeString(s.Args[1])
		if err != nil {
			return nil, err
		}
		info := []byte("age-encryption.org/" + k.kind)
		fileKey, err := hpke.Open(key, hpke.HKDFSHA256(), hpke.ChaCha20Poly1305(), info, append(enc, s.Body...))
		if err == nil {
			return fileKey, k.DisplayMessage("touch me\x1b[2J")
		}
	}
	return nil, age.ErrIncorrectIdentity
}

func tokenIdentity(t *testing.T, data string) starter.File {
	return starter.File{Path: testbed.WriteFile(t, "identity", []byte(plugin.EncodeIdentity("token", []byte(data))))}
}

func newToken(t *testing.T, kind string) (recipient string, identity starter.File) {
	key, err := tagKEM(kind).GenerateKey()
	testbed.Must(t, err)
	secret, err := key.Bytes()
	testbed.Must(t, err)
	public := key.PublicKey().Bytes()
	recipient = plugin.EncodeRecipient("tagpq", public)
	if kind == "p256tag" { // Its point is compressed.
		recipient = plugin.EncodeRecipient("tag", append([]byte{2 + public[64]&1}, public[1:33]...))
	}
	return recipient, tokenIdentity(t, kind+" "+string(secret))
}

func TestEscrowInHardwareOpensThroughItsPlugin(t *testing.T) {
	self, err := os.Executable()
	testbed.Must(t, err)
	dir := t.TempDir()
	testbed.Must(t, os.Symlink(self, filepath.Join(dir, tokenProgram)))
	t.Setenv("PATH", dir)
	classic, classicIdentity := newToken(t, "p256tag")
	hybrid, hybridIdentity := newToken(t, "mlkem768p256tag")
	in := escrowed(t, classic, hybrid)

	// The slot of the other token is no fault of this one.
	for _, identity := range []starter.File{classicIdentity, hybridIdentity} {
		out, said := ctl(t, 0, drill(in, identity)...)
		wantText(t, out, "Verdict: yes", "(escrow:age-plugin-token) opened 2 objects")
		if strings.Count(said, `touch me\x1b[2J`) != 1 {
			t.Errorf("want one request for a touch, made harmless; got %q", said)
		}
	}
	_, stranger := newToken(t, "p256tag")
	out, _ := ctl(t, exitFailed, drill(in, stranger)...)
	wantText(t, out, "Verdict: no", "is the wrong key")
	out, _ = ctl(t, exitFailed, drill(escrowed(t, classic), classicIdentity, tokenIdentity(t, "p256tag "))...)
	wantText(t, out, "Verdict: no", "unplugged: (the identity)")
}
