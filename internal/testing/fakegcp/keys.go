package fakegcp

import (
	"crypto/cipher"
	"fmt"

	"cloud.google.com/go/kms/apiv1/kmspb"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// The states that tests give to a key version.
const (
	Enabled   = kmspb.CryptoKeyVersion_ENABLED
	Disabled  = kmspb.CryptoKeyVersion_DISABLED
	Destroyed = kmspb.CryptoKeyVersion_DESTROYED
)

// key has versions numbered from 1, of which the last is the primary.
type key struct {
	name     string
	versions []*version
}

type version struct {
	name string
	// id starts each ciphertext.
	id    []byte
	aead  cipher.AEAD
	state kmspb.CryptoKeyVersion_CryptoKeyVersionState
}

// CreateKey makes a key with one version, and returns its resource name.
func (s *Server) CreateKey() (name string) {
	s.mu.Do(func() {
		name = fmt.Sprintf("projects/project/locations/global/keyRings/ring/cryptoKeys/key-%d", len(s.keys)+1)
		s.keys[name] = &key{name: name}
	})
	s.Rotate(name)
	return name
}

// Rotate gives a key a new primary version.
func (s *Server) Rotate(name string) {
	id := standin.RandomBytes(8)
	id[0] = 0x0A // As in a real ciphertext.
	s.mu.Do(func() {
		k := s.keys[name]
		k.versions = append(k.versions, &version{
			name: fmt.Sprintf("%s/cryptoKeyVersions/%d", k.name, len(k.versions)+1), state: Enabled,
			id:   id,
			aead: standin.NewAEAD(),
		})
	})
}

// SetState changes the state of a key's version, counted from 1.
func (s *Server) SetState(name string, number int, state kmspb.CryptoKeyVersion_CryptoKeyVersionState) {
	s.mu.Do(func() { s.keys[name].versions[number-1].state = state })
}

// Encrypt returns what a plain Encrypt call would, as k8s-cloudkms-plugin makes
// one: the ciphertext, and the name of the version.
func (s *Server) Encrypt(name string, plaintext []byte) (ciphertext []byte, versionName string) {
	s.mu.Do(func() {
		v := s.keys[name].primary()
		ciphertext, versionName = v.seal(plaintext, nil), v.name
	})
	return ciphertext, versionName
}

func (k *key) primary() *version { return k.versions[len(k.versions)-1] }

func (v *version) seal(plaintext, aad []byte) []byte {
	return v.aead.Seal(append([]byte(nil), v.id...), nil, plaintext, aad)
}
