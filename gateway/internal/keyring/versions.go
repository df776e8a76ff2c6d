package keyring

import (
	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// VersionWarnings calls no backend, but reads every known header.
func (k *Keyring) VersionWarnings() (warnings []string) {
	s := k.snapshot.Load()
	for _, m := range s.members {
		versioned, ok := m.Backend.(backends.Versioned)
		if !ok || s.kek == nil {
			continue
		}
		held := func(header *envelope.Header) (keys []backends.Key) {
			for _, slot := range header.Slots {
				if m.reader().Holds(slot) {
					keys = append(keys, slot.Key)
				}
			}
			return keys
		}
		var known []backends.Key
		for _, raw := range k.cache.headers() {
			if k.cache.update(raw, func(e *entry) bool { return e.secret != nil }) {
				known = append(known, held(parsed(raw))...)
			}
		}
		if warning := versioned.WarnOfVersions(held(s.kek.header), known); warning != "" {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}
