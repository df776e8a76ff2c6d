package testbed

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// The two metrics that aws-encryption-provider exports.
const (
	PeerOperations = "aws_encryption_provider_kms_operations_total"
	PeerLatency    = "aws_encryption_provider_kms_operation_latency_ms"
)

// Metrics is one scrape, by metric name.
type Metrics map[string]*dto.MetricFamily

// Metrics scrapes /metrics.
func (g *Gateway) Metrics() Metrics {
	g.t.Helper()
	status, body, err := Get(g.Health, "/metrics")
	if err != nil || status != http.StatusOK {
		g.t.Fatalf("/metrics gave %d: %v", status, err)
	}
	return ParseMetrics(g.t, body)
}

// ParseMetrics reads Prometheus' text format.
func ParseMetrics(t testing.TB, body string) Metrics {
	t.Helper()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(body))
	Must(t, err)
	return families
}

// Sum adds up the series that have all the labels, each given as name=value.
// A histogram counts its observations.
func (m Metrics) Sum(name string, labels ...string) float64 {
	var sum float64
	for _, series := range m[name].GetMetric() {
		have := Labels(series)
		missing := func(label string) bool { return !slices.Contains(have, label) }
		if !slices.ContainsFunc(labels, missing) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() +
				float64(series.GetHistogram().GetSampleCount())
		}
	}
	return sum
}

// Labels returns a series' labels as name=value.
func Labels(series *dto.Metric) []string {
	var labels []string
	for _, l := range series.GetLabel() {
		labels = append(labels, l.GetName()+"="+l.GetValue())
	}
	return labels
}

// Buckets returns the upper bounds of a histogram's series.
func Buckets(series *dto.Metric) []float64 {
	var bounds []float64
	for _, b := range series.GetHistogram().GetBucket() {
		bounds = append(bounds, b.GetUpperBound())
	}
	return bounds
}
