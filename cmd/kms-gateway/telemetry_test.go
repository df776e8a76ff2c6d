package main_test

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/otlptranslator"
	metricspb "go.opentelemetry.io/proto/otlp/metrics/v1"
	"google.golang.org/grpc/metadata"
	kmsv2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const localKey = "dGhpcnR5LXR3byBieXRlcyBvZiBhIGxvY2FsIGtleSE="

// watched is an envelope keyring on AWS and a local key that reports to a collector.
type watched struct {
	*cloud
	collector *testbed.Collector
	ring      testbed.Keyring
	keyFile   string
}

func newWatched(t *testing.T) *watched {
	t.Helper()
	w := &watched{
		cloud:     newCloud(t),
		collector: testbed.StartCollector(t),
		keyFile:   testbed.WriteFile(t, "key", []byte(localKey)),
	}
	w.ring = testbed.Ring(
		testbed.Backend{Name: "primary", AWS: testbed.AWSBackend{Key: w.key.ARN}},
		testbed.Backend{Name: "standby", Local: testbed.LocalBackend{KeyFile: w.keyFile}})
	return w
}

func (w *watched) start(env []string, flags ...string) (*testbed.Gateway, *testbed.Client) {
	w.t.Helper()
	socket := testbed.SocketPath(w.t)
	config := testbed.WriteFile(w.t, "config", testbed.NewNode(w.t, socket, nil).Config(w.ring))
	g := testbed.StartHealthy(w.t, testbed.Options{
		NoListen: true,
		Env:      append(w.Env(), env...),
		Args:     append(flags, "--config="+config),
	})
	testbed.Eventually(w.t, "a slot for AWS", func() error {
		return g.Answers("/healthz?verbose", http.StatusOK, "key_id slots2")
	})
	return g, testbed.Dial(w.t, socket)
}

// foreign returns a request for data of another node, which no cache holds.
func (w *watched) foreign(uid string) *kmsv2.DecryptRequest {
	w.t.Helper()
	g, client := w.start(nil)
	defer g.Stop()
	sealed, err := client.Encrypt(w.t.Context(), []byte(seed))
	testbed.Must(w.t, err)
	return &kmsv2.DecryptRequest{
		Uid:         uid,
		Ciphertext:  sealed.GetCiphertext(),
		KeyId:       sealed.GetKeyId(),
		Annotations: sealed.GetAnnotations(),
	}
}

// traceShows waits for a call's trace to hold each of the words.
func (w *watched) traceShows(uid string, words ...string) {
	w.t.Helper()
	testbed.Eventually(w.t, "the trace of "+uid, func() error {
		var text strings.Builder
		for _, span := range w.collector.Trace(uid) {
			fmt.Fprintf(
				&text,
				"%x %s %v\n",
				span.GetTraceId(),
				span.GetName(),
				testbed.Attributes(span.GetAttributes()),
			)
			for _, event := range span.GetEvents() {
				fmt.Fprintln(&text, event.GetName(), testbed.Attributes(event.GetAttributes()))
			}
		}
		return testbed.Mentions(text.String(), words...)
	})
}

// It is not parallel: on a busy core the standby answers first, and the primary is not asked again.
func TestTracesAndMetricsByOTLP(t *testing.T) {
	for _, protocol := range []string{"grpc", "http/protobuf"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			w := newWatched(t)
			expired, failover := w.foreign("expired"), w.foreign("failover")
			g, client := w.start(w.collector.Env(protocol))

			w.ExpireCredentials()
			_, err := client.V2.Decrypt(t.Context(), expired)
			testbed.Must(t, err)
			w.traceShows("expired", "v2.KeyManagementService/Decrypt", "kms.cache.hit:false", "backend.unwrap",
				"kms.backend:primary", "kms.breaker:closed", "credentials.refresh", "kms.request_id:")

			const traceID = "4bf92f3577b34da6a3ce929d0e0e4736"
			expired.Uid = "hit"
			_, err = client.V2.Decrypt(
				metadata.AppendToOutgoingContext(t.Context(), "traceparent", "00-"+traceID+"-00f067aa0ba902b7-01"),
				expired)
			testbed.Must(t, err)
			w.traceShows("hit", traceID, "kms.cache.hit:true")

			w.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
			_, err = client.V2.Decrypt(t.Context(), failover)
			testbed.Must(t, err)
			w.traceShows("failover", "failover map", "kms.backend:standby", "error.type:outage")

			_, err = client.V2.Encrypt(t.Context(), &kmsv2.EncryptRequest{Uid: "write", Plaintext: []byte(seed)})
			testbed.Must(t, err)
			w.traceShows("write", "v2.KeyManagementService/Encrypt", "kms.key_id:slots2-")
			testbed.Eventually(t, "the same names both ways", func() error {
				return sameNames(g.Metrics(), w.collector.Metrics())
			})
		})
	}
}

