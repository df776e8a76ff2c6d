// Package telemetry sets up the daemon's logs, metrics and traces.
package telemetry

import (
	"context"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/attribute"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/exemplar"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
)

// flushLimit is all that a dead or slow collector can add to a shutdown.
const flushLimit = 250 * time.Millisecond

// Telemetry holds the providers that a gateway reports to.
type Telemetry struct {
	Meters *sdkmetric.MeterProvider
	// Tracers is nil unless traces are exported.
	Tracers trace.TracerProvider
	// Metrics serves the Prometheus text format.
	Metrics http.Handler

	flushes []func(context.Context) error
}

// New reads the OTEL_* variables. Faults in them are logged and turn that
// export off, since telemetry must never keep the gateway from serving.
func New(ctx context.Context, log *slog.Logger) (*Telemetry, error) {
	routeSDKLogs(log)
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	scrape, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo(),
		otelprometheus.WithoutTargetInfo())
	if err != nil {
		return nil, err
	}
	t := &Telemetry{Metrics: promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 8})}
	self := describeSelf(ctx, log)
	meterOptions := []sdkmetric.Option{
		sdkmetric.WithResource(self), sdkmetric.WithReader(scrape),
		// The config bounds every label. The SDK's own limit would drop the series of later keyrings.
		sdkmetric.WithCardinalityLimit(0),
	}

	spellOutTargets()
	if exporter, err := spanExporter(ctx); err != nil {
		log.Error("traces are not exported", "error", err)
	} else if exporter != nil {
		processor, exemplars := filterProbes(sdktrace.NewBatchSpanProcessor(exporter), log)
		if os.Getenv("OTEL_METRICS_EXEMPLAR_FILTER") == "" {
			meterOptions = append(meterOptions, sdkmetric.WithExemplarFilter(exemplars))
		}
		tracers := sdktrace.NewTracerProvider(sdktrace.WithResource(self), sdktrace.WithSpanProcessor(processor))
		t.Tracers, t.flushes = tracers, append(t.flushes, tracers.Shutdown)
	}
	if t.Tracers == nil {
		meterOptions = append(meterOptions, sdkmetric.WithExemplarFilter(exemplar.AlwaysOffFilter))
	}
	if exporter, err := metricExporter(ctx); err != nil {
		log.Error("metrics are not exported by OTLP", "error", err)
	} else if exporter != nil {
		meterOptions = append(meterOptions, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(exporter)))
	}
	t.Meters = sdkmetric.NewMeterProvider(meterOptions...)
	t.flushes = append(t.flushes, t.Meters.Shutdown)
	return t, nil
}

// filterProbes puts a probeFilter before next, unless all probes are asked for.
func filterProbes(next sdktrace.SpanProcessor, log *slog.Logger) (sdktrace.SpanProcessor, exemplar.Filter) {
	all, err := exportsAllProbes(os.Getenv(probesVariable))
	if err != nil {
		log.Error("only the probes that fail are exported", "error", err)
	}
	if all {
		return next, exemplar.TraceBasedFilter
	}
	filter := newProbeFilter(next)
	return filter, filter.exported
}

func describeSelf(ctx context.Context, log *slog.Logger) *resource.Resource {
	node := os.Getenv("NODE_NAME")
	if node == "" {
		node, _ = os.Hostname()
	}
	self, err := resource.New(ctx, resource.WithAttributes(
		attribute.String("service.name", "kms-gateway"),
		attribute.String("service.version", buildinfo.Version()),
		attribute.String("service.instance.id", node),
	), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		log.Warn("part of OTEL_RESOURCE_ATTRIBUTES is ignored", "error", err)
	}
	return self
}

// Shutdown exports what is pending, and abandons it if the collector is slow.
func (t *Telemetry) Shutdown(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, flushLimit)
	defer cancel()
	var wg sync.WaitGroup
	for _, flush := range t.flushes {
		wg.Go(func() { _ = flush(ctx) }) // The process is ending either way.
	}
	// An export that is already under way does not heed ctx.
	go func() {
		wg.Wait()
		cancel()
	}()
	<-ctx.Done()
}
