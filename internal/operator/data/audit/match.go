package audit

import (
	"cmp"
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
	// gone holds the backends whose keys are named.
	gone []*unlock.Backend
	// left holds what remains of each backend: itself, nothing, or its places outside the named regions.
	left map[*unlock.Backend][]*unlock.Backend

	mu sync.Mutex
	// matched holds, for each name, what it was taken to mean.
	matched []map[string]bool
	// seen holds, by label, a slot of each stored or static key that was matched.
	seen map[string]envelope.Slot
}

func slotOf(keyType, name string) envelope.Slot {
	return envelope.Slot{Type: keyType, Wrapped: backends.Wrapped{Key: backends.Key{Name: name}}}
}

// staticSlot stands for a key of aescbc, aesgcm or secretbox.
func staticSlot(provider stored.Provider, name string) envelope.Slot {
	return slotOf(string(provider), name)
}

// see notes which names the keys of a value bear out. Old revisions count too.
func (r *removal) see(slots ...envelope.Slot) {
	for i, name := range r.names {
		for _, slot := range slots {
			if means(name, slot) || name == regionOf(slot.Key.Name) {
				label := readpath.Label(slot)
				r.mu.Lock()
				r.matched[i][label], r.seen[label] = true, slot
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
	if isStatic(slot) && given == slot.Type || given == readpath.Label(slot) ||
		strings.EqualFold(given, slot.Key.Name) {
		return true
	}
	// A plugin's key_id, which is its slot's version, often names the key behind it.
	behind := slot.Key.Version
	if slot.Type == pluginType && strings.Contains(behind, "/") && means(given, slotOf("", behind)) {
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

func newRemoval(keys *unlock.Keys, names []string) *removal {
	r := &removal{names: names, left: map[*unlock.Backend][]*unlock.Backend{}, seen: map[string]envelope.Slot{}}
	for range names {
		r.matched = append(r.matched, map[string]bool{})
	}
	for _, b := range keys.Backends {
		r.divide(b)
	}
	for _, key := range keys.Static {
		r.see(staticSlot(key.Provider, key.Name))
	}
	return r
}

// divide works out what the removal leaves of a backend.
func (r *removal) divide(b *unlock.Backend) {
	places := b.Places()
	left, named := slices.Clone(places), false
	for i, name := range r.names {
		inRegion := func(p *unlock.Backend) bool { return name == cmp.Or(p.Location, regionOf(p.Key)) }
		if name == b.Name || means(name, slotOf(b.Type, b.Key)) {
			named, r.matched[i]["backend "+b.Name] = true, true
		} else if slices.ContainsFunc(places, inRegion) {
			left, r.matched[i]["backend "+b.Name+" in that region"] = slices.DeleteFunc(left, inRegion), true
		}
	}
	switch {
	case named:
		r.gone, left = append(r.gone, b), nil
	case len(left) == len(places):
		left = []*unlock.Backend{b}
	}
	r.left[b] = left
}

// spares reports whether the removal leaves a backend as it is.
func (r *removal) spares(b *unlock.Backend) bool { return slices.Contains(r.left[b], b) }

func (r *removal) seenSlots() []envelope.Slot { return slices.Collect(maps.Values(r.seen)) }

func isStatic(slot envelope.Slot) bool {
	provider := stored.Provider(slot.Type)
	return provider == stored.AESCBC || provider == stored.AESGCM || provider == stored.Secretbox
}

// regionOf returns the region in the name of a key of AWS or Google Cloud, or "".
func regionOf(key string) string {
	const arnRegion, pathRegion = 3, 3
	arn, parts := strings.Split(key, ":"), strings.Split(key, "/")
	switch {
	case arn[0] == "arn" && len(arn) > arnRegion:
		return arn[arnRegion]
	case parts[0] == "projects" && len(parts) > pathRegion:
		return parts[pathRegion]
	}
	return ""
}
