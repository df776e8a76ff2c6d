package envelope

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"slices"
	"time"
)

const (
	kekSize     = 32
	slotLabel   = "kms-gateway KEK v1:"
	macLabel    = "kms-gateway envelope v1 header mac"
	cipherLabel = "kms-gateway envelope v1 data key"
)

var errWrongKEK = errors.New("the slot does not yield the header's key: the header was changed, " +
	"or the backend answered wrongly")

// KEK is a key-encryption key that has no header yet.
type KEK struct {
	secret *[kekSize]byte
	// Created goes into its header, unless it is zero.
	Created time.Time
}

// NewKEK returns a random KEK.
func NewKEK() KEK {
	k := KEK{new([kekSize]byte), time.Now()}
	rand.Read(k.secret[:])
	return k
}

// KEKOf returns a KEK that is in use, so that other keys can wrap it.
func KEKOf(secret Secret) KEK { return KEK{secret: (*[kekSize]byte)(&secret)} }

// Payload returns what a backend of the given type wraps into a slot.
func (k KEK) Payload(backendType string) []byte {
	return append([]byte(slotLabel+backendType), k.secret[:]...)
}

// Wipe overwrites the KEK. Keys made from it keep working.
func (k KEK) Wipe() { clear(k.secret[:]) }

// IsPayload reports whether plaintext looks like a slot's content for that
// type of backend. The direct and legacy paths refuse such a plaintext, or
// they could be used to extract or plant a KEK.
func IsPayload(backendType string, plaintext []byte) bool {
	return bytes.HasPrefix(plaintext, []byte(slotLabel+backendType))
}

// Bind writes the KEK's header and returns the key that goes with it.
func (k KEK) Bind(keyID string, slots []Slot) (*Key, error) {
	body, err := marshalBody(keyID, k.Created, slots)
	if err != nil {
		return nil, err
	}
	mac, err := headerMAC(k.secret[:], body)
	if err != nil {
		return nil, err
	}
	// Parsing proves that a reader will accept what is about to be stored.
	header, err := ParseHeader(append(body, mac...))
	if err != nil {
		return nil, err
	}
	return newKey(header, k.secret[:])
}

// Unlock returns the header's key, given what a backend of that type unwrapped
// from one of the slots. It fails unless the header's MAC holds.
func (h *Header) Unlock(backendType string, payload []byte) (*Key, error) {
	secret, ok := bytes.CutPrefix(payload, []byte(slotLabel+backendType))
	if !ok || len(secret) != kekSize {
		return nil, errWrongKEK
	}
	return h.Restore(Secret(secret))
}

// Restore returns the header's key, given the Secret of an earlier Key. It
// fails unless the header's MAC holds.
func (h *Header) Restore(secret Secret) (*Key, error) {
	split := len(h.raw) - macSize
	mac, err := headerMAC(secret[:], h.raw[:split])
	if err != nil {
		return nil, err
	}
	if !hmac.Equal(mac, h.raw[split:]) {
		return nil, errWrongKEK
	}
	return newKey(h, secret[:])
}

func headerMAC(secret, body []byte) ([]byte, error) {
	key, err := hkdf.Key(sha256.New, secret, nil, macLabel, kekSize)
	if err != nil {
		return nil, err
	}
	defer clear(key)
	mac := hmac.New(sha256.New, key)
	mac.Write(body)
	return mac.Sum(nil), nil
}

// Key seals and opens data under one authentic header.
type Key struct {
	Header *Header
	secret Secret
	aead   cipher.AEAD
	// The associated data of each layout: the preamble, then the header.
	inline, detached []byte
}

// Secret is a KEK's bytes. With its header it is all that a Key needs, in a
// fraction of the memory.
type Secret [kekSize]byte

// Secret returns the bytes of the key's KEK.
func (k *Key) Secret() Secret { return k.secret }

func newKey(h *Header, secret []byte) (*Key, error) {
	key, err := hkdf.Key(sha256.New, secret, nil, cipherLabel, kekSize)
	if err != nil {
		return nil, err
	}
	defer clear(key)
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return nil, err
	}
	return &Key{
		Header: h, secret: Secret(secret), aead: aead,
		inline:   slices.Concat(preamble(len(h.raw)), h.raw),
		detached: slices.Concat(preamble(0), h.raw),
	}, nil
}
