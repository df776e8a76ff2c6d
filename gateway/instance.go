package gateway

import (
	"cmp"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// instance is the part of an endpoint that a reload replaces.
type instance struct {
	cfg     Keyring
	metrics *keyringMetrics
}

func (g *Gateway) newEndpoint(cfg Keyring) *endpoint {
	e := &endpoint{
		gateway: g, listen: cfg.Listen, log: g.log.With("keyring", cfg.Listen), repeats: repeats.New(repeatInterval),
	}
	whole, in := g.cfg.Load(), g.newInstance(cfg)
	e.ring = keyring.New(in.keyringConfig(whole), keyring.Options{
		Log: e.log, Tracer: g.tracer, OnChange: g.changed.Raise, IsTrial: kmsclient.IsTrial, Wait: e.wait,
		Socket:   cfg.Listen,
		StateDir: whole.StateDir, StateDirIsDefault: whole.StateDirIsDefault, KeyCacheDir: whole.KeyCacheDir,
	})
	e.active.Store(in)
	return e
}

func (g *Gateway) newInstance(cfg Keyring) *instance {
	return &instance{cfg: cfg, metrics: g.metrics.forKeyring(cfg, g.opts.ProbeAPIVersion)}
}

func (in *instance) keyringConfig(whole *Config) keyring.Config {
	cfg := keyring.Config{Terms: in.cfg.Terms, Hash: whole.Hash, Members: in.cfg.Backends, Observer: in.metrics}
	// Flags keep the ways of aws-encryption-provider, where each socket reads all that the role can.
	if whole.File != "" && len(whole.Keyrings) > 1 {
		cfg.NamedElsewhere = func(key string) string { return whole.namer(key, in.cfg.Listen) }
	}
	return cfg
}

// namer returns the socket of a keyring that names a key, other than that of except.
func (c *Config) namer(key, except string) string {
	for _, k := range c.Keyrings {
		for _, b := range k.Backends {
			if wide, ok := b.Backend.(backends.Wide); ok && k.Listen != except && wide.Names(key) {
				return k.Listen
			}
		}
	}
	return ""
}

// report adds what the endpoint and the process know to the keyring's report.
func (e *endpoint) report() *adminpb.GetStatusResponse {
	r := e.ring.Report()
	r.Version, r.ConfigFile = buildinfo.Version(), text.Printable(e.gateway.cfg.Load().File)
	r.Unlearned = r.GetUnlearned() && e.servers.anyIsConnected()
	r.Error = cmp.Or(e.unreachable.Load(), r.Error)
	if refusal := e.gateway.refusal.Load(); refusal != nil {
		r.Alarms = append(r.Alarms, refusal)
	}
	return r
}
