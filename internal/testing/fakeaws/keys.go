package fakeaws

import (
	"cmp"
	"crypto/cipher"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// KeySpec describes a key to create. The zero value is a key of Account in Region.
type KeySpec struct {
	// Region also decides the partition.
	Region  string
	Account string
	// Replicas, if any, make it a multi-Region key that is in these regions too.
	Replicas []string
}

// Key names a key in one region.
type Key struct{ ID, ARN string }

// In returns the key's replica in another region.
func (k Key) In(region string) Key {
	parts := strings.Split(k.ARN, ":")
	parts[3] = region
	return Key{k.ID, strings.Join(parts, ":")}
}

// KeyState is the state of a key in one region.
type KeyState int

// The states.
const (
	Enabled KeyState = iota
	Disabled
	PendingDeletion
	// Deleted keys are not found by name, and their ciphertexts get AccessDenied.
	Deleted
)

// keySecret is what the replicas of a key share.
type keySecret struct {
	id        string
	materials []material
	regions   map[string]*regionalKey
}

type material struct {
	id   string
	aead cipher.AEAD
}

type regionalKey struct {
	arn    string
	state  KeyState
	secret *keySecret
	// denied holds the actions that no role has on this key.
	denied []Op
}

// CreateKey makes an enabled symmetric key.
func (s *Server) CreateKey(spec KeySpec) Key {
	id, home := newUUID(), cmp.Or(spec.Region, Region)
	if len(spec.Replicas) > 0 {
		id = "mrk-" + standin.RandomHex(16)
	}
	key := Key{id, kmsARN(home, cmp.Or(spec.Account, Account), "key/"+id)}
	secret := &keySecret{id: id, materials: []material{newMaterial()}, regions: map[string]*regionalKey{}}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.secrets[id] = secret
	for _, region := range append([]string{home}, spec.Replicas...) {
		k := &regionalKey{arn: key.In(region).ARN, secret: secret}
		s.keys[k.arn], secret.regions[region] = k, k
	}
	return key
}

// SetAlias creates or re-points name ("alias/NAME") in the key's account and
// region, and returns the alias's ARN.
func (s *Server) SetAlias(name string, key Key) string {
	arn := strings.TrimSuffix(key.ARN, "key/"+key.ID) + "alias/" + strings.TrimPrefix(name, "alias/")
	s.changeKey(key, func(k *regionalKey) { s.keys[arn] = k })
	return arn
}

// Rotate gives a key new material in all its regions. Old ciphertexts still open.
func (s *Server) Rotate(key Key) {
	s.changeKey(key, func(k *regionalKey) { k.secret.materials = append(k.secret.materials, newMaterial()) })
}

// SetKeyState changes a key's state in the region of its ARN.
func (s *Server) SetKeyState(key Key, state KeyState) {
	s.changeKey(key, func(k *regionalKey) { k.state = state })
}

// DenyOnKey takes these actions on one key from every role, and gives back all
// others. So it is for minutes after an alias that IAM goes by has moved there.
func (s *Server) DenyOnKey(key Key, ops ...Op) {
	s.changeKey(key, func(k *regionalKey) { k.denied = ops })
}

// HideDeniedKeys makes denials name no key, as they do across accounts.
func (s *Server) HideDeniedKeys() { s.mu.Do(func() { s.hidesDeniedKeys = true }) }

func (s *Server) changeKey(key Key, change func(*regionalKey)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k := s.keys[key.ARN]
	if k == nil {
		panic("fakeaws: no key " + key.ARN)
	}
	change(k)
}

func kmsARN(region, account, resource string) string {
	return "arn:" + partitionOf(region) + ":kms:" + region + ":" + account + ":" + resource
}

func newMaterial() material { return material{standin.RandomHex(32), standin.NewAEAD()} }
