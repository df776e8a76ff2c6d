package telemetry

import (
	"context"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// export reports a probe that passes and a call, and returns the spans that arrive.
func export(t *testing.T, collector *testbed.Collector, env []string) (names []string) {
	t.Helper()
	for _, setting := range env {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	telemetry, err := New(t.Context(), slog.New(slog.DiscardHandler))
	testbed.Must(t, err)
	if telemetry.Tracers == nil {
		t.Fatal("traces are not exported")
	}
	for _, name := range []string{"backend.probe", "call"} {
		_, span := telemetry.Tracers.Tracer("").Start(t.Context(), name)
		span.End()
	}
	counter, err := telemetry.Meters.Meter("").Int64Counter("calls")
	testbed.Must(t, err)
	counter.Add(t.Context(), 1)

	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	for _, flush := range telemetry.flushes {
		testbed.Must(t, flush(ctx))
	}
	if len(collector.Metrics()) == 0 {
		t.Error("no metric arrived")
	}
	for _, span := range collector.Spans() {
		names = append(names, span.GetName())
	}
	return names
}

func TestTheProbesSetting(t *testing.T) {
	for value, want := range map[string][]string{
		"": {"call"}, "failed": {"call"}, "nonsense": {"call"}, "all": {"backend.probe", "call"},
	} {
		t.Run(value, func(t *testing.T) {
			collector := testbed.StartCollector(t)
			got := export(t, collector, append(collector.Env(overHTTP), probesVariable+"="+value))
			if !slices.Equal(got, want) {
				t.Errorf("exported %q, want %q", got, want)
			}
		})
	}
	if _, err := exportsAllProbes("nonsense"); err == nil || !strings.Contains(err.Error(), "failed or all") {
		t.Errorf("a bad value: %v", err)
	}
}

func TestGRPCTargetsReachTheCollector(t *testing.T) {
	const variable = "OTEL_EXPORTER_OTLP_ENDPOINT"
	for _, form := range []string{"http://127.0.0.1:", "127.0.0.1:", "dns:///127.0.0.1:"} {
		t.Run(form, func(t *testing.T) {
			collector := testbed.StartCollector(t)
			env := collector.Env(overGRPC)
			_, port, err := net.SplitHostPort(strings.TrimPrefix(env[0], variable+"=http://"))
			testbed.Must(t, err)
			t.Setenv(variable, form+port)
			// Checked first, because the SDK's fallback is not this test's collector.
			spellOutTargets()
			if got := os.Getenv(variable); !strings.Contains(got, "://") {
				t.Fatalf("the SDK cannot parse %q", got)
			}
			env[0] = variable + "=" + form + port
			if got := export(t, collector, append(env, "OTEL_EXPORTER_OTLP_INSECURE=true")); len(got) != 1 {
				t.Errorf("exported %q", got)
			}
		})
	}
}
