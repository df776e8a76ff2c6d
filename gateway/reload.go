package gateway

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
)

// Reload calls load and serves its Config without dropping a call. If the Config is faulty,
// changes what only a restart can, strands data or cannot serve, the old one goes on
// and the error says why. A dry run changes nothing.
//
// A Backend value that is in both Configs keeps its health and its slot.
// Those that are not may still finish calls for a few seconds.
func (g *Gateway) Reload(ctx context.Context, load func() (Config, error), dryRun bool) error {
	g.reloading.Lock()
	defer g.reloading.Unlock()
	// A caller who leaves must not turn a good file into a refused one.
	ctx = context.WithoutCancel(ctx)
	err := g.reload(ctx, load, dryRun)
	switch {
	case dryRun:
		return err
	case err != nil:
		g.refusal.Store(keyring.ConfigRefused.With(
			fmt.Sprintf("the config file is refused, and the former one goes on: %v; mend the file, and reload", err)))
		g.metrics.countReloads(ctx, resultRefused, 1)
		g.log.Error("reload refused; the old configuration goes on", "error", err)
	default:
		g.refusal.Store(nil)
		g.metrics.countReloads(ctx, resultOK, 1)
		g.log.Info("reloaded")
	}
	return err
}

// reload tries the new config on every keyring, and then changes all or none.
func (g *Gateway) reload(ctx context.Context, load func() (Config, error), dryRun bool) error {
	cfg, err := load()
	if err != nil {
		return err
	}
	if err := cfg.Validate(); err != nil {
		return err
	}
	cfg = cfg.withDefaults()
	ordered, err := g.sameSockets(cfg)
	if err != nil {
		return err
	}

	var instances []*instance
	var prepared []*keyring.Reload
	for i, e := range g.endpoints {
		in := g.newInstance(ordered[i])
		r, err := e.ring.Prepare(ctx, in.keyringConfig(&cfg))
		if err != nil {
			return fmt.Errorf("keyring %s: %w", e.listen, err)
		}
		instances, prepared = append(instances, in), append(prepared, r)
	}
	if dryRun {
		return nil
	}
	for i, e := range g.endpoints {
		e.logChanges(instances[i].cfg)
		prepared[i].Commit()
		e.active.Store(instances[i])
	}
	g.cfg.Store(&cfg)
	for _, r := range prepared {
		r.Await(ctx)
	}
	return nil
}

// sameSockets returns cfg's keyrings in the order of g's endpoints, or says
// what in cfg needs a restart.
func (g *Gateway) sameSockets(cfg Config) ([]Keyring, error) {
	const cure = "; restart the gateway to change that"
	if cfg.HealthAddress != g.cfg.Load().HealthAddress {
		return nil, errors.New("healthAddress differs" + cure)
	}
	if cfg.StateDir != g.cfg.Load().StateDir || cfg.KeyCacheDir != g.cfg.Load().KeyCacheDir {
		return nil, errors.New("stateDir or keyCacheDir differs" + cure)
	}
	var ordered []Keyring
	for _, e := range g.endpoints {
		i := slices.IndexFunc(cfg.Keyrings, func(k Keyring) bool { return k.Listen == e.listen })
		switch old := e.active.Load().cfg; {
		case i < 0 || len(cfg.Keyrings) != len(g.endpoints):
			return nil, errors.New("the set of sockets differs" + cure)
		case !reflect.DeepEqual(cfg.Keyrings[i].Socket, old.Socket):
			return nil, errors.New("the mode, group or allowed uids of " + e.listen + " differ" + cure)
		case cfg.Keyrings[i].StatusVersion != old.StatusVersion:
			return nil, errors.New("statusVersion differs, which a running API server refuses; " +
				"restart the gateway and then the API server to change it")
		}
		ordered = append(ordered, cfg.Keyrings[i])
	}
	return ordered, nil
}
