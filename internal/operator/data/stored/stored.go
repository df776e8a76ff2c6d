// Package stored takes apart what kube-apiserver writes to etcd. It needs no key.
package stored

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"
	kmsv2 "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// Provider is the kind of provider in an EncryptionConfiguration.
type Provider string

// The providers. Unknown stands for a value that none of them wrote.
const (
	Plaintext Provider = "plaintext"
	AESCBC    Provider = "aescbc"
	AESGCM    Provider = "aesgcm"
	Secretbox Provider = "secretbox"
	KMSv1     Provider = "kms-v1"
	KMSv2     Provider = "kms-v2"
	Unknown   Provider = "unknown"
)

// KMS reports whether the provider is a plugin.
func (p Provider) KMS() bool { return p == KMSv1 || p == KMSv2 }

// Marker is how the values that a provider encrypts begin. The name and a colon follow it.
func (p Provider) Marker() string {
	switch p {
	case KMSv1:
		return encryptedPrefix + "kms:v1:"
	case KMSv2:
		return encryptedPrefix + "kms:v2:"
	}
	return encryptedPrefix + string(p) + ":v1:"
}

// How an object starts in each encoding, and how an encrypted value does.
const (
	ProtobufMagic   = "k8s\x00"
	CBORMagic       = "\xd9\xd9\xf7"
	encryptedPrefix = "k8s:enc:"
)

// Value is a stored value. Nothing in it is authentic until it is decrypted.
type Value struct {
	Provider
	// Name is that of the KMS provider, or of the key of another provider up to its first colon: see KeyNames.
	Name string
	// Data is the object, encrypted unless Provider is Plaintext.
	Data []byte

	// Wrapped is what the API server would ask its plugin to decrypt.
	Wrapped backends.Stored
	// Seed says that Wrapped holds the seed of data keys, and not a data key.
	Seed bool
	// Header and Sealed are set if Wrapped is an envelope.
	Header *envelope.Header
	Sealed envelope.Sealed
}

// WrappedID is equal for values that one answer of a backend opens.
func (v Value) WrappedID() [sha256.Size]byte {
	if v.Header != nil {
		return sha256.Sum256(v.Header.Bytes())
	}
	// Maps are printed in order of their keys.
	return sha256.Sum256(fmt.Appendf(nil, "%t %x %q %x",
		v.Wrapped.V1, v.Wrapped.Ciphertext, v.Wrapped.KeyID, v.Wrapped.Annotations))
}

// IsEncrypted reports whether raw claims to be encrypted.
func IsEncrypted(raw []byte) bool { return bytes.HasPrefix(raw, []byte(encryptedPrefix)) }

// IsObject reports whether raw starts as an object in the clear does.
func IsObject(raw []byte) bool {
	return bytes.HasPrefix(raw, []byte(ProtobufMagic)) || bytes.HasPrefix(raw, []byte("{")) ||
		bytes.HasPrefix(raw, []byte(CBORMagic))
}

// IsDecrypted is IsObject for what a cipher returned. One byte is too little to tell JSON from the output of aescbc
// under a wrong key.
func IsDecrypted(cipher Provider, raw []byte) bool {
	return IsObject(raw) && (cipher != AESCBC || raw[0] != '{' || json.Valid(raw))
}

// Parse takes raw apart. With an error it returns as much as it could tell.
func Parse(raw []byte) (Value, error) {
	if IsObject(raw) {
		return Value{Provider: Plaintext, Data: raw}, nil
	}
	for _, provider := range []Provider{KMSv2, KMSv1, AESCBC, AESGCM, Secretbox} {
		rest, ok := bytes.CutPrefix(raw, []byte(provider.Marker()))
		if !ok {
			continue
		}
		v := Value{Provider: provider}
		end := nameEnd(rest, v.Provider)
		if end < 0 {
			return v, errors.New("the value is damaged: it names no provider")
		}
		v.Name, v.Data = string(rest[:end]), rest[end+1:]
		if !v.KMS() {
			return v, nil
		}
		err := v.splitKMS()
		return v, err
	}
	return Value{Provider: Unknown}, errors.New("the value is damaged, " +
		"or of a provider that this release does not know")
}

// nameEnd finds the colon after a name. A KMS v1 name may hold colons itself;
// after the last comes the high byte of a length, as a rule a small one.
func nameEnd(rest []byte, provider Provider) int {
	if provider == KMSv1 {
		i := bytes.IndexFunc(rest, func(r rune) bool { return r < ' ' })
		if i > 0 && rest[i-1] == ':' && !bytes.Contains(rest[:i], []byte{0xff}) {
			return i - 1
		}
	}
	return bytes.IndexByte(rest, ':')
}

func (v *Value) splitKMS() (err error) {
	if v.Provider == KMSv1 {
		if len(v.Data) < 2 || len(v.Data) < 2+int(binary.BigEndian.Uint16(v.Data)) {
			return errors.New("the KMS v1 value is truncated")
		}
		end := 2 + int(binary.BigEndian.Uint16(v.Data))
		v.Wrapped, v.Data = backends.Stored{V1: true, Ciphertext: v.Data[2:end]}, v.Data[end:]
	} else {
		var object kmsv2.EncryptedObject
		if proto.Unmarshal(v.Data, &object) != nil || len(object.GetEncryptedDEKSource()) == 0 {
			return errors.New("the KMS v2 value is damaged")
		}
		v.Wrapped = backends.Stored{
			Ciphertext:  object.GetEncryptedDEKSource(),
			KeyID:       object.GetKeyID(),
			Annotations: object.GetAnnotations(),
		}
		v.Data = object.GetEncryptedData()
		v.Seed = object.GetEncryptedDEKSourceType() == kmsv2.EncryptedDEKSourceType_HKDF_SHA256_XNONCE_AES_GCM_SEED
	}
	if !envelope.IsEnvelope(v.Wrapped.Ciphertext, v.Wrapped.Annotations) {
		return nil
	}
	v.Sealed, err = envelope.Split(v.Wrapped.Ciphertext, v.Wrapped.Annotations, v.Wrapped.V1)
	if err == nil {
		v.Header, err = envelope.ParseHeader(v.Sealed.Header)
	}
	return err
}

// DirectType is the type of backend that writes the direct format.
const DirectType = "aws"

// Direct returns the AWS blob, if the value seems to be in the direct format.
func (v Value) Direct() (blob []byte, ok bool) {
	return bytes.CutPrefix(v.Wrapped.Ciphertext, []byte("1"))
}

// Slots returns the keys that a value says protect it: an envelope's slots, or
// the key of a direct value whose key_id is a key's ARN. An alias may have
// moved since, and another plugin's key_id may mean anything.
func (v Value) Slots() []envelope.Slot {
	if v.Header != nil {
		return v.Header.Slots
	}
	if _, direct := v.Direct(); direct && KeyInARN(v.Wrapped.KeyID) != "" {
		return []envelope.Slot{{Type: DirectType, Wrapped: backends.Wrapped{Key: backends.Key{Name: v.Wrapped.KeyID}}}}
	}
	return nil
}

// KeyInARN returns the key's id, which all replicas of a multi-Region key
// share, or "" if name is not the ARN of a key.
func KeyInARN(name string) string {
	if !strings.HasPrefix(name, "arn:") {
		return ""
	}
	_, id, _ := strings.Cut(name, ":key/")
	return id
}
