//go:build e2e

package vault_test

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/kmsgateway/kms-gateway/backends/vault"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// embedded is a gateway in this process. It exits at the first confirmed denial, which fails the test.
type embedded struct {
	*testbed.Client
	t       *testing.T
	logFile string
	metrics *metric.ManualReader
}

func embed(t *testing.T, cfg vault.Config) embedded {
	socket, logFile, metrics := testbed.SocketPath(t), file(t, ""), metric.NewManualReader()
	log, err := os.OpenFile(logFile, os.O_WRONLY, 0)
	testbed.Must(t, err)
	g, err := gateway.New(gateway.Config{Keyrings: []gateway.Keyring{{
		Listen: socket, Terms: policy.Terms{Settings: policy.Settings{ProbeInterval: time.Second}},
		Backends: []policy.Member{{Name: "only", Backend: open(t, cfg)}},
	}}}, gateway.Options{
		Logger:        slog.New(slog.NewJSONHandler(log, nil)),
		MeterProvider: metric.NewMeterProvider(metric.WithReader(metrics)),
	})
	testbed.Must(t, err)
	ended := make(chan error)
	go func() { ended <- g.Run(t.Context()) }()
	t.Cleanup(func() { testbed.Must(t, errors.Join(<-ended, log.Close())) })
	e := embedded{Client: testbed.Dial(t, socket), t: t, logFile: logFile, metrics: metrics}
	testbed.Eventually(t, "the gateway serves", func() error { return e.RoundTrip(t.Context()) })
	return e
}

func (e embedded) awaitLog(words string) {
	e.t.Helper()
	testbed.Eventually(e.t, "the log", func() error { return testbed.Mentions(read(e.t, e.logFile), words) })
}

func (e embedded) awaitGauge(name string, want float64) {
	e.t.Helper()
	testbed.Eventually(e.t, name, func() error {
		var all metricdata.ResourceMetrics
		testbed.Must(e.t, e.metrics.Collect(e.t.Context(), &all))
		for _, m := range all.ScopeMetrics[0].Metrics {
			gauge, ok := m.Data.(metricdata.Gauge[float64])
			if ok && m.Name == name && gauge.DataPoints[0].Value == want {
				return nil
			}
		}
		return fmt.Errorf("it is not %v", want)
	})
}

func TestAGatewayWarnsOfATokensEndAndOutlivesIt(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	path := v.Provision("k")
	token := read(t, path)
	g := embed(t, vault.Config{Address: v.URL, Key: "k", TokenFile: path})
	g.awaitGauge("kms_gateway_token_ending", 0)

	// Each token is created with Vault's default life of 32 days.
	replaceWith := func(left string) {
		next := v.Token("k")
		v.Write("auth/token/renew", params{"token": next, "increment": left})
		rewrite(t, path, next)
	}
	replaceWith("72h")
	g.awaitGauge("kms_gateway_token_ending", 1)
	g.awaitLog("the token of backend only is running out")

	replaceWith("6s")
	g.awaitLog("the token expired at")
	testbed.Must(t, g.RoundTrip(t.Context()))
	rewrite(t, path, token)
	g.awaitGauge("kms_gateway_token_ending", 0)
	g.awaitGauge("kms_gateway_backend_up", 1)
}

func TestAGatewayWarnsOfVersionsThatItsKeysNeed(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	g := embed(t, vault.Config{Address: v.URL, Key: "k", TokenFile: v.Provision("k")})
	v.RotateKey("k")
	g.awaitLog("vault:k is at version 2, but a min_decryption_version above 1 would strand")
	v.RotateKey("k")
	g.awaitLog("vault:k is at version 3, but a min_decryption_version above 1 would strand")
	if n := strings.Count(read(t, g.logFile), "would strand"); n != 2 {
		t.Errorf("%d warnings, want one for each rotation", n)
	}
}
