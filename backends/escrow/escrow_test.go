package escrow_test

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/backendtest"
	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/backends/escrow/private"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

type pair struct{ private, public string }

func classic(t *testing.T) pair {
	id, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	return pair{id.String(), id.Recipient().String()}
}

func hybrid(t *testing.T) pair {
	id, err := age.GenerateHybridIdentity()
	testbed.Must(t, err)
	return pair{id.String(), id.Recipient().String()}
}

func (p pair) writer() (backends.Backend, error) {
	return escrow.New(escrow.Config{Recipient: " " + p.public + "\r\n"})
}

func TestConformance(t *testing.T) {
	for name, generate := range map[string]func(*testing.T) pair{"X25519": classic, "hybrid": hybrid} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backendtest.Run(t, func(t *testing.T) backendtest.Subject {
				const why = "the key is in memory and no service is called"
				key := generate(t)
				file := testbed.WriteFile(t, "identity",
					[]byte("\ufeff# two keys\r\n"+classic(t).private+"\r\n\r\n "+key.private+" \r\n"))
				keys, err := private.Load([]string{file}, nil)
				testbed.Must(t, err)
				return backendtest.Subject{
					New: key.writer, NewForeign: generate(t).writer,
					NewReader: func() (backends.Backend, error) { return keys[1], nil },
					Impossible: map[backendtest.Fault]string{
						backendtest.Outage: why, backendtest.Throttled: why, backendtest.Denied: why,
						backendtest.KeyUnusable: why, backendtest.Hang: why, backendtest.ErrorPage: why,
						backendtest.ReadOnly: "an age key has no state or dates",
					},
				}
			})
		})
	}
}

func TestAgeAloneOpensASlot(t *testing.T) {
	for _, key := range []pair{classic(t), hybrid(t)} {
		b, err := key.writer()
		testbed.Must(t, err)
		wrapped, err := b.Wrap(t.Context(), []byte("a key"))
		testbed.Must(t, err)
		ids, err := age.ParseIdentities(strings.NewReader(key.private))
		testbed.Must(t, err)
		stream, err := age.Decrypt(bytes.NewReader(wrapped.Ciphertext), ids...)
		testbed.Must(t, err)
		got, err := io.ReadAll(stream)
		if err != nil || string(got) != "a key" || wrapped.Key != (backends.Key{Name: digest.Short(key.public)}) {
			t.Errorf("got %q, %v under %+v", got, err, wrapped.Key)
		}
	}
}

func TestBadKeysAreRefusedAndNotQuoted(t *testing.T) {
	key := classic(t)
	check := func(text, want string, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) ||
			strings.Contains(strings.ToUpper(err.Error()), key.private[20:40]) {
			t.Errorf("%q: got %v, want %q and no key", text, err, want)
		}
	}
	for text, want := range map[string]string{
		"":                              "no escrow recipient",
		key.private:                     "private key",
		strings.ToLower(key.private):    "private key",
		hybrid(t).private:               "private key",
		key.public + "\n" + key.private: "private key",
		key.private[4:]:                 "not a whole",
		key.public[:40]:                 "not a whole",
		"age1yubikey1qwerty":            "plugins",
		"ssh-ed25519 AAAA":              "SSH",
	} {
		_, err := escrow.New(escrow.Config{Recipient: text})
		check(text, want, err)
	}
}
