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
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
)

// gauges are read from the keyrings' reports at each collection.
type gauges struct {
	started, reloadRefused, kekCreated, nextTurn metric.Float64ObservableGauge

	phase, ready, locked, key, slots, wanted, lease, cached, unreadable, directory metric.Float64ObservableGauge

	alarm, holder, up, failing, breaker, hasSlot, expiry, tokenEnding metric.Float64ObservableGauge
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
		unreadable:    gauge("unreadable_keys", "Keys under which data has failed to open."),
		alarm:         gauge("alarm", "1 while the keyring has a fault of this kind, which needs an operator."),
		holder:        gauge("key_holder_info", "1 for each key that gets a slot of, or encrypts, what is written."),
		ready:         gauge("keyring_ready", "1 if the keyring can serve."),
		locked:        gauge("keyring_locked", "1 if a denial or an unusable key has locked the keyring."),
		key:           gauge("key_info", "1, with the current key_id as a label."),
		slots:         gauge("key_slots", "Slots on the current KEK."),
		wanted:        gauge("key_slots_wanted", "Writing backends, each of which should have a slot."),
		lease: gauge("lease_remaining_seconds",
			"How long the current KEK serves if no backend opens it again."),
		kekCreated: gauge("kek_created_timestamp_seconds", "When the current KEK was made."),
		nextTurn:   gauge("next_turn_timestamp_seconds", "When the current KEK's rotationPeriod ends."),
		cached:     gauge("cached_keys", "KEKs in the cache."),
		up:         gauge("backend_up", "1 if the latest probe passed."),
		failing:    gauge("backend_failing", "1 while the backend fails, with the reason as a label."),
		breaker:    gauge("backend_breaker_state", "0 closed, 1 half-open, 2 open."),
		hasSlot:    gauge("backend_has_slot", "1 if the backend has a slot on the current KEK."),
		expiry:     gauge("credential_expiry_timestamp_seconds", "When the credentials in use expire."),
		tokenEnding: gauge("token_ending",
			"1 if a token that the gateway cannot renew is near its end, or past it."),
	}
	started, version := float64(time.Now().UnixMilli())/1000, attribute.String("version", buildinfo.Version())
	_, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		o.ObserveFloat64(state.started, started, metric.WithAttributes(version))
		o.ObserveFloat64(state.reloadRefused, oneIf(g.refusal.Load() != nil))
		for _, e := range g.endpoints {
			state.observe(o, e)
		}
		return nil
	}, all...)
	return errors.Join(append(errs, err)...)
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

func (g *gauges) observe(o metric.Observer, e *endpoint) {
	set := func(gauge metric.Float64ObservableGauge, value float64, labels ...attribute.KeyValue) {
		o.ObserveFloat64(gauge, value, metric.WithAttributes(append(labels, attribute.String("keyring", e.listen))...))
	}
	for _, b := range e.active.Load().cfg.Backends {
		if holder, ok := b.Backend.(backends.TokenHolder); ok {
			set(g.tokenEnding, oneIf(holder.TokenIsEnding()), attribute.String("backend", b.Name))
		}
	}
	r := e.report()
	set(g.ready, oneIf(r.Error == nil))
	set(g.locked, oneIf(r.GetLocked()))
	for _, phase := range keyring.Phases() {
		set(g.phase, oneIf(r.GetPhase() == string(phase)), attribute.String("phase", string(phase)))
	}
	for _, kind := range keyring.Alarms() {
		raised := slices.ContainsFunc(r.GetAlarms(), func(a *adminpb.Alarm) bool { return a.GetKind() == string(kind) })
		set(g.alarm, oneIf(raised), attribute.String("kind", string(kind)))
	}
	set(g.unreadable, float64(len(r.GetUnreadable())))
	set(g.cached, float64(r.GetCachedKeys()))
	for _, d := range r.GetDirectories() {
		set(g.directory, oneIf(d.Problem == nil), attribute.String("directory", d.GetSetting()))
	}
	if r.GetKeyId() != "" {
		set(g.key, 1, attribute.String("key_id", r.GetKeyId()))
	}
	envelope := r.GetConfiguredSlots() > 0
	if envelope {
		set(g.slots, float64(r.GetSlots()))
		set(g.wanted, float64(r.GetConfiguredSlots()))
	}
	if r.GetSlots() > 0 {
		set(g.lease, r.GetLeaseLeft().AsDuration().Seconds())
	}
	if created := r.GetKekCreated(); created != nil {
		set(g.kekCreated, float64(created.GetSeconds()))
	}
	if turn := r.GetNextTurn(); turn != nil {
		set(g.nextTurn, float64(turn.GetSeconds()))
	}
	for _, b := range r.GetBackends() {
		name, location := attribute.String("backend", b.GetName()), attribute.String("location", b.GetLocation())
		probed := b.GetHealth() != adminpb.NotProbed
		if !b.GetDecryptOnly() {
			set(g.holder, 1, name, attribute.String("type", b.GetType()), attribute.String("key", b.GetKey()))
		}
		if probed && envelope {
			set(g.hasSlot, oneIf(b.GetHasSlot()), name)
		}
		if probed {
			set(g.up, oneIf(b.Problem == nil), name, location)
		}
		if b.GetReason() != "" {
			set(g.failing, 1, name, location, attribute.String("reason", b.GetReason()))
		}
		set(g.breaker, float64(slices.Index([]string{"closed", "half-open", "open"}, b.GetBreaker())), name, location)
		if expiry := b.GetCredentialExpiry(); expiry != nil {
			set(g.expiry, float64(expiry.GetSeconds()), name, location)
		}
	}
}
