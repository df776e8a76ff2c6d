package gateway

import (
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
)

// instance is an endpoint's keyring with what one configuration gives it. A
// reload replaces the instance and keeps the keyring.
type instance struct {
	cfg     Keyring
	metrics *keyringMetrics
	ring    *keyring.Keyring
}

func (g *Gateway) newEndpoint(cfg Keyring) *endpoint {
	e := &endpoint{gateway: g, listen: cfg.Listen, log: g.log.With("keyring", cfg.Listen), repeats: repeats.New(repeatInterval)}
	in := g.newInstance(cfg, nil)
	in.ring = keyring.New(in.keyringConfig(), keyring.Options{
		Log: e.log, Tracer: g.tracer, OnChange: g.changed.Raise,
		StateDir: g.cfg.Load().StateDir, KeyCacheDir: g.cfg.Load().KeyCacheDir, Socket: cfg.Listen,
	})
	e.active.Store(in)
	return e
}

func (g *Gateway) newInstance(cfg Keyring, ring *keyring.Keyring) *instance {
	return &instance{cfg: cfg, metrics: g.metrics.forKeyring(cfg, g.opts.ProbeAPIVersion), ring: ring}
}

func (in *instance) keyringConfig() keyring.Config {
	cfg := keyring.Config{
		Direct: in.cfg.Format == Direct, MinBackends: in.cfg.MinBackends, Lease: in.cfg.OutageLease,
		Generation: in.cfg.Generation, Settings: in.cfg.Policy, Observer: in.metrics,
	}
	for _, b := range in.cfg.Backends {
		cfg.Members = append(cfg.Members, keyring.Member{
			Name: b.Name, Backend: b.Backend, DecryptOnly: b.DecryptOnly, Legacy: b.Legacy, OnDenied: b.OnAccessDenied,
			SettingsID: b.SettingsID,
		})
	}
	return cfg
}
