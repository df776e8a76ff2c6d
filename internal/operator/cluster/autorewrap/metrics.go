package autorewrap

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

// metrics shows the cluster as the leader last saw it. Other candidates show only that they do not lead.
type metrics struct {
	state atomic.Pointer[cluster.State]
	runs  *prometheus.CounterVec
}

func newMetrics() *metrics {
	m := &metrics{runs: prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "kms_gateway_rewrap_runs_total", Help: "Runs that have ended.",
	}, []string{"result"})}
	for _, state := range []cluster.RunState{cluster.Complete, cluster.Stopped, cluster.Failed} {
		m.runs.WithLabelValues(string(state))
	}
	return m
}

// Describe implements prometheus.Collector. The series come and go with the lead.
func (*metrics) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value float64) {
		desc := prometheus.NewDesc("kms_gateway_"+name, help, nil, nil)
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
	v := m.state.Load()
	gauge("rewrap_leader", "1 on the rewrapper that leads.", oneIf(v != nil))
	if v == nil {
		return
	}
	gauge("cluster_converged", "1 if the cluster is converged.", oneIf(v.Converged))
	gauge("cluster_nodes", "API servers that have a report.", float64(len(v.Nodes)))
	gauge("cluster_problems", "Reasons why the cluster is not converged.", float64(len(v.Problems)))
	if v.Rewrap == nil {
		return
	}
	var shown cluster.Run
	complete, latest := v.Rewrap.Complete, v.Rewrap.Latest
	if complete != nil {
		shown = *complete
		gauge("rewrap_last_complete_start_timestamp_seconds", "When the last complete run began.",
			float64(complete.Began.Unix()))
	}
	if latest != nil {
		shown = *latest
	}
	gauge("rewrap_due", "1 if no complete run began under the gateways' present keys.",
		oneIf(!v.IsCovered()))
	gauge("rewrap_running", "1 during a run.", oneIf(shown.State == cluster.Running))
	gauge("rewrap_objects_done", "Objects that the latest run has dealt with.", float64(shown.Done))
	gauge("rewrap_objects", "Objects that the latest run knows of.", float64(shown.Total))
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// serve answers /metrics on address, unless that is empty, until stop is called.
func (m *metrics) serve(ctx context.Context, address string) (stop func(), err error) {
	if address == "" {
		return func() {}, nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics-address: %w", err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(m, m.runs, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	paths := http.NewServeMux()
	paths.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: paths, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // It ends when it is closed.
	return func() { _ = server.Close() }, nil
}
