package gateway

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

const resultOK, resultRefused = "ok", "refused"

// metrics holds the counters and histograms. Instruments bear their whole
// Prometheus names and no unit, so that no translation can rename them.
type metrics struct {
	requests, attempts metric.Float64Histogram

	probes, shortWrites, slotsLost, keysEndangered, reloads metric.Int64Counter

	aep aepMetrics
}

func newMetrics(meter metric.Meter) (*metrics, error) {
	var errs []error
	counter := func(name, help string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithDescription(help))
		errs = append(errs, err)
		return c
	}
	histogram := func(name, help string, bounds ...float64) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name,
			metric.WithDescription(help), metric.WithExplicitBucketBoundaries(bounds...))
		errs = append(errs, err)
		return h
	}
	seconds := []float64{
		10e-6, 25e-6, 50e-6, 100e-6, 250e-6, 500e-6, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2, 3, 5,
	}
	m := &metrics{
		requests: histogram("kms_gateway_request_duration_seconds", "Encrypt and Decrypt calls.", seconds...),
		attempts: histogram("kms_gateway_backend_attempt_duration_seconds",
			"Single calls to a backend.", seconds[4:]...),
		probes: counter("kms_gateway_probes_total", "Finished probes."),
		shortWrites: counter("kms_gateway_short_writes_total",
			"Encrypt calls answered under a KEK that lacks a writing backend's slot."),
		slotsLost: counter("kms_gateway_slots_lost_total",
			"Times that a working backend could no longer open its slot of the current KEK."),
		keysEndangered: counter("kms_gateway_keys_endangered_total",
			"Known KEKs that were dropped, or that no backend recognises any more."),
		reloads: counter("kms_gateway_reloads_total", "Reloads of the configuration."),
		aep: aepMetrics{
			operations: counter("aws_encryption_provider_kms_operations_total",
				"Calls and probes, as aws-encryption-provider counts them."),
			latency: histogram("aws_encryption_provider_kms_operation_latency_ms", "Their latency in milliseconds.",
				2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384),
		},
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	// Counters that alerts watch start at zero, or their first rise is unseen.
	m.countReloads(context.Background(), resultOK, 0)
	m.countReloads(context.Background(), resultRefused, 0)
	return m, nil
}

func (m *metrics) countReloads(ctx context.Context, result string, n int64) {
	m.reloads.Add(ctx, n, metric.WithAttributes(attribute.String("result", result)))
}

// keyringMetrics records one keyring's events. The labels of a successful call
// are built once.
type keyringMetrics struct {
	*metrics
	keyring  attribute.KeyValue
	ok       [methods][]metric.RecordOption
	aepStats *aepKeyring
}

func (m *metrics) forKeyring(cfg Keyring, probeAPI string) *keyringMetrics {
	k := &keyringMetrics{
		metrics: m, keyring: attribute.String("keyring", cfg.Listen), aepStats: m.aep.forKeyring(cfg, probeAPI),
	}
	for op := range methods {
		k.ok[op] = k.requestLabels(op, resultOK)
	}
	k.add(context.Background(), k.shortWrites, 0)
	for _, cause := range keyring.Dangers() {
		k.KeysEndangered(cause, 0)
	}
	for _, b := range cfg.Backends {
		k.add(context.Background(), k.slotsLost, 0, attribute.String("backend", b.Name))
	}
	return k
}

func (k *keyringMetrics) add(ctx context.Context, to metric.Int64Counter, n int, labels ...attribute.KeyValue) {
	to.Add(ctx, int64(n), metric.WithAttributes(append(labels, k.keyring)...))
}

func (k *keyringMetrics) requestLabels(m method, result string) []metric.RecordOption {
	return []metric.RecordOption{metric.WithAttributes(k.keyring,
		attribute.String("api", m.api()), attribute.String("operation", m.operation()),
		attribute.String("result", result))}
}

func (k *keyringMetrics) request(ctx context.Context, m method, took time.Duration, result string, err error) {
	labels := k.ok[m]
	if err != nil {
		labels = k.requestLabels(m, result)
	}
	k.requests.Record(ctx, took.Seconds(), labels...)
	k.aepStats.request(ctx, m, took, err)
}

// Attempt implements keyring.Observer.
func (k *keyringMetrics) Attempt(ctx context.Context, backend string, a breaker.Attempt) {
	k.attempts.Record(ctx, a.Duration.Seconds(), metric.WithAttributes(k.keyring,
		attribute.String("backend", backend), attribute.String("location", a.Location),
		attribute.String("operation", a.Operation), attribute.Bool("probe", a.Probe),
		attribute.String("result", breaker.Result(a.Err))))
	if a.Probe {
		k.aepStats.probe(ctx, backend, a)
	}
}

// Probe implements keyring.Observer.
func (k *keyringMetrics) Probe(backend, location string, err error) {
	k.add(context.Background(), k.probes, 1, attribute.String("backend", backend),
		attribute.String("location", location), attribute.String("result", breaker.Result(err)))
}

// SlotLost implements keyring.Observer.
func (k *keyringMetrics) SlotLost(backend string) {
	k.add(context.Background(), k.slotsLost, 1, attribute.String("backend", backend))
}

// KeysEndangered implements keyring.Observer.
func (k *keyringMetrics) KeysEndangered(cause keyring.Danger, keks int) {
	k.add(context.Background(), k.keysEndangered, keks, attribute.String("cause", string(cause)))
}
