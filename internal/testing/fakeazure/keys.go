package fakeazure

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

type key struct {
	name, latest      string
	versions          map[string]*rsa.PrivateKey
	disabled, deleted bool
	// dates is indexed by version.
	dates map[string]Dates
}

// Dates is how a key version's activation and expiry dates stand to the present.
type Dates int

// Outside its dates a version unwraps and decrypts, but does not wrap.
const (
	Valid Dates = iota
	Expired
	NotYetValid
)

// SetDates sets those of a key's latest version.
func (s *Server) SetDates(name string, dates Dates) (undo func()) {
	var version string
	s.mu.Do(func() {
		version = s.key(name).latest
		s.key(name).dates[version] = dates
	})
	return func() { s.mu.Do(func() { delete(s.key(name).dates, version) }) }
}

// Rotate gives a key a new RSA-2048 version, creating the key if need be.
func (s *Server) Rotate(name string) (version string) {
	version, private := standin.RandomHex(16), standin.NewRSA()
	s.mu.Do(func() {
		if s.key(name) == nil {
			s.keys[strings.ToLower(name)] = &key{
				name: name, versions: map[string]*rsa.PrivateKey{}, dates: map[string]Dates{},
			}
		}
		k := s.key(name)
		k.latest, k.versions[version] = version, private
	})
	return version
}

// Disable disables every version of a key.
func (s *Server) Disable(name string) (undo func()) {
	return s.mu.Toggle(func(on bool) { s.key(name).disabled = on })
}

// Delete deletes a key softly.
func (s *Server) Delete(name string) (undo func()) {
	return s.mu.Toggle(func(on bool) { s.key(name).deleted = on })
}

// Legacy returns what Azure/kubernetes-kms stores for plaintext under a version
// of a key at VaultHost, through KMS v1 or v2.
func (s *Server) Legacy(name, version string, v1 bool, plaintext []byte) backends.Stored {
	var public *rsa.PublicKey
	s.mu.Do(func() { public = &s.key(name).versions[version].PublicKey })
	algorithm := oaep
	if v1 {
		algorithm = pkcs1
	}
	ciphertext, err := encrypt(public, algorithm, plaintext)
	testbed.Must(s.t, err)
	stored := backends.Stored{V1: v1, Ciphertext: base64.RawURLEncoding.AppendEncode(nil, ciphertext)}
	if !v1 {
		sum := sha256.Sum256([]byte("https://" + VaultHost + "/keys/" + name + "/" + version))
		stored.KeyID = hex.EncodeToString(sum[:])
		stored.Annotations = map[string][]byte{
			"version.azure.akv.io":              []byte("1"),
			"algorithm.azure.akv.io":            []byte(algorithm),
			"date.azure.akv.io":                 []byte("Mon, 01 Jan 2024 00:00:00 GMT"),
			"x-ms-request-id.azure.akv.io":      []byte(rand.Text()),
			"x-ms-keyvault-region.azure.akv.io": []byte("westeurope"),
		}
	}
	return stored
}

// key needs s.mu.
func (s *Server) key(name string) *key { return s.keys[strings.ToLower(name)] }

const (
	oaep  = "RSA-OAEP-256"
	pkcs1 = "RSA1_5"
)

func encrypt(public *rsa.PublicKey, algorithm string, plaintext []byte) ([]byte, error) {
	if algorithm == pkcs1 {
		return rsa.EncryptPKCS1v15(rand.Reader, public, plaintext) //nolint:staticcheck // Azure's plugin stored this.
	}
	return rsa.EncryptOAEP(sha256.New(), rand.Reader, public, plaintext, nil)
}

func decrypt(private *rsa.PrivateKey, algorithm string, ciphertext []byte) ([]byte, error) {
	if algorithm == pkcs1 {
		return rsa.DecryptPKCS1v15(nil, private, ciphertext) //nolint:staticcheck // Azure's plugin stored this.
	}
	return rsa.DecryptOAEP(sha256.New(), nil, private, ciphertext, nil)
}
