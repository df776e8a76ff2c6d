package keyring

import (
	"bytes"
	"cmp"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	maxLegacyKeys = 16
	// legacyType stands in for a slot's type, in data that is no envelope.
	legacyType = "legacy"
)

// legacyKeys holds one ciphertext for each key_id of data that is no envelope
// and has opened here. With them a reload can tell what it would strand.
type legacyKeys struct {
	specimens *lru.Cache[string, backends.Stored]
}

func newLegacyKeys() *legacyKeys {
	specimens, _ := lru.New[string, backends.Stored](maxLegacyKeys) // The size is positive.
	return &legacyKeys{specimens}
}

func (l *legacyKeys) note(stored backends.Stored) {
	if !l.specimens.Contains(stored.KeyID) {
		stored.Ciphertext = bytes.Clone(stored.Ciphertext)
		l.specimens.Add(stored.KeyID, stored)
	}
}

// legacySlots names the key of data that is no envelope, as well as that can be done.
func legacySlots(stored backends.Stored) []envelope.Slot {
	name := text.Clip(cmp.Or(stored.KeyID, "(KMS v1 names no key)"), maxKeyName)
	return []envelope.Slot{{Type: legacyType, Wrapped: backends.Wrapped{Key: backends.Key{Name: name}}}}
}
