package gateway

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
)

// gauges are read from the keyrings' reports at each collection.
type gauges struct {
	started, reloadRefused metric.Float64ObservableGauge

	phase, ready, locked, key, slots, wanted, lease, cached, unreadable, directory metric.Float64ObservableGauge

	up, breaker, hasSlot, expiry, tokenEnding metric.Float64ObservableGauge
}

func (g *Gateway) observeState(meter metric.Meter) error {
	var all []metric.Observable
	var errs []error
	gauge := func(name, help string) metric.Float64ObservableGauge {
		made, err := meter.Float64ObservableGauge("kms_gateway_"+name, metric.WithDescription(help))
		all, errs = append(all, made), append(errs, err)
		return made
	}
	state := gauges{
		started:       gauge("start_time_seconds", "When the gateway started, with its version as a label."),
		reloadRefused: gauge("last_reload_refused", "1 if the latest reload was refused."),
		phase:         gauge("keyring_phase", "1 for the phase that the keyring is in, and 0 for the others."),
		directory:     gauge("directory_usable", "1 if stateDir or keyCacheDir can be used."),
		unreadable:    gauge("unreadable_keys", "Keys under which well-formed data has failed to open."),
		ready:         gauge("keyring_ready", "1 if the keyring can serve."),
		locked:        gauge("keyring_locked", "1 if a denial or an unusable key has locked the keyring."),
		key:           gauge("key_info", "1, with the current key_id as a label."),
		slots:         gauge("key_slots", "Slots on the current KEK."),
		wanted:        gauge("key_slots_wanted", "Writing backends, each of which should have a slot."),
		lease: gauge("lease_remaining_seconds",
			"How long the current KEK serves if no backend opens it again."),
		cached:  gauge("cached_keys", "KEKs in the cache."),
		up:      gauge("backend_up", "1 if the latest probe passed."),
		breaker: gauge("backend_breaker_state", "0 closed, 1 half-open, 2 open."),
		hasSlot: gauge("backend_has_slot", "1 if the backend has a slot on the current KEK."),
		expiry:  gauge("credential_expiry_timestamp_seconds", "When the credentials in use expire."),
		tokenEnding: gauge("token_ending",
			"1 if a token that the gateway cannot renew is near its end, or past it."),
	}
	started, version := float64(time.Now().UnixMilli())/1000, attribute.String("version", buildinfo.Version())
	_, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		o.ObserveFloat64(state.started, started, metric.WithAttributes(version))
		o.ObserveFloat64(state.reloadRefused, oneIf(g.lastReload.Load().err != nil))
		for _, e := range g.endpoints {
			in, ring := e.active.Load(), attribute.String("keyring", e.listen)
			state.observe(o, ring, in.ring.Report())
			state.observeTokens(o, ring, in.cfg.Backends)
		}
		return nil
	}, all...)
	return errors.Join(append(errs, err)...)
}

func (g *gauges) observe(o metric.Observer, ring attribute.KeyValue, r keyring.Report) {
	labels := metric.WithAttributes(ring)
	o.ObserveFloat64(g.ready, oneIf(r.Err == nil), labels)
	o.ObserveFloat64(g.locked, oneIf(r.Phase == keyring.Locked), labels)
	for _, phase := range keyring.Phases() {
		withPhase := metric.WithAttributes(ring, attribute.String("phase", string(phase)))
		o.ObserveFloat64(g.phase, oneIf(r.Phase == phase), withPhase)
	}
	o.ObserveFloat64(g.unreadable, float64(len(r.Unreadable)), labels)
	o.ObserveFloat64(g.cached, float64(r.CachedKeys), labels)
	for _, d := range r.Directories {
		withDirectory := metric.WithAttributes(ring, attribute.String("directory", d.Setting))
		o.ObserveFloat64(g.directory, oneIf(d.Problem == nil), withDirectory)
	}
	if r.KeyID != "" {
		o.ObserveFloat64(g.key, 1, metric.WithAttributes(ring, attribute.String("key_id", r.KeyID)))
	}
	if !r.Direct {
		o.ObserveFloat64(g.slots, float64(r.Slots), labels)
		o.ObserveFloat64(g.wanted, float64(r.WantSlots), labels)
	}
	if r.Slots > 0 {
		o.ObserveFloat64(g.lease, r.LeaseLeft.Seconds(), labels)
	}
	for _, b := range r.Backends {
		name := attribute.String("backend", b.Name)
		if b.Probed && !r.Direct {
			o.ObserveFloat64(g.hasSlot, oneIf(b.HasSlot), metric.WithAttributes(ring, name))
		}
		for _, l := range b.Locations {
			labels := metric.WithAttributes(ring, name, attribute.String("location", l.Info.Location))
			state := slices.Index([]string{"closed", "half-open", "open"}, l.Breaker)
			o.ObserveFloat64(g.breaker, float64(state), labels)
			if b.Probed {
				o.ObserveFloat64(g.up, oneIf(l.Err == nil), labels)
			}
			if expiry := l.Info.CredentialExpiry; !expiry.IsZero() {
				o.ObserveFloat64(g.expiry, float64(expiry.Unix()), labels)
			}
		}
	}
}

func (g *gauges) observeTokens(o metric.Observer, ring attribute.KeyValue, all []Backend) {
	for _, b := range all {
		if holder, ok := b.Backend.(backends.TokenHolder); ok {
			labels := metric.WithAttributes(ring, attribute.String("backend", b.Name))
			o.ObserveFloat64(g.tokenEnding, oneIf(holder.TokenIsEnding()), labels)
		}
	}
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
