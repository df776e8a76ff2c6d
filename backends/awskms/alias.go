package awskms

import (
	"encoding/json"
	"sync"
	"time"
)

// aliasLag is how long, by AWS's word, a moved alias may take to affect authorization.
const aliasLag = 5 * time.Minute

// target is a key that an alias has named.
type target struct {
	// key is its ARN, or empty if KMS would not tell.
	key string
	// blob is a ciphertext under it, or nil if it has wrapped nothing.
	blob []byte
}

// is takes a key's name as a slot records it.
func (t target) is(name string) bool {
	key, err := parseKey(t.key)
	return err == nil && key.name() == name
}

// aliasHistory is what calls have shown of an alias's latest move.
type aliasHistory struct {
	now func() time.Time

	mu              sync.Mutex
	present, former target
	movedAt         time.Time
}

// note records that the alias names t.
func (h *aliasHistory) note(t target) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if t.key == h.present.key {
		if h.present.blob == nil {
			h.present = t
		}
		return
	}
	if h.present.blob != nil {
		h.former = h.present
	}
	if h.former.key == t.key { // It is back, and the key between never served.
		t, h.former = h.former, target{}
	}
	h.present, h.movedAt = t, h.now()
}

// targets returns what the alias names. If it may still be too new there for
// IAM, justMoved is set and former has a blob.
func (h *aliasHistory) targets() (present, former target, justMoved bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.present, h.former, h.former.blob != nil && h.now().Sub(h.movedAt) < aliasLag
}

// aliasNotes lets a gateway that restarts soon after a move tell IAM's lag from a revocation.
// Each blob is of a probe's text or of a KEK, as in any stored header.
type aliasNotes struct {
	Version     int       `json:"version"`
	Present     string    `json:"present"`
	PresentBlob []byte    `json:"presentBlob"`
	Former      string    `json:"former"`
	FormerBlob  []byte    `json:"formerBlob"`
	MovedAt     time.Time `json:"movedAt"`
}

func (b *backend) Notes() []byte {
	h := b.alias
	if h == nil {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	notes, _ := json.Marshal(aliasNotes{1, h.present.key, h.present.blob, h.former.key, h.former.blob, h.movedAt})
	return notes
}

func (b *backend) Recall(notes []byte) {
	var n aliasNotes
	if h := b.alias; h != nil && json.Unmarshal(notes, &n) == nil && n.Version == 1 {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.present, h.former, h.movedAt = target{n.Present, n.PresentBlob}, target{n.Former, n.FormerBlob}, n.MovedAt
	}
}
