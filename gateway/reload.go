package gateway

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
)

// StrandedKey is a key that a keyring has opened data under, and that a new
// Config leaves with no backend.
type StrandedKey struct {
	// Listen is the keyring's socket.
	Listen string
	Key    string
	// KEKs counts the known ones under it. It is 0 for data that is no envelope.
	KEKs  int
	Cause string
	// Unproven says that a backend may hold the key, but did not answer.
	Unproven bool
}

// reloadRequest goes to the goroutine that applies one reload at a time.
type reloadRequest struct {
	load   func() (Config, error)
	dryRun bool
	done   chan reloadOutcome
}

type reloadOutcome struct {
	stranded []StrandedKey
	err      error
}

// Reload calls load and serves its Config without dropping a call, and returns the keys that this
// strands. If the Config is faulty, changes what only a restart can, cannot read the running
// keyrings' data or cannot serve, the old one goes on and the error says why. A dry run changes nothing.
//
// A Backend value that is in both Configs keeps its health and its slot.
// Those that are not may still finish calls for a few seconds.
func (g *Gateway) Reload(ctx context.Context, load func() (Config, error), dryRun bool) ([]StrandedKey, error) {
	request := reloadRequest{load: load, dryRun: dryRun, done: make(chan reloadOutcome, 1)}
	select {
	case g.reloads <- request:
		outcome := <-request.done
		return outcome.stranded, outcome.err
	case <-g.stopped:
		return nil, errors.New("the gateway has stopped")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (g *Gateway) serveReloads(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case request := <-g.reloads:
			var outcome reloadOutcome
			outcome.stranded, outcome.err = g.reload(ctx, request)
			if !request.dryRun {
				g.recordReload(ctx, outcome)
			}
			request.done <- outcome
		}
	}
}

func (g *Gateway) recordReload(ctx context.Context, outcome reloadOutcome) {
	g.lastReload.Store(&outcome)
	g.metrics.reloaded(ctx, outcome.err)
	if outcome.err != nil {
		g.log.Error("reload refused; the old configuration goes on", "error", outcome.err)
	} else {
		g.log.Info("reloaded")
	}
}

// reload tries the new config on every keyring, and then changes all or none.
func (g *Gateway) reload(ctx context.Context, request reloadRequest) ([]StrandedKey, error) {
	cfg, err := request.load()
	if err != nil {
		return nil, err
	}
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	cfg = cfg.withDefaults()
	ordered, err := g.sameSockets(cfg)
	if err != nil {
		return nil, err
	}

	var instances []*instance
	var prepared []*keyring.Reload
	var stranded []StrandedKey
	abandon := func() {
		for _, r := range prepared {
			r.Abandon()
		}
	}
	for i, e := range g.endpoints {
		in := g.newInstance(ordered[i], e.active.Load().ring)
		r, err := in.ring.Prepare(ctx, in.keyringConfig())
		if err != nil {
			abandon()
			return nil, fmt.Errorf("keyring %s: %w", e.listen, err)
		}
		instances, prepared = append(instances, in), append(prepared, r)
		for _, s := range r.Stranded {
			stranded = append(stranded, StrandedKey{e.listen, s.Key, s.KEKs, s.Cause, s.Unproven})
		}
	}
	if request.dryRun {
		abandon()
		return stranded, nil
	}
	for i, e := range g.endpoints {
		e.logChanges(instances[i].cfg)
		prepared[i].Commit()
		e.active.Store(instances[i])
	}
	g.cfg.Store(&cfg)
	return stranded, nil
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
