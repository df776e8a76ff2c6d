package audit

import (
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// removal is the keys that are to be deleted. Wherever there is doubt, a key
// counts as one of them.
type removal struct {
	names []string
	// gone and kept divide the configured backends.
	gone, kept []*unlock.Backend

	mu sync.Mutex
	// matched holds, for each name, what it was taken to mean.
	matched []map[string]bool
}

func newRemoval(keys *unlock.Keys, names []string) *removal {
	r := &removal{names: names}
	for range names {
		r.matched = append(r.matched, map[string]bool{})
	}
	for _, b := range keys.Backends {
		named := false
		for i, name := range names {
			if name == b.Name || means(name, slotOf(b.Type, b.Key)) {
				named, r.matched[i]["backend "+b.Name] = true, true
			}
		}
		if named {
			r.gone = append(r.gone, b)
		} else {
			r.kept = append(r.kept, b)
		}
	}
	for _, key := range keys.Static {
		r.see(staticSlots(key.Provider, key.Name))
	}
	return r
}

func slotOf(keyType, name string) envelope.Slot {
	return envelope.Slot{Type: keyType, Wrapped: backends.Wrapped{Key: backends.Key{Name: name}}}
}

// staticSlot stands for a key of aescbc, aesgcm or secretbox.
func staticSlot(provider stored.Provider, name string) envelope.Slot {
	return slotOf(string(provider), name)
}

func staticSlots(provider stored.Provider, names ...string) (slots []envelope.Slot) {
	for _, name := range names {
		slots = append(slots, staticSlot(provider, name))
	}
	return slots
}

// see notes which names the keys of a value bear out. Old revisions count too.
func (r *removal) see(slots []envelope.Slot) {
	for i, name := range r.names {
		for _, slot := range slots {
			if means(name, slot) {
				r.mu.Lock()
				r.matched[i][readpath.Label(slot)] = true
				r.mu.Unlock()
			}
		}
	}
}

func (r *removal) matches() (all []Match) {
	for i, name := range r.names {
		all = append(all, Match{name, append([]string{}, slices.Sorted(maps.Keys(r.matched[i]))...)})
	}
	return all
}

// named reports whether any of the names means the slot's key.
func (r *removal) named(slot envelope.Slot) bool {
	return slices.ContainsFunc(r.names, func(name string) bool { return means(name, slot) })
}

// means reports whether an operator may have the slot's key in mind. It takes
// the label, the key's name, the last part of that name, or a name that has a
// version more or less. An ARN goes by its key id, whatever the region.
func means(given string, slot envelope.Slot) bool {
	switch stored.Provider(given) {
	case stored.AESCBC, stored.AESGCM, stored.Secretbox:
		if given == slot.Type {
			return true
		}
	}
	if given == readpath.Label(slot) || strings.EqualFold(given, slot.Key.Name) {
		return true
	}
	// A plugin's key_id, which is its slot's version, often names the key behind it.
	behind := slot.Key.Version
	if slot.Type == "plugin" && strings.Contains(behind, "/") && means(given, slotOf("", behind)) {
		return true
	}
	canonical := func(name string) string {
		if id := stored.KeyInARN(name); id != "" {
			name = id
		}
		return strings.ToLower(name)
	}
	given, name := canonical(strings.TrimPrefix(given, slot.Type+":")), canonical(slot.Key.Name)
	return given == name || given == path.Base(name) || strings.HasPrefix(given, name+"/") ||
		strings.HasPrefix(name, given+"/")
}
