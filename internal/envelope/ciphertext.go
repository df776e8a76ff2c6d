package envelope

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	magic        = "\xffKGW"
	version      = 1
	preambleSize = len(magic) + 1 + 2
	// gcmOverhead is the nonce and the tag.
	gcmOverhead = 12 + 16
)

var errTruncated = errors.New("the envelope is truncated")

// Sealed is a stored envelope, split but not yet authenticated.
type Sealed struct {
	// Header is the header as stored.
	Header []byte
	inline bool
	box    []byte
}

// IsEnvelope reports whether a Decrypt request claims to be in this format.
func IsEnvelope(ciphertext []byte, annotations map[string][]byte) bool {
	if bytes.HasPrefix(ciphertext, []byte(magic)) {
		return true
	}
	_, annotated := annotations[Annotation]
	return annotated
}

// Split takes an envelope apart. KMS v1 carries the header inline, and v2 in
// an annotation.
func Split(ciphertext []byte, annotations map[string][]byte, inline bool) (Sealed, error) {
	switch {
	case len(ciphertext) < preambleSize:
		return Sealed{}, errTruncated
	case !bytes.HasPrefix(ciphertext, []byte(magic)):
		return Sealed{}, errors.New("the ciphertext has an envelope header but is no envelope")
	case ciphertext[len(magic)] != version:
		return Sealed{}, fmt.Errorf("the envelope has format version %d, and this release reads version %d; "+
			"upgrade the gateway", ciphertext[len(magic)], version)
	}
	size := int(binary.BigEndian.Uint16(ciphertext[len(magic)+1:]))
	rest := ciphertext[preambleSize:]
	switch {
	case inline != (size > 0):
		return Sealed{}, errors.New("the envelope is damaged, or was written under the other version of the KMS API")
	case len(rest) < size+gcmOverhead:
		return Sealed{}, errTruncated
	case inline:
		return Sealed{Header: rest[:size], inline: true, box: rest[size:]}, nil
	case len(annotations[Annotation]) == 0:
		return Sealed{}, errors.New("the envelope lacks its annotation " + Annotation)
	}
	return Sealed{Header: annotations[Annotation], box: rest}, nil
}

// Seal encrypts plaintext. Unless inline is set, the caller must store the
// header as the annotation.
func (k *Key) Seal(plaintext []byte, inline bool) []byte {
	associated, prefix := k.detached, k.detached[:preambleSize]
	if inline {
		associated, prefix = k.inline, k.inline
	}
	out := append(make([]byte, 0, len(prefix)+len(plaintext)+gcmOverhead), prefix...)
	return k.aead.Seal(out, nil, plaintext, associated)
}

// Open decrypts an envelope that bears this key's header.
func (k *Key) Open(s Sealed) ([]byte, error) {
	associated := k.detached
	if s.inline {
		associated = k.inline
	}
	plaintext, err := k.aead.Open(nil, nil, s.box, associated)
	if err != nil || !bytes.Equal(s.Header, k.Header.raw) {
		return nil, errors.New("the envelope is damaged: it fails authentication")
	}
	return plaintext, nil
}

func preamble(inlineHeader int) []byte {
	//nolint:gosec // At most maxHeader.
	return binary.BigEndian.AppendUint16(append([]byte(magic), version), uint16(inlineHeader))
}
