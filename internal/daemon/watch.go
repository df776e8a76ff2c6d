package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/policy"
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
		_ = r.reloadChanged(ctx, file) // The gateway logs the outcome.
	}
}

// reloadChanged reloads the file if it still has that hash, and seems whole.
func (r *reloader) reloadChanged(ctx context.Context, hash string) error {
	return r.reloadIf(ctx, false, func(current, next *config.Loaded) error {
		if next.Hash != hash {
			return errChangedAgain
		}
		// A file that is cut short may lack this key, and its whole must still be seen.
		next.ReloadOnChange = true
		return checkNotCutShort(current.Config, next.Config)
	})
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

// checkNotCutShort refuses a file that is valid, and whose list of backends ends early, at the cost of a writer.
func checkNotCutShort(current, next gateway.Config) error {
	sameName := func(a, b policy.Member) bool { return a.Name == b.Name }
	for _, ring := range current.Keyrings {
		i := slices.IndexFunc(next.Keyrings, func(k gateway.Keyring) bool { return k.Listen == ring.Listen })
		if i < 0 {
			continue
		}
		kept := min(len(next.Keyrings[i].Backends), len(ring.Backends))
		if !slices.EqualFunc(ring.Backends[:kept], next.Keyrings[i].Backends, sameName) {
			continue
		}
		for _, b := range ring.Backends[kept:] {
			if !b.DecryptOnly {
				return fmt.Errorf("the file ends before backend %s, which still writes, so it may be cut short; "+
					`if that backend is meant to go, run "kms-gatewayctl reload"`, b.Name)
			}
		}
	}
	return nil
}
