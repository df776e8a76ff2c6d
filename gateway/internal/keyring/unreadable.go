package keyring

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	maxFailedItems    = 2048
	maxUnreadableKeys = 32
	// refusalMemory is how long an item that was turned down is not offered again.
	refusalMemory = 3 * time.Second
	// unreadableMemory is how long a key stays listed after its last failure.
	// Data that is still stored keeps failing; a deleted object must not alert for ever.
	unreadableMemory = 24 * time.Hour
	maxKeyName       = 400
	maxCause         = 800
	// damagedData stands in for the key of an envelope that no key would open.
	damagedData = "any key (damaged)"
)

// item identifies one header, slot or ciphertext.
type item [sha256.Size]byte

func headerItem(header string) item { return sha256.Sum256([]byte(header)) }

func slotItem(slot *ownSlot) item { return headerItem("slot" + string(slot.stored().Ciphertext)) }

func storedItem(stored backends.Stored) item {
	all := fmt.Appendf(nil, "%t %q %x", stored.V1, stored.KeyID, stored.Annotations)
	return sha256.Sum256(append(all, stored.Ciphertext...))
}

// unreadable remembers what did not open: briefly, so that one bad ciphertext costs few
// calls, and by key, so that status can say what cannot be read. Keyring.mu guards it.
type unreadable struct {
	items *simplelru.LRU[item, failedItem]
	keys  *simplelru.LRU[string, *unreadableKey]
	// refusalsFrom voids the refusals before it.
	refusalsFrom time.Time
}

type failedItem struct {
	key string
	at  time.Time
	// refusal is nil if new credentials may mend it.
	refusal error
}

// unreadableKey has texts that are printable and bounded.
type unreadableKey struct {
	key, cause string
	kind       backends.Kind
	count      uint32
	last       time.Time
}

func newUnreadable() unreadable {
	// The sizes are positive.
	items, _ := simplelru.NewLRU[item, failedItem](maxFailedItems, nil)
	keys, _ := simplelru.NewLRU[string, *unreadableKey](maxUnreadableKeys, nil)
	return unreadable{items: items, keys: keys}
}

// note lists an item that did not open. An outage says nothing about the data, and is passed over.
func (u *unreadable) note(id item, key string, err error) {
	cause := backends.AsError(err)
	if cause.Kind == backends.Outage {
		return
	}
	listed, known := u.keys.Get(key)
	if !known {
		listed = &unreadableKey{key: key}
		u.keys.Add(key, listed)
	}
	listed.kind, listed.cause, listed.last = cause.Kind, text.Clip(err.Error(), maxCause), time.Now()
	listed.count++
	failed := failedItem{key: key, at: listed.last}
	if !cause.BadCredentials {
		// Only the text is kept, since err may hold on to a whole request.
		failed.refusal = &backends.Error{Kind: cause.Kind, Err: errors.New(listed.cause)}
	}
	u.items.Add(id, failed)
}

// opened takes an item's key off the list, if the item had failed. The
// success of other data proves nothing: a re-created key opens all that is new.
func (u *unreadable) opened(id item) {
	if failed, known := u.items.Peek(id); known {
		u.items.Remove(id)
		u.keys.Remove(failed.key)
	}
}

// recentRefusal returns the error of an item that was just turned down, or nil.
func (u *unreadable) recentRefusal(id item) error {
	failed, _ := u.items.Peek(id)
	if failed.refusal == nil || time.Since(failed.at) >= refusalMemory || !failed.at.After(u.refusalsFrom) {
		return nil
	}
	if listed, known := u.keys.Peek(failed.key); known {
		listed.count++
	}
	return failed.refusal
}

// clear takes the keys that match off the list.
func (u *unreadable) clear(match func(*unreadableKey) bool) {
	for _, listed := range u.keys.Values() {
		if match(listed) {
			u.keys.Remove(listed.key)
		}
	}
}

// startAfresh is clear, and lets every item be offered again.
func (u *unreadable) startAfresh(match func(*unreadableKey) bool) {
	u.refusalsFrom = time.Now()
	u.clear(match)
}

// keyName names the keys of slots, any of which would open their data.
func keyName(slots []envelope.Slot) string {
	var labels []string
	for _, slot := range slots {
		labels = append(labels, readpath.Label(slot))
	}
	slices.Sort(labels)
	return text.Clip(strings.Join(slices.Compact(labels), " or "), maxKeyName)
}
