package envelope_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow/private"
	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// vector is stored data that every release must open. Vectors are only ever
// added. Their keys were made for this file and protect nothing.
type vector struct {
	Name, API, KeyID         string
	Generation, Losses       uint64
	Created, PeriodDays      int64
	LocalKey, EscrowIdentity string
	Annotations              map[string][]byte
	KEK                      []byte
	Ciphertext, Plaintext    []byte
}

func must[T comparable](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func vectors(t testing.TB) (all []vector) {
	t.Helper()
	f := must(os.Open("testdata/vectors.json"))(t)
	defer f.Close()
	if err := json.NewDecoder(f).Decode(&all); err != nil || len(all) < 4 {
		t.Fatalf("%d vectors: %v", len(all), err)
	}
	return all
}

func keyFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestGoldenVectorsOpenThroughEachBackend(t *testing.T) {
	for _, v := range vectors(t) {
		t.Run(v.Name, func(t *testing.T) {
			sealed, err := envelope.Split(v.Ciphertext, v.Annotations, v.API == "v1")
			if err != nil {
				t.Fatal(err)
			}
			header := must(envelope.ParseHeader(sealed.Header))(t)
			if max(header.Created.Unix(), 0) != v.Created {
				t.Errorf("the KEK is dated %v", header.Created)
			}
			period := envelope.PeriodAt(header.Created, time.Duration(v.PeriodDays*24)*time.Hour, header.Slots)
			derived := period.KeyID(v.Generation, v.Losses, header.Slots)
			if header.KeyID != v.KeyID || derived != v.KeyID {
				t.Errorf("key_id %s is stored and %s derived, want %s", header.KeyID, derived, v.KeyID)
			}
			readers := []backends.Backend{must(local.New(local.Config{KeyFile: keyFile(t, v.LocalKey)}))(t)}
			if v.EscrowIdentity != "" {
				keys, err := private.Load([]string{keyFile(t, v.EscrowIdentity)}, nil)
				if err != nil {
					t.Fatal(err)
				}
				readers = append(readers, keys[0])
			}
			for _, b := range readers {
				slot := header.Slots[slices.IndexFunc(header.Slots, func(s envelope.Slot) bool {
					return s.Type == b.Info().Type
				})]
				if fresh, err := b.Wrap(t.Context(), []byte("x")); err != nil || fresh.Key != slot.Key ||
					!b.Holds(slot.Key) {
					t.Errorf("the key's identity is now %+v, was %+v: %v", fresh.Key, slot.Key, err)
				}
				out, err := b.Unwrap(t.Context(), slot.Wrapped)
				if err != nil || !bytes.HasSuffix(out.Plaintext, v.KEK) {
					t.Fatalf("%s: %v", slot.Type, err)
				}
				if _, err := header.Unlock("other", out.Plaintext); err == nil {
					t.Error("the slot's content is not bound to its type")
				}
				key := must(header.Unlock(slot.Type, out.Plaintext))(t)
				if plaintext, err := key.Open(sealed); err != nil || !bytes.Equal(plaintext, v.Plaintext) {
					t.Errorf("%s: %v", slot.Type, err)
				}
			}
		})
	}
}

// FuzzOpen gives the decoder the right KEKs, and demands that it accepts
// nothing but the vectors themselves.
func FuzzOpen(f *testing.F) {
	all := vectors(f)
	for _, v := range all {
		f.Add(v.Ciphertext, v.Annotations[envelope.Annotation], v.API == "v1")
	}
	f.Fuzz(func(t *testing.T, ciphertext, annotation []byte, v1 bool) {
		sealed, err := envelope.Split(ciphertext, map[string][]byte{envelope.Annotation: annotation}, v1)
		if err != nil {
			return
		}
		header, err := envelope.ParseHeader(sealed.Header)
		if err != nil {
			return
		}
		if n := len(header.Slots); n < 1 || n > 16 || !bytes.Equal(header.Bytes(), sealed.Header) {
			t.Fatalf("parsed %d slots, or changed the header", n)
		}
		for _, v := range all {
			key, err := header.Unlock("t", append([]byte("kms-gateway KEK v1:t"), v.KEK...))
			if err != nil {
				continue
			}
			original := bytes.Equal(ciphertext, v.Ciphertext) &&
				(v1 || bytes.Equal(annotation, v.Annotations[envelope.Annotation]))
			if _, err := key.Open(sealed); (err == nil) != original {
				t.Fatalf("original %v, error %v", original, err)
			}
		}
	})
}
