// Package envelope reads and writes the envelope format of docs/reference/formats.md.
// It calls no backend and keeps no state. Every constant here is stored in
// clusters and can never change.
package envelope

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope/envelopepb"
)

const (
	// Annotation carries the header under KMS v2.
	Annotation = "header.kms-gateway.internal"

	maxHeader = 32768 - len(Annotation)
	maxSlots  = 16
	macSize   = sha256.Size
)

// Slot is a KEK as one backend wrapped it.
type Slot struct {
	Type string
	backends.Wrapped
}

// Header is a parsed header. Nothing in it is authentic until [Header.Unlock]
// has succeeded.
type Header struct {
	KeyID string
	Slots []Slot
	// Created is when the KEK was made, or zero if the header does not say.
	Created time.Time
	raw     []byte
}

// ParseHeader parses a stored header.
func ParseHeader(raw []byte) (*Header, error) {
	if len(raw) <= macSize || len(raw) > maxHeader {
		return nil, fmt.Errorf("an envelope header has %d to %d bytes, not %d", macSize+1, maxHeader, len(raw))
	}
	var message envelopepb.Header
	if proto.Unmarshal(raw[:len(raw)-macSize], &message) != nil {
		return nil, errors.New("the envelope header is damaged")
	}
	if n := len(message.GetSlots()); n == 0 || n > maxSlots {
		return nil, fmt.Errorf("an envelope header has 1 to %d slots, not %d", maxSlots, n)
	}
	h := &Header{KeyID: message.GetKeyId(), raw: bytes.Clone(raw)}
	if message.GetCreated() != 0 {
		h.Created = time.Unix(message.GetCreated(), 0)
	}
	for _, s := range message.GetSlots() {
		h.Slots = append(h.Slots, Slot{Type: s.GetType(), Wrapped: backends.Wrapped{
			Key: backends.Key{
				Name: s.GetKeyName(), Context: s.GetContextHash(),
				Fingerprint: s.GetFingerprint(), Version: s.GetKeyVersion(),
			},
			Data: s.GetBackendData(), Ciphertext: s.GetWrapped(),
		}})
	}
	return h, nil
}

// Bytes returns the header as stored. The caller must not change it.
func (h *Header) Bytes() []byte { return h.raw }

func marshalBody(keyID string, created time.Time, slots []Slot) ([]byte, error) {
	message := &envelopepb.Header{KeyId: keyID}
	if !created.IsZero() {
		message.Created = created.Unix()
	}
	for _, s := range slots {
		message.Slots = append(message.Slots, &envelopepb.Slot{
			Type: s.Type, KeyName: s.Key.Name, ContextHash: s.Key.Context, Fingerprint: s.Key.Fingerprint,
			KeyVersion: s.Key.Version, BackendData: s.Data, Wrapped: s.Ciphertext,
		})
	}
	return proto.Marshal(message)
}

// KeyID derives the key_id of a KEK with these slots, whatever their order.
// losses counts the times that a slot stopped opening although its key kept
// its identity; it is zero in all but that rare case.
func KeyID(generation, losses uint64, slots []Slot) string {
	records := make([][]byte, len(slots))
	for i, s := range slots {
		for _, field := range []string{s.Type, s.Key.Name, s.Key.Context, s.Key.Fingerprint, s.Key.Version} {
			records[i] = append(binary.BigEndian.AppendUint64(records[i], uint64(len(field))), field...)
		}
	}
	slices.SortFunc(records, bytes.Compare)
	input := []byte("kms-gateway key_id v1")
	input = binary.BigEndian.AppendUint64(input, generation)
	input = binary.BigEndian.AppendUint64(input, losses)
	sum := sha256.Sum256(append(input, bytes.Join(records, nil)...))
	return fmt.Sprintf("slots%d-%x", len(slots), sum[:12])
}
