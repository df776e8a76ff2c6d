package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/backendkey"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	// The file is read by its path at each look, which follows a rename or a symlink.
	lookInterval = time.Second
	// quietTime is how long a changed file must stay the same.
	quietTime = 2 * time.Second
	// retryAfter follows a refusal, whose cause may be a backend that is down.
	retryAfter = time.Minute
)

var errChangedAgain = errors.New("the file changed while it was being read")

// changeWatch decides when a file is due. Its inputs are hashes of configs.
type changeWatch struct {
	seen string
	due  time.Time
}

// isDue reports whether to reload, given what the file holds now and what is in force.
func (w *changeWatch) isDue(now time.Time, file, inForce string) bool {
	if file != w.seen {
		w.seen, w.due = file, now.Add(quietTime)
	}
	if file == inForce || now.Before(w.due) {
		return false
	}
	w.due = now.Add(retryAfter)
	return true
}

// watch reloads a changed file, while the config in force has reloadOnChange.
func (r *reloader) watch(ctx context.Context) {
	var w changeWatch
	for pause.For(ctx, lookInterval) {
		inForce, watching := r.inForce()
		if !watching {
			continue
		}
		file := hashOf(r.flags.File())
		if !w.isDue(time.Now(), file, inForce) {
			continue
		}
		// The gateway logs the outcome.
		_, _ = r.reloadIf(ctx, false, func(current, next *config.Loaded) error {
			if next.Hash != file {
				return errChangedAgain
			}
			// A file that is cut short may lack this key, and its whole must still be seen.
			next.ReloadOnChange = true
			return checkWritersStay(current.Config, next.Config)
		})
	}
}

// inForce returns the hash of the config in force, and whether its file is watched.
// After a refusal, the hash is one that no file has: mending the file must clear that.
func (r *reloader) inForce() (hash string, watching bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.refused {
		return "", r.current.ReloadOnChange
	}
	return r.current.Hash, r.current.ReloadOnChange
}

// hashOf stands in the error for the hash of a file that is no config.
func hashOf(path string) string {
	file, err := config.ReadFile(path)
	if err != nil {
		return err.Error()
	}
	return file.Hash()
}

// checkWritersStay refuses what a file that is cut short, and still valid, would do.
func checkWritersStay(current, next gateway.Config) error {
	for _, ring := range current.Keyrings {
		i := slices.IndexFunc(next.Keyrings, func(k gateway.Keyring) bool { return k.Listen == ring.Listen })
		for _, b := range ring.Backends {
			// Keys of one name may be in several places, so a name or the settings must stay too.
			sameKey := func(other gateway.Backend) bool {
				named := backendkey.Same(b.Backend, other.Backend)
				return named && (other.Name == b.Name || other.SettingsID == b.SettingsID)
			}
			// An escrow key cannot be made decryptOnly first, so it needs the command too.
			if i >= 0 && !b.DecryptOnly && !slices.ContainsFunc(next.Keyrings[i].Backends, sameKey) {
				return fmt.Errorf("the file lacks backend %s, which still writes, so it may be cut short; "+
					`make that backend decryptOnly first, or run "kms-gatewayctl reload"`, b.Name)
			}
		}
	}
	return nil
}