// sameNames translates names as Prometheus's OTLP receiver does.
func sameNames(scraped testbed.Metrics, pushed []*metricspb.Metric) error {
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(scraped)), func(name string) bool {
		return strings.HasPrefix(name, "go_") || strings.HasPrefix(name, "process_")
	})
	typeOf := func(m *metricspb.Metric) otlptranslator.MetricType {
		switch {
		case m.GetSum() != nil:
			return otlptranslator.MetricTypeMonotonicCounter
		case m.GetHistogram() != nil:
			return otlptranslator.MetricTypeHistogram
		}
		return otlptranslator.MetricTypeGauge
	}
	for _, strategy := range []otlptranslator.TranslationStrategyOption{
		otlptranslator.UnderscoreEscapingWithSuffixes, otlptranslator.NoTranslation,
	} {
		namer := otlptranslator.NewMetricNamer("", strategy)
		var got []string
		for _, m := range pushed {
			name, err := namer.Build(otlptranslator.Metric{Name: m.GetName(), Unit: m.GetUnit(), Type: typeOf(m)})
			if err != nil {
				return err
			}
			got = append(got, name)
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			return fmt.Errorf("pushed %v, scraped %v", got, want)
		}
	}
	manual, err := os.ReadFile("../../docs/reference/telemetry.md")
	return errors.Join(err, testbed.Mentions(string(manual), want...))
}

func TestPendingTelemetryIsFlushedOnExit77(t *testing.T) {
	c, collector := newCloud(t), testbed.StartCollector(t)
	c.Deny(fakeaws.NodeRole, fakeaws.Encrypt)
	options := c.options("--access-denied-grace=0")
	options.Env = slices.Concat(options.Env, collector.Env("http/protobuf"), []string{
		"OTEL_BSP_SCHEDULE_DELAY=600000", "OTEL_METRIC_EXPORT_INTERVAL=600000",
	})
	testbed.StartGateway(t, options).WantExit(77)
	testbed.Eventually(t, "the last export", func() error {
		return testbed.Mentions(collector.Dump(), "backend.probe", "AccessDeniedException",
			"kms_gateway_keyring_locked")
	})
}

// Exports are given ten minutes here, so a call or an exit that waited for one
// would outlast the test's patience.
func TestAStuckCollectorHoldsNothingUp(t *testing.T) {
	t.Parallel()
	for _, protocol := range []string{"grpc", "http/protobuf"} {
		var arrived atomic.Bool
		stuck := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			arrived.Store(true)
			<-r.Context().Done()
		}))
		stuck.Config.Protocols = new(http.Protocols)
		stuck.Config.Protocols.SetHTTP1(true)
		stuck.Config.Protocols.SetUnencryptedHTTP2(true)
		stuck.Start()
		t.Cleanup(stuck.Close)
		g, client := newWatched(t).start([]string{
			"OTEL_EXPORTER_OTLP_ENDPOINT=" + stuck.URL, "OTEL_EXPORTER_OTLP_PROTOCOL=" + protocol,
			"OTEL_BSP_MAX_QUEUE_SIZE=8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1", "OTEL_METRIC_EXPORT_INTERVAL=10",
			"OTEL_EXPORTER_OTLP_TIMEOUT=600000", "OTEL_BSP_EXPORT_TIMEOUT=600000", "OTEL_METRIC_EXPORT_TIMEOUT=600000",
		})
		testbed.Eventually(t, "an export", func() error {
			if !arrived.Load() {
				return errors.New("none yet")
			}
			return nil
		})
		for range 50 {
			testbed.Must(t, client.RoundTrip(t.Context()))
		}
		testbed.Must(t, g.Answers("/metrics", http.StatusOK, "kms_gateway_request_duration_seconds"))
		g.Stop()
	}
}

