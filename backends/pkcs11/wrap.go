//go:build cgo

package pkcs11

import (
	"errors"
	"slices"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

func (s session) wrap(cfg Config, plaintext []byte) (backends.Wrapped, error) {
	k, fingerprint, err := s.current(cfg.Key)
	if err != nil {
		return backends.Wrapped{}, s.wrapFailure(cfg.Key, err)
	}
	m := configuredMechanism(cfg)
	sealed, err := m.seal(s, k, plaintext)
	if err != nil {
		return backends.Wrapped{}, s.wrapFailure(cfg.Key, err)
	}
	return backends.Wrapped{
		Key:        backends.Key{Name: cfg.Key, Version: k.version(), Fingerprint: fingerprint},
		Data:       m.record(),
		Ciphertext: sealed,
	}, nil
}

// wrapFailure marks a refusal that is no revocation: the key may not encrypt, or
// the settings do not suit the module, but a version may still decrypt.
func (s session) wrapFailure(label string, err error) error {
	if !errors.Is(err, errNoKey) && !errors.Is(err, errZeroIV) && !mechanismRefused(err) {
		return err
	}
	if _, err := s.keys(label, p11.CKA_DECRYPT); err != nil {
		return err
	}
	refusal := *backends.AsError(err)
	refusal.StillUnwraps = true
	return &refusal
}

// unwrap tries the key of the stored version and then the label's others,
// since a restored key may have been given another ID.
func (s session) unwrap(cfg Config, m mechanism, version string, sealed []byte) ([]byte, error) {
	keys, err := s.keys(cfg.Key, p11.CKA_DECRYPT)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(keys, func(k key) bool { return k.version() == version }); i > 0 {
		keys[0], keys[i] = keys[i], keys[0]
	}
	for _, k := range keys {
		plaintext, err := m.open(s, k, sealed)
		if vague(err) && s.works(cfg) {
			// The token is well, so a second failure is the data's.
			plaintext, err = m.open(s, k, sealed)
			if vague(err) {
				continue
			}
		}
		if mechanismRefused(err) && m != configuredMechanism(cfg) {
			// The slot chose this mechanism, so the refusal says nothing of the key.
			return nil, &backends.Error{
				Kind: backends.BadRequest, Code: codeOf(err),
				Err:  errors.New("the data is under the other mechanism, which the module or the key refuses"),
				Cure: "permit both " + aesGCM + " and " + aesKWP + " until the data is rewrapped",
			}
		}
		if !damaged(err) {
			return plaintext, err
		}
	}
	return nil, fail.BadRequest("the data is damaged, or under a key that the token lacks",
		"if a version of the key was deleted, restore it")
}

// works reports whether the token makes a round trip. If no key of the label may
// encrypt any more, or not with these settings, that it answers must do.
func (s session) works(cfg Config) bool {
	keys, err := s.keys(cfg.Key, p11.CKA_ENCRYPT)
	if err != nil {
		return errors.Is(err, errNoKey)
	}
	m := configuredMechanism(cfg)
	sealed, err := m.seal(s, keys[0], []byte(purpose))
	if err != nil {
		return errors.Is(err, errZeroIV) || mechanismRefused(err)
	}
	_, err = m.open(s, keys[0], sealed)
	return err == nil
}
