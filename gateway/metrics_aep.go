package gateway

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// aepMetrics keeps dashboards that were built for aws-encryption-provider working.
type aepMetrics struct {
	operations metric.Int64Counter
	latency    metric.Float64Histogram
}

// aepKeyring is nil, and records nothing, unless the first backend can write the direct format.
type aepKeyring struct {
	aepMetrics
	backend, key, probeAPI string
	ok                     [methods]aepLabels
}

type aepLabels struct {
	add    []metric.AddOption
	record []metric.RecordOption
}

func (m aepMetrics) forKeyring(cfg Keyring, probeAPI string) *aepKeyring {
	first := cfg.Backends[0]
	if _, ok := first.Backend.(backends.DirectWriter); !ok {
		return nil
	}
	k := &aepKeyring{aepMetrics: m, backend: first.Name, key: first.Backend.Info().Key, probeAPI: probeAPI}
	for op := range methods {
		k.ok[op] = k.labels(op.operation(), op.api(), nil)
	}
	return k
}

func (k *aepKeyring) labels(operation, api string, err error) aepLabels {
	status := "failure"
	switch {
	case err == nil:
		status = "success"
	case backends.AsError(err).Throttled:
		status = "failure-throttle"
	case backends.AsError(err).Code == "InvalidCiphertextException":
		status = "failure-corruption"
	}
	set := metric.WithAttributes(attribute.String("key_arn", k.key), attribute.String("status", status),
		attribute.String("operation", operation), attribute.String("version", api))
	return aepLabels{[]metric.AddOption{set}, []metric.RecordOption{set}}
}

func (k *aepKeyring) request(ctx context.Context, m method, took time.Duration, err error) {
	switch {
	case k == nil:
	case err == nil:
		k.record(ctx, took, k.ok[m])
	default:
		k.record(ctx, took, k.labels(m.operation(), m.api(), err))
	}
}

func (k *aepKeyring) probe(ctx context.Context, backend string, a breaker.Attempt) {
	if k == nil || backend != k.backend {
		return
	}
	operation := "decrypt"
	if a.Operation == "wrap" {
		operation = "encrypt"
	}
	k.record(ctx, a.Duration, k.labels(operation, k.probeAPI, a.Err))
}

func (k *aepKeyring) record(ctx context.Context, took time.Duration, labels aepLabels) {
	k.operations.Add(ctx, 1, labels.add...)
	k.latency.Record(ctx, float64(took)/float64(time.Millisecond), labels.record...)
}