func TestAccessLog(t *testing.T) {
	t.Parallel()
	g, client := newWatched(t).start(nil, "--access-log")
	const uid = "a\n\"b"
	sealed, err := client.V2.Encrypt(t.Context(), &kmsv2.EncryptRequest{Uid: uid, Plaintext: []byte(seed)})
	testbed.Must(t, err)
	_, _ = client.DecryptV1(t.Context(), nil)
	g.Stop()

	type entry struct {
		Peer, API, Operation, UID, Result string
		KeyID                             string `json:"key_id"`
	}
	var got []entry
	for _, line := range g.Logs() {
		if line.Msg == "access" {
			got = append(got, entry{})
			testbed.Must(t, json.Unmarshal([]byte(line.Raw), &got[len(got)-1]))
		}
	}
	peer := fmt.Sprintf("uid=%d pid=%d", os.Geteuid(), os.Getpid())
	want := []entry{
		{peer, "v2", "encrypt", uid, "ok", sealed.GetKeyId()},
		{peer, "v1", "decrypt", "", "bad_request", ""},
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func TestNoSecretReachesAnyOutput(t *testing.T) {
	t.Parallel()
	const vaultToken, otlpToken = "hvs.a-token-for-vault", "a-token-for-the-collector"
	w := newWatched(t)
	// This Vault fails, and quotes the whole request back.
	vault := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		rw.WriteHeader(http.StatusInternalServerError)
		_ = json.NewEncoder(rw).Encode(map[string][]string{
			"errors": {r.Header.Get("X-Vault-Token") + " " + string(body)},
		})
	}))
	t.Cleanup(vault.Close)
	w.ring.Backends = append(w.ring.Backends, testbed.Backend{Name: "vault", Vault: testbed.VaultBackend{
		Address: vault.URL, Key: "k", TokenFile: testbed.WriteFile(t, "token", []byte(vaultToken))}})
	creds := w.IssueCredentials(fakeaws.NodeRole)
	g, client := w.start(slices.Concat(creds.Env(), w.collector.Env("grpc"),
		[]string{"OTEL_EXPORTER_OTLP_HEADERS=Bearer " + otlpToken}), "--debug",
		"--access-log")

	sealed, err := client.Encrypt(t.Context(), []byte(seed))
	testbed.Must(t, err)
	testbed.Must(t, client.RoundTrip(t.Context()))
	header, err := envelope.ParseHeader(sealed.GetAnnotations()[envelope.Annotation])
	testbed.Must(t, err)
	reader, err := local.New(local.Config{KeyFile: w.keyFile})
	testbed.Must(t, err)
	payload, err := reader.Unwrap(t.Context(), header.Slots[1].Wrapped)
	testbed.Must(t, err)

	var output strings.Builder
	encoded := base64.StdEncoding.EncodeToString([]byte(seed))
	for _, fault := range []fakeaws.Fault{
		{}, fakeaws.Malformed(`{"Plaintext":"` + encoded + `"`), fakeaws.Malformed(`{"Plaintext":"` + encoded + `!"}`),
		fakeaws.ErrorCode(http.StatusBadRequest, "InvalidSignatureException",
			"mismatch\nx-amz-security-token:"+creds.SessionToken),
	} {
		w.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fault)
		// Another key_id each time, or the first refusal would be remembered.
		_, err := client.V2.Decrypt(t.Context(), &kmsv2.DecryptRequest{
			Ciphertext: append([]byte("1"), header.Slots[0].Ciphertext...), KeyId: fmt.Sprint(output.Len()),
		})
		if err == nil {
			t.Fatal("a slot was replayed")
		}
		fmt.Fprintln(&output, err)
	}
	for _, path := range []string{"/metrics", "/healthz?verbose"} {
		_, body, err := testbed.Get(g.Health, path)
		testbed.Must(t, err)
		output.WriteString(body)
	}
	testbed.Eventually(t, "failed spans", func() error {
		return testbed.Mentions(w.collector.Dump(), "InvalidSignatureException", "malformed")
	})
	g.Stop()
	output.WriteString(g.Output() + w.collector.Dump())
	testbed.Must(t, testbed.Mentions(output.String(), `"level":"DEBUG"`, "backend vault", "OTEL_*"))

	rawKey, _ := base64.StdEncoding.DecodeString(localKey)
	for name, secret := range map[string][]byte{
		"plaintext":    []byte(seed),
		"local key":    rawKey,
		"slot content": payload.Plaintext,
		"KEK":          payload.Plaintext[len(payload.Plaintext)-32:],
		"AWS secret":   []byte(creds.SecretAccessKey),
		"AWS token":    []byte(creds.SessionToken),
		"Vault token":  []byte(vaultToken),
		"OTLP token":   []byte(otlpToken),
	} {
		for _, form := range []string{
			string(secret), hex.EncodeToString(secret), base64.RawStdEncoding.EncodeToString(secret),
			fmt.Sprintf("%d", secret),
		} {
			if strings.Contains(output.String(), form) {
				t.Errorf("the %s was leaked", name)
			}
		}
	}
}

func TestEachScrapeCountsEveryCall(t *testing.T) {
	t.Parallel()
	g, client := newWatched(t).start(nil)
	total := 0
	for _, calls := range []int{1, 127, 200} {
		for range calls {
			_, err := client.Encrypt(t.Context(), []byte(seed))
			testbed.Must(t, err)
		}
		total += calls
		if got := g.Metrics().Sum("kms_gateway_request_duration_seconds", "result=ok"); got != float64(total) {
			t.Fatalf("%v calls counted, want %d", got, total)
		}
	}
}
