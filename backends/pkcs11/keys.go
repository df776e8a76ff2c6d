//go:build cgo

package pkcs11

import (
	"bytes"
	"cmp"
	"crypto/aes"
	"encoding/hex"
	"fmt"
	"slices"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
)

const (
	maxVersions = 256
	// maxID is the longest CKA_ID that a slot holds as it is.
	maxID          = 20
	checkValueSize = 3
)

// key is one version of the configured key.
type key struct {
	handle p11.ObjectHandle
	id     []byte
}

func (k key) version() string {
	if len(k.id) > maxID {
		return digest.Short(string(k.id))
	}
	return hex.EncodeToString(k.id)
}

// compareIDs reads IDs as big-endian numbers.
func compareIDs(a, b key) int {
	x, y := bytes.TrimLeft(a.id, "\x00"), bytes.TrimLeft(b.id, "\x00")
	return cmp.Or(cmp.Compare(len(x), len(y)), bytes.Compare(x, y), bytes.Compare(a.id, b.id))
}

// keys returns the AES keys of a label that permit use, which is CKA_ENCRYPT or
// CKA_DECRYPT, from the highest ID down. Every call looks them up, so that a new
// or deleted key shows at once.
func (s session) keys(label string, use uint) ([]key, error) {
	handles, err := s.search([]*p11.Attribute{
		p11.NewAttribute(p11.CKA_CLASS, p11.CKO_SECRET_KEY), p11.NewAttribute(p11.CKA_KEY_TYPE, p11.CKK_AES),
		p11.NewAttribute(p11.CKA_TOKEN, true), p11.NewAttribute(p11.CKA_LABEL, label), p11.NewAttribute(use, true),
	})
	if err != nil {
		return nil, during("C_FindObjects", err)
	}
	// A login that ends hides keys without any error.
	if err := s.loggedIn(); err != nil {
		return nil, err
	}
	if len(handles) == 0 {
		return nil, &backends.Error{
			Kind: backends.KeyUnusable, Missing: true, Err: errNoKey,
			Cure: "correct key, or restore the key with CKA_ENCRYPT and CKA_DECRYPT set",
		}
	}
	keys := make([]key, len(handles))
	for i, handle := range handles {
		keys[i].handle = handle
		keys[i].id, err = s.attribute(handle, p11.CKA_ID)
		if err != nil {
			return nil, err
		}
	}
	slices.SortFunc(keys, func(a, b key) int { return compareIDs(b, a) })
	return keys, nil
}

func (s session) search(template []*p11.Attribute) (handles []p11.ObjectHandle, err error) {
	if err := s.lib.FindObjectsInit(s.handle, template); err != nil {
		return nil, err
	}
	for len(handles) <= maxVersions {
		more, _, err := s.lib.FindObjects(s.handle, 32)
		if err != nil {
			return nil, err
		}
		if len(more) == 0 {
			return handles, s.lib.FindObjectsFinal(s.handle)
		}
		handles = append(handles, more...)
	}
	return nil, fmt.Errorf("more than %d keys share the label; delete the newest, and go on under another label",
		maxVersions)
}

func (s session) attribute(object p11.ObjectHandle, kind uint) ([]byte, error) {
	values, err := s.lib.GetAttributeValue(s.handle, object, []*p11.Attribute{{Type: kind}})
	if err != nil {
		return nil, during("C_GetAttributeValue", err)
	}
	return values[0].Value, nil
}

// current returns the key to wrap with. Should several have the highest ID, the
// fingerprint decides, so that all nodes agree.
func (s session) current(label string) (best key, fingerprint string, err error) {
	keys, err := s.keys(label, p11.CKA_ENCRYPT)
	for _, k := range keys {
		if compareIDs(k, keys[0]) != 0 {
			break
		}
		mark, err := s.fingerprint(k)
		if err != nil {
			return key{}, "", err
		}
		if mark >= fingerprint {
			best, fingerprint = k, mark
		}
	}
	return best, fingerprint, err
}

// fingerprint hashes the key's check value, which the standard defines as the
// start of an encrypted block of zeros. It is empty if the token neither keeps
// that value nor lets it be computed.
func (s session) fingerprint(k key) (string, error) {
	value, err := s.attribute(k.handle, p11.CKA_CHECK_VALUE)
	if err != nil && !is(err, p11.CKR_ATTRIBUTE_TYPE_INVALID, p11.CKR_ATTRIBUTE_SENSITIVE) {
		return "", err
	}
	if len(value) < checkValueSize {
		value, err = s.encrypt(p11.NewMechanism(p11.CKM_AES_ECB, nil), k, make([]byte, aes.BlockSize))
		defer clear(value) // The whole block is GCM's authentication key.
		switch {
		case is(err, p11.CKR_MECHANISM_INVALID, p11.CKR_KEY_FUNCTION_NOT_PERMITTED):
			return "", nil
		case err != nil:
			return "", err
		case len(value) != aes.BlockSize:
			return "", errMalformed
		}
	}
	return digest.Short(string(value[:checkValueSize])), nil
}
