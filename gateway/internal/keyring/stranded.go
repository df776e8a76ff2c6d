package keyring

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// StrandedKey is a key that data was opened under, and that a new Config leaves
// with no backend.
type StrandedKey struct {
	Key string
	// KEKs counts the known ones under it. It is 0 for data that is no envelope.
	KEKs  int
	Cause string
	// Unproven says that a backend may hold the key, but did not answer.
	Unproven bool
}

// findStranded tries one header for each set of known keys, and one ciphertext
// for each legacy key, through the candidate. Where the candidate keeps every
// backend that could have opened them, there is nothing to try.
func (r *Reload) findStranded(ctx context.Context) []StrandedKey {
	k := r.keyring
	k.mu.Lock()
	path, leaving := r.candidate.readPath(), r.leaving(k.active)
	k.mu.Unlock()
	if len(leaving) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*r.candidate.Settings.AttemptTimeout)
	defer cancel()

	var mu sync.Mutex
	var stranded []StrandedKey
	note := func(slots []envelope.Slot, keks int, err error) {
		if err == nil {
			return
		}
		mu.Lock()
		defer mu.Unlock()
		stranded = append(stranded, StrandedKey{
			Key: keyName(slots), KEKs: keks, Cause: text.Clip(err.Error(), maxCause),
			Unproven: backends.AsError(err).Kind == backends.Outage,
		})
	}
	var trials sync.WaitGroup
	for _, group := range groupByKeys(k.cache.headers()) {
		if len(leaving.Holders(group.specimen)) > 0 {
			trials.Go(func() {
				_, err := path.OpenHeader(ctx, group.specimen)
				note(group.specimen.Slots, group.size, err)
			})
		}
	}
	if slices.ContainsFunc(leaving, func(r readpath.Reader) bool { return r.Legacy }) {
		for _, specimen := range k.legacy.specimens.Values() {
			trials.Go(func() {
				plaintext, err := path.OpenLegacy(ctx, specimen)
				clear(plaintext)
				note(legacySlots(specimen), 0, err)
			})
		}
	}
	trials.Wait()
	slices.SortFunc(stranded, func(a, b StrandedKey) int { return cmp.Compare(a.Key, b.Key) })
	return stranded
}

// leaving returns the readers of previous that the candidate lacks, or no
// longer offers legacy data.
func (r *Reload) leaving(previous *setup) readpath.Path {
	var leaving readpath.Path
	for _, m := range previous.members {
		if next, kept := r.candidate.memberOf(m.backend); !kept || (m.Legacy && !next.Legacy) {
			leaving = append(leaving, m.reader())
		}
	}
	return leaving
}

// headerGroup is the headers whose slots are under the same keys.
type headerGroup struct {
	specimen *envelope.Header
	size     int
}

func groupByKeys(headers []string) map[string]headerGroup {
	groups := map[string]headerGroup{}
	for _, raw := range headers {
		header := parsed(raw)
		var keys []string
		for _, slot := range header.Slots {
			keys = append(keys, fmt.Sprintf("%q", identityOf(slot)))
		}
		slices.Sort(keys)
		id := fmt.Sprint(keys)
		groups[id] = headerGroup{header, groups[id].size + 1}
	}
	return groups
}

// dropStranded drops the KEKs that no backend holds any more, and what failed
// through backends that have left. k.mu is held.
func (r *Reload) dropStranded(previous *setup) {
	k, leaving := r.keyring, r.leaving(previous)
	if len(leaving) == 0 {
		return
	}
	path := r.candidate.readPath()
	for _, raw := range k.cache.headers() {
		header := parsed(raw)
		if len(path.Holders(header)) == 0 {
			// Its header stays known, in case the backend is put back.
			k.cache.update(raw, k.cache.close)
		} else if r.strands(header.Slots) {
			// A namesake holds it. Reopening lists it as unreadable while its lease runs.
			k.cache.update(raw, func(e *entry) bool {
				e.reopenAt = time.Time{}
				return true
			})
		}
	}
	k.failures.clear(func(listed *unreadableKey) bool {
		return listed.slots[0].Type == legacyType || len(leaving.Holders(&envelope.Header{Slots: listed.slots})) > 0
	})
	for _, specimen := range k.legacy.specimens.Values() {
		if r.strands(legacySlots(specimen)) {
			k.legacy.specimens.Remove(specimen.KeyID)
		}
	}
	for _, s := range r.Stranded {
		r.candidate.Observer.KeysEndangered(Stranded, max(s.KEKs, 1))
		k.Log.Error(
			"the new configuration did not open a known key; if data is still under it, add it back as decryptOnly",
			"key", s.Key, "keks", s.KEKs, "error", s.Cause)
	}
}

func (r *Reload) strands(slots []envelope.Slot) bool {
	name := keyName(slots)
	return slices.ContainsFunc(r.Stranded, func(s StrandedKey) bool { return s.Key == name })
}
