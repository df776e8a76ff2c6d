//go:build e2e

package e2e_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// TestDemo is "make demo", so it tells its story on standard output.
func TestDemo(t *testing.T) {
	t.Parallel()
	const name = "demo"
	fmt.Println("1. Start a stand-in for AWS KMS, the gateway with stateDir and keyCacheDir, etcd and kube-apiserver")
	aws, ring := startLoneAWS(t)
	ring.KeyCacheDir = testbed.TmpfsDir(t)
	collector := testbed.StartCollector(t)
	n := testbed.StartNode(t, append(aws.Env(), collector.Env("grpc")...), ring)
	keyID, store := n.AwaitSlots(1), startEtcd(t)
	api := startAPIServer(t, store, testbed.EncryptionConfig(t, "v2", n.Socket))
	fmt.Printf("   AWS, the only backend, has wrapped the gateway's key: key_id is %s.\n", keyID)
	printTrace(t, collector, "keyring.new_key", "primary")

	fmt.Printf("\n2. Store the Secret %q with the value %q\n", name, secretValue(name))
	testbed.Must(t, api.createSecret(name))
	raw := store.get(secretKey(name))
	if !bytes.HasPrefix(raw, testbed.StoredPrefix("v2")) || bytes.Contains(raw, []byte(secretValue(name))) {
		t.Fatalf("etcd holds %q, want only ciphertext", raw)
	}
	fmt.Printf("   etcd holds %d bytes at %s, and the value is not among them:\n\n", len(raw), secretKey(name))
	for line := range strings.Lines(hex.Dump(raw[:96])) {
		fmt.Print("   ", line)
	}

	fmt.Println("\n3. Take AWS away, then kill and restart both the gateway and the API server")
	aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
	api.Kill()
	n.Restart(ring)
	n.Await("is in the phase cached", inPhase(n, "cached"))
	testbed.Must(t, n.KeyID(is(keyID))())
	api.start()
	fmt.Printf("   The gateway found its key in keyCacheDir: key_id is still %s. The API server is ready.\n", keyID)

	fmt.Println("\n4. Read the Secret again, and store another")
	testbed.Must(t, api.readSecrets(name))
	testbed.Must(t, api.createSecret("during"))
	fmt.Printf("   It holds %q, and the new one is stored. AWS is still away.\n", secretValue(name))

	fmt.Println("\n5. Bring AWS back")
	aws.ClearFaults()
	n.Await("is in the phase serving", inPhase(n, "serving"))
	testbed.Must(t, n.KeyID(is(keyID))())
	testbed.Must(t, api.readSecrets(name, "during"))
	fmt.Print("   The gateway has noticed. key_id never changed, so nothing needs to be rewritten.\n\n")
}

// printTrace waits for a span whose name ends in suffix and whose trace has a
// successful call to a backend, and prints it with its descendants.
func printTrace(t *testing.T, collector *testbed.Collector, suffix, backend string) {
	t.Helper()
	testbed.Eventually(t, "a trace of "+suffix, func() error {
		spans := collector.Spans()
		for _, root := range spans {
			if strings.HasSuffix(root.GetName(), suffix) && slices.ContainsFunc(spans, func(s *tracepb.Span) bool {
				return bytes.Equal(s.GetTraceId(), root.GetTraceId()) &&
					testbed.Attributes(s.GetAttributes())["kms.backend"] == backend &&
					s.GetStatus().GetCode() != tracepb.Status_STATUS_CODE_ERROR
			}) {
				fmt.Println()
				printSpan(spans, root, "   ", "   ")
				return nil
			}
		}
		return fmt.Errorf("none of %d spans leads to %s", len(spans), backend)
	})
}

func printSpan(spans []*tracepb.Span, span *tracepb.Span, lead, indent string) {
	took := span.GetEndTimeUnixNano() - span.GetStartTimeUnixNano()
	line := fmt.Sprintf("%-46s %7.2f ms", lead+span.GetName(), float64(took)/float64(time.Millisecond))
	for _, key := range []string{"kms.cache.hit", "kms.backend", "kms.backend.type", "kms.breaker", "error.type"} {
		if value := testbed.Attributes(span.GetAttributes())[key]; value != "" {
			line += "  " + strings.TrimPrefix(key, "kms.") + "=" + value
		}
	}
	fmt.Println(line)
	children := slices.DeleteFunc(slices.Clone(spans), func(s *tracepb.Span) bool {
		return !bytes.Equal(s.GetParentSpanId(), span.GetSpanId())
	})
	for i, child := range children {
		if i < len(children)-1 {
			printSpan(spans, child, indent+"├─ ", indent+"│  ")
		} else {
			printSpan(spans, child, indent+"└─ ", indent+"   ")
		}
	}
}
