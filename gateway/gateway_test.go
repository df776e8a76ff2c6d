package gateway_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/policy"
)

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// embed runs a gateway in this process, as a program that embeds one would.
func embed(t *testing.T, b backends.Backend) (v2.KeyManagementServiceClient, *logBuffer) {
	t.Helper()
	return embedWith(t, b, gateway.Options{})
}

func embedWith(t *testing.T, b backends.Backend, options gateway.Options) (v2.KeyManagementServiceClient, *logBuffer) {
	t.Helper()
	return embedIn(t, gateway.Config{}, b, options)
}

func embedIn(
	t *testing.T, cfg gateway.Config, b backends.Backend, options gateway.Options,
) (v2.KeyManagementServiceClient, *logBuffer) {
	t.Helper()
	listen, logs := "/tmp/kgw-"+rand.Text(), new(logBuffer)
	options.Logger = slog.New(slog.NewJSONHandler(logs, nil))
	cfg.Keyrings = []gateway.Keyring{{
		Listen: listen, Backends: []policy.Member{{Name: "only", Backend: b, Legacy: true}},
	}}
	g, err := gateway.New(cfg, options)
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- g.Run(t.Context()) }()
	conn, err := grpc.NewClient("unix://"+listen, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = conn.Close()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	return v2.NewKeyManagementServiceClient(conn), logs
}

func TestLimitsAreRefusedByName(t *testing.T) {
	t.Parallel()
	client, _ := embed(t, fakebackend.New(fakebackend.NewKey("k")))
	for _, c := range []struct {
		size int
		code codes.Code
		says string
	}{
		{0, codes.InvalidArgument, "1 to 4096"},
		{989, codes.OK, ""},
		{990, codes.InvalidArgument, "allows 1024"},
		{4097, codes.InvalidArgument, "1 to 4096"},
		{129 << 10, codes.ResourceExhausted, "131072"},
	} {
		_, err := client.Encrypt(t.Context(), &v2.EncryptRequest{Plaintext: make([]byte, c.size)})
		if s := status.Convert(err); s.Code() != c.code || !strings.Contains(s.Message(), c.says) {
			t.Errorf("%d bytes: %v", c.size, err)
		}
	}
}

type panicky struct{ *fakebackend.Backend }

func (panicky) UnwrapLegacy(context.Context, backends.Stored) ([]byte, error) { panic("top secret") }

func TestAPanicFailsOneCallAndLeaksNothing(t *testing.T) {
	t.Parallel()
	client, logs := embed(t, panicky{fakebackend.New(fakebackend.NewKey("k"))})
	_, err := client.Decrypt(t.Context(), &v2.DecryptRequest{Ciphertext: []byte("1x")})
	if status.Code(err) != codes.Internal || strings.Contains(err.Error()+logs.String(), "top secret") ||
		!strings.Contains(logs.String(), "UnwrapLegacy") {
		t.Fatalf("%v\n%s", err, logs)
	}
	if _, err := client.Encrypt(t.Context(), &v2.EncryptRequest{Plaintext: []byte("x")}); err != nil {
		t.Fatal(err)
	}
}

func TestRepeatedFailuresAreLoggedOnce(t *testing.T) {
	t.Parallel()
	client, logs := embed(t, fakebackend.New(fakebackend.NewKey("k")))
	for range 200 {
		_, err := client.Decrypt(t.Context(), &v2.DecryptRequest{Ciphertext: []byte("1x"), Uid: "the-uid"})
		if status.Code(err) != codes.InvalidArgument {
			t.Fatal(err)
		}
	}
	if n := strings.Count(logs.String(), `"uid":"the-uid"`); n < 1 || n > 5 {
		t.Fatalf("%d lines:\n%s", n, logs)
	}
}

func TestADefaultStateDirThatCannotBeWrittenIsSaidOnce(t *testing.T) {
	t.Parallel()
	// Not even root makes a folder under a file.
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	cfg := gateway.Config{StateDir: filepath.Join(file, "state"), StateDirIsDefault: true}
	client, logs := embedIn(t, cfg, fakebackend.New(fakebackend.NewKey("k")), gateway.Options{})
	for range 3 {
		if _, err := client.Encrypt(t.Context(), &v2.EncryptRequest{Plaintext: []byte("x")}); err != nil {
			t.Fatal(err)
		}
	}
	if text := logs.String(); strings.Count(text, "the default stateDir") != 1 || strings.Contains(text, "ERROR") {
		t.Errorf("want one warning and no error:\n%s", text)
	}
}
