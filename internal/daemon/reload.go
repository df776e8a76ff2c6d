package daemon

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
)

// linger lets calls that began before a reload finish on the backends it removed.
const linger = 30 * time.Second

var errNoFile = errors.New("without --config there is nothing to reload")

// reloader reads the config file again, on SIGHUP or for the admin service.
type reloader struct {
	gateway *gateway.Gateway
	flags   *config.Flags
	log     *slog.Logger

	mu      sync.Mutex
	current *config.Loaded
	// refused is the outcome of the latest reload.
	refused bool
}

func (r *reloader) run(ctx context.Context, hangups <-chan os.Signal) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-hangups:
			// The gateway logs every other outcome.
			if _, err := r.reload(ctx, false); errors.Is(err, errNoFile) {
				r.log.Warn("ignoring SIGHUP: " + err.Error())
			}
		}
	}
}

func (r *reloader) reload(ctx context.Context, dryRun bool) ([]gateway.StrandedKey, error) {
	return r.reloadIf(ctx, dryRun, func(_, _ *config.Loaded) error { return nil })
}

// reloadIf reloads unless check refuses what the file holds.
func (r *reloader) reloadIf(
	ctx context.Context, dryRun bool, check func(current, next *config.Loaded) error,
) ([]gateway.StrandedKey, error) {
	if !r.flags.Reloadable() {
		return nil, errNoFile
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var next *config.Loaded
	stranded, err := r.gateway.Reload(ctx, func() (_ gateway.Config, err error) {
		next, err = r.flags.Load(r.current)
		if err != nil {
			return gateway.Config{}, err
		}
		return next.Config, check(r.current, next)
	}, dryRun)
	if !dryRun {
		r.refused = err != nil
	}
	switch old := r.current; {
	case err == nil && !dryRun:
		r.current = next
		logWarnings(r.log, next.Config)
		time.AfterFunc(linger, func() { old.CloseExcept(next) })
	case next != nil:
		next.CloseExcept(old)
	}
	return stranded, err
}
