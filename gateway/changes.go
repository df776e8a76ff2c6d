package gateway

import (
	"context"
	"log/slog"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/backendkey"
	"github.com/kmsgateway/kms-gateway/policy"
)

// change is one thing that a reload does to a backend.
type change struct {
	what    string
	backend policy.Member
}

// changesOf compares two lists of backends. One with a new key counts as removed and added.
func changesOf(before, after []policy.Member) (changes []change) {
	find := func(among []policy.Member, b policy.Member) int {
		return slices.IndexFunc(among, func(other policy.Member) bool {
			return b.Name == other.Name && backendkey.Same(b.Backend, other.Backend)
		})
	}
	for _, old := range before {
		if find(after, old) < 0 {
			changes = append(changes, change{"removed", old})
		}
	}
	for _, b := range after {
		i := find(before, b)
		switch {
		case i < 0:
			changes = append(changes, change{"added", b})
		case before[i].Retired != b.Retired:
			changes = append(changes, change{"retired changed", b})
		case before[i].DecryptOnly != b.DecryptOnly:
			changes = append(changes, change{"decryptOnly changed", b})
		case before[i].SettingsID != b.SettingsID, before[i].OnAccessDenied != b.OnAccessDenied,
			before[i].Legacy != b.Legacy:
			changes = append(changes, change{"settings changed", b})
		}
	}
	return changes
}

// logChanges says who can read the data from now on.
func (e *endpoint) logChanges(next Keyring) {
	running := e.active.Load().cfg
	for _, c := range changesOf(running.Backends, next.Backends) {
		info := c.backend.Backend.Info()
		level, message := slog.LevelInfo, "the reload changes a backend"
		if info.WrapOnly && c.what != "removed" {
			level, message = slog.LevelWarn, "the reload gives an escrow key access to all that is written from now on"
		}
		e.log.Log(context.Background(), level, message, "change", c.what,
			"backend", c.backend.Name, "type", info.Type, "key", info.Key, "decryptOnly", c.backend.DecryptOnly)
	}
	if running.Format != next.Format || running.Generation != next.Generation {
		e.log.Info("the reload changes what is written", "format", next.Format, "generation", next.Generation)
	}
}
