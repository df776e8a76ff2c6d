// Package gateway serves the Kubernetes KMS API, v2 and v1beta1, on Unix
// sockets, along with health checks and metrics over HTTP.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/flood"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const instrumentation = "kms-gateway"

// ErrAccessDenied is in the chain of the error with which Run ends after a
// confirmed denial. So is the [*backends.Error] that describes it.
var ErrAccessDenied = errors.New("access denied")

// ErrKeysLost is in the chain of the error with which Run ends if the Config
// cannot open what this node last wrote.
var ErrKeysLost = keyring.ErrKeysLost

// Gateway serves one Config at a time.
type Gateway struct {
	opts      Options
	log       *slog.Logger
	tracer    trace.Tracer
	metrics   *metrics
	cfg       atomic.Pointer[Config]
	endpoints []*endpoint
	budget    flood.Budget
	// changed is raised whenever a keyring has made a decision.
	changed   pause.Signal
	reloading sync.Mutex
	// refusal is the alarm for the latest reload, or nil if that was taken.
	refusal atomic.Pointer[adminpb.Alarm]
}

// New checks cfg and returns a gateway that has opened nothing yet.
func New(cfg Config, opts Options) (*Gateway, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	cfg = cfg.withDefaults()
	opts.ProbeAPIVersion = cmp.Or(opts.ProbeAPIVersion, "v1")
	log := cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	tracer := cmp.Or[trace.TracerProvider](opts.TracerProvider, tracenoop.NewTracerProvider()).Tracer(instrumentation)
	meter := cmp.Or[metric.MeterProvider](opts.MeterProvider, metricnoop.NewMeterProvider()).Meter(instrumentation)
	instruments, err := newMetrics(meter)
	if err != nil {
		return nil, err
	}
	g := &Gateway{opts: opts, log: log, tracer: tracer, metrics: instruments, changed: pause.NewSignal()}
	g.cfg.Store(&cfg)
	for _, k := range cfg.Keyrings {
		g.endpoints = append(g.endpoints, g.newEndpoint(k))
	}
	return g, g.observeState(meter)
}

// Run serves until ctx is done, drains, and returns nil. It also ends, with an
// error, if a socket cannot be served, the keys are lost or a denial calls for an
// exit. It may be called once.
func (g *Gateway) Run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	// Keyrings outlive ctx so that they can serve the calls that are draining.
	life, endLife := context.WithCancel(context.WithoutCancel(ctx))
	defer endLife()

	listeners := make([]net.Listener, len(g.endpoints))
	for i, e := range g.endpoints {
		var err error
		listeners[i], err = e.open(life, &background)
		if err != nil {
			return err
		}
		defer listeners[i].Close()
	}
	failed := make(chan error, 2*len(g.endpoints))
	var draining sync.WaitGroup
	defer draining.Wait()
	for i, e := range g.endpoints {
		background.Go(func() {
			if err := e.ring.Run(life); err != nil {
				failed <- err
			}
		})
		background.Go(func() { e.warnAhead(life) })
		server := e.newServer()
		defer draining.Go(func() { drain(server) })
		background.Go(func() { failed <- fmt.Errorf("serve %s: %w", e.listen, server.Serve(listeners[i])) })
		e.log.Info("listening")
	}
	background.Go(func() { g.announce(life) })
	background.Go(func() { g.serveHTTP(life) })

	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case <-g.changed:
			if err := g.denial(); err != nil {
				return err
			}
		}
	}
}

func (g *Gateway) announce(ctx context.Context) {
	for _, e := range g.endpoints {
		e.ring.Await(ctx)
	}
	if g.opts.OnReady != nil && ctx.Err() == nil {
		g.opts.OnReady()
	}
}

// denial returns the reason to exit, if there is one. While any keyring is
// unlocked there is none, since an exit would take that one down too.
func (g *Gateway) denial() error {
	var exit error
	for _, e := range g.endpoints {
		locked, denied := e.ring.Denial(g.cfg.Load().AccessDeniedGrace)
		if !locked {
			return nil
		}
		exit = cmp.Or(exit, denied)
	}
	if exit == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrAccessDenied, backends.AsError(exit))
}
