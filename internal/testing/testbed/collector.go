package testbed

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	collectmetrics "go.opentelemetry.io/proto/otlp/collector/metrics/v1"
	collecttraces "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	metricspb "go.opentelemetry.io/proto/otlp/metrics/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
)

// Collector receives OTLP on loopback.
type Collector struct {
	grpc, http string
	traces     received[*collecttraces.ExportTraceServiceRequest]
	metrics    received[*collectmetrics.ExportMetricsServiceRequest]
}

// received is the requests of one signal.
type received[Request proto.Message] struct {
	mu       sync.Mutex
	requests []Request
}

func (r *received[Request]) add(request Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.requests = append(r.requests, request)
}

func (r *received[Request]) all() []Request {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.requests)
}

func (r *received[Request]) ServeHTTP(w http.ResponseWriter, post *http.Request) {
	var none Request
	request, _ := none.ProtoReflect().New().Interface().(Request)
	body, err := io.ReadAll(post.Body)
	if err != nil || proto.Unmarshal(body, request) != nil {
		http.Error(w, "this is not OTLP", http.StatusBadRequest)
		return
	}
	r.add(request)
}

type traceService struct {
	collecttraces.UnimplementedTraceServiceServer
	*Collector
}

func (s traceService) Export(
	_ context.Context, request *collecttraces.ExportTraceServiceRequest,
) (*collecttraces.ExportTraceServiceResponse, error) {
	s.traces.add(request)
	return &collecttraces.ExportTraceServiceResponse{}, nil
}

type metricsService struct {
	collectmetrics.UnimplementedMetricsServiceServer
	*Collector
}

func (s metricsService) Export(
	_ context.Context, request *collectmetrics.ExportMetricsServiceRequest,
) (*collectmetrics.ExportMetricsServiceResponse, error) {
	s.metrics.add(request)
	return &collectmetrics.ExportMetricsServiceResponse{}, nil
}

// StartCollector receives traces and metrics over gRPC and HTTP.
func StartCollector(t testing.TB) *Collector {
	t.Helper()
	c := new(Collector)
	routes := http.NewServeMux()
	routes.Handle("POST /v1/traces", &c.traces)
	routes.Handle("POST /v1/metrics", &c.metrics)
	web := httptest.NewServer(routes)
	t.Cleanup(web.Close)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	server := grpc.NewServer()
	collecttraces.RegisterTraceServiceServer(server, traceService{Collector: c})
	collectmetrics.RegisterMetricsServiceServer(server, metricsService{Collector: c})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	c.grpc, c.http = listener.Addr().String(), web.Listener.Addr().String()
	return c
}

// Env makes a gateway export here, promptly, by "grpc" or "http/protobuf".
func (c *Collector) Env(protocol string) []string {
	address := c.http
	if protocol == "grpc" {
		address = c.grpc
	}
	return []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + address, "OTEL_EXPORTER_OTLP_PROTOCOL=" + protocol,
		"OTEL_BSP_SCHEDULE_DELAY=100", "OTEL_METRIC_EXPORT_INTERVAL=500",
	}
}

// Spans returns all spans so far, earliest first.
func (c *Collector) Spans() (spans []*tracepb.Span) {
	for _, batch := range c.traces.all() {
		for _, resource := range batch.GetResourceSpans() {
			for _, scope := range resource.GetScopeSpans() {
				spans = append(spans, scope.GetSpans()...)
			}
		}
	}
	slices.SortFunc(spans, func(a, b *tracepb.Span) int {
		return cmp.Compare(a.GetStartTimeUnixNano(), b.GetStartTimeUnixNano())
	})
	return spans
}

// Trace returns the spans of the trace of the call with that uid, earliest first.
func (c *Collector) Trace(uid string) []*tracepb.Span {
	spans := c.Spans()
	i := slices.IndexFunc(spans, func(s *tracepb.Span) bool { return Attributes(s.GetAttributes())["kms.uid"] == uid })
	if i < 0 {
		return nil
	}
	id := spans[i].GetTraceId()
	return slices.DeleteFunc(spans, func(s *tracepb.Span) bool { return !bytes.Equal(s.GetTraceId(), id) })
}

// Attributes returns attributes as text. The gateway's are strings and booleans.
func Attributes(pairs []*commonpb.KeyValue) map[string]string {
	all := map[string]string{}
	for _, pair := range pairs {
		all[pair.GetKey()] = pair.GetValue().GetStringValue()
		if flag, ok := pair.GetValue().GetValue().(*commonpb.AnyValue_BoolValue); ok {
			all[pair.GetKey()] = strconv.FormatBool(flag.BoolValue)
		}
	}
	return all
}

// Metrics returns the metrics of the latest export.
func (c *Collector) Metrics() (metrics []*metricspb.Metric) {
	exports := c.metrics.all()
	if len(exports) == 0 {
		return nil
	}
	for _, resource := range exports[len(exports)-1].GetResourceMetrics() {
		for _, scope := range resource.GetScopeMetrics() {
			metrics = append(metrics, scope.GetMetrics()...)
		}
	}
	return metrics
}

// Dump returns all that was received, as text.
func (c *Collector) Dump() string {
	var all strings.Builder
	for _, batch := range c.traces.all() {
		all.WriteString(prototext.Format(batch))
	}
	for _, batch := range c.metrics.all() {
		all.WriteString(prototext.Format(batch))
	}
	return all.String()
}
