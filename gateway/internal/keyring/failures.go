package keyring

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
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
)

// item identifies one header, slot or legacy ciphertext.
type item [sha256.Size]byte

func headerItem(header []byte) item { return sha256.Sum256(header) }

func slotItem(slot *ownSlot) item {
	return sha256.Sum256(append([]byte("slot"), slot.stored().Ciphertext...))
}

func legacyItem(stored backends.Stored) item {
	all := fmt.Appendf(nil, "%t %q %x", stored.V1, stored.KeyID, stored.Annotations)
	return sha256.Sum256(append(all, stored.Ciphertext...))
}

// Unreadable is a key under which well-formed data has failed to open. Its
// texts are printable and bounded.
type Unreadable struct {
	Key   string
	Kind  backends.Kind
	Cause string
	Count uint64
	Last  time.Time
}

// failures remembers what did not open: briefly, so that one bad ciphertext
// costs few calls, and by key, so that health can say what cannot be read.
type failures struct {
	mu    sync.Mutex
	items *simplelru.LRU[item, failedItem]
	keys  *simplelru.LRU[string, *unreadableKey]
	// refusalsFrom voids the refusals before it.
	refusalsFrom time.Time
}

type failedItem struct {
	key string
	at  time.Time
	// refusal is nil if the failure may pass by itself.
	refusal error
}

type unreadableKey struct {
	Unreadable
	// slots name the key, and hold no ciphertext.
	slots []envelope.Slot
}

func newFailures() *failures {
	// The sizes are positive.
	items, _ := simplelru.NewLRU[item, failedItem](maxFailedItems, nil)
	keys, _ := simplelru.NewLRU[string, *unreadableKey](maxUnreadableKeys, nil)
	return &failures{items: items, keys: keys}
}

// failed notes that an item under the keys of slots did not open.
func (f *failures) failed(id item, slots []envelope.Slot, err error) {
	cause, now := backends.AsError(err), time.Now()
	failed := failedItem{key: keyName(slots), at: now}
	clipped := text.Clip(err.Error(), maxCause)
	if cause.Kind != backends.Outage && !cause.BadCredentials {
		// Only the text is kept, since err may hold on to a whole request.
		failed.refusal = &backends.Error{Kind: cause.Kind, Err: rememberedError(clipped)}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.items.Add(id, failed)
	listed, known := f.keys.Get(failed.key)
	if !known {
		listed = &unreadableKey{Unreadable: Unreadable{Key: failed.key}}
		for _, slot := range slots {
			listed.slots = append(listed.slots, envelope.Slot{
				Type:    slot.Type,
				Wrapped: backends.Wrapped{Key: slot.Key},
			})
		}
		f.keys.Add(failed.key, listed)
	}
	listed.Kind, listed.Cause, listed.Last = cause.Kind, clipped, now
	listed.Count++
}

type rememberedError string

func (e rememberedError) Error() string { return string(e) }

// succeeded takes an item's key off the list, if the item had failed. The
// success of other data proves nothing: a re-created key opens all that is new.
func (f *failures) succeeded(id item) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if failed, known := f.items.Peek(id); known {
		f.items.Remove(id)
		f.keys.Remove(failed.key)
	}
}

// recentRefusal returns the error of an item that was just turned down, or nil.
func (f *failures) recentRefusal(id item) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	failed, _ := f.items.Peek(id)
	if failed.refusal == nil || time.Since(failed.at) >= refusalMemory || !failed.at.After(f.refusalsFrom) {
		return nil
	}
	if listed, known := f.keys.Peek(failed.key); known {
		listed.Count++
	}
	return failed.refusal
}

// forgetRefusals lets every item be offered again.
func (f *failures) forgetRefusals() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.refusalsFrom = time.Now()
}

// backendReturned clears what an outage or a denial of a whole backend explains.
func (f *failures) backendReturned() {
	f.forgetRefusals()
	f.clear(func(listed *unreadableKey) bool { return listed.Kind != backends.BadRequest })
}

// clear takes the keys that match off the list.
func (f *failures) clear(match func(*unreadableKey) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, listed := range f.keys.Values() {
		if match(listed) {
			f.keys.Remove(listed.Key)
		}
	}
}

// list returns the unreadable keys in order of their names.
func (f *failures) list() []Unreadable {
	f.clear(func(listed *unreadableKey) bool { return time.Since(listed.Last) > unreadableMemory })
	f.mu.Lock()
	defer f.mu.Unlock()
	var all []Unreadable
	for _, listed := range f.keys.Values() {
		all = append(all, listed.Unreadable)
	}
	slices.SortFunc(all, func(a, b Unreadable) int { return cmp.Compare(a.Key, b.Key) })
	return all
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
