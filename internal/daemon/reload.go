package daemon

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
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
	// tried is the latest file that was not taken. The next try shares its backends, which
	// so remember a credential that must not be offered again.
	tried *config.Loaded
	// lingering holds the former configs whose backends are yet to be closed.
	lingering []*config.Loaded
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
			if err := r.reload(ctx, false); errors.Is(err, errNoFile) {
				r.log.Warn("ignoring SIGHUP: " + err.Error())
			}
		}
	}
}

func (r *reloader) reload(ctx context.Context, dryRun bool) error {
	return r.reloadIf(ctx, dryRun, func(_, _ *config.Loaded) error { return nil })
}

// reloadIf reloads unless check refuses what the file holds.
func (r *reloader) reloadIf(ctx context.Context, dryRun bool, check func(current, next *config.Loaded) error) error {
	if !r.flags.Reloadable() {
		return errNoFile
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var next *config.Loaded
	err := r.gateway.Reload(ctx, func() (_ gateway.Config, err error) {
		next, err = r.flags.Load(r.current, r.tried)
		if err != nil {
			return gateway.Config{}, err
		}
		return next.Config, check(r.current, next)
	}, dryRun)
	if !dryRun {
		r.refused = err != nil
	}
	if next == nil {
		return err
	}
	r.tried.CloseExcept(r.current, next)
	r.tried = next
	if err == nil && !dryRun {
		r.closeLater(r.current, next)
		r.current, r.tried = next, nil
		logWarnings(r.log, next.Config)
	}
	return err
}

// closeLater closes the backends that a reload has removed. r.mu is held.
func (r *reloader) closeLater(former, next *config.Loaded) {
	r.lingering = append(r.lingering, former)
	time.AfterFunc(linger, func() {
		former.CloseExcept(next)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.lingering = slices.DeleteFunc(r.lingering, func(l *config.Loaded) bool { return l == former })
	})
}
