package plugin_test

import (
	"context"
	"errors"
	"net/http"
	"path"
	"reflect"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/kms/pkg/service"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/backendtest"
	"github.com/kmsgateway/kms-gateway/backends/plugin"
	"github.com/kmsgateway/kms-gateway/internal/testing/backendcall"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const plaintext = backendcall.Plaintext

func open(t *testing.T, cfg plugin.Config) backends.Backend {
	t.Helper()
	b, err := plugin.New(cfg)
	testbed.Must(t, err)
	t.Cleanup(func() { _ = b.Close() })
	return b
}

func TestConformance(t *testing.T) {
	t.Parallel()
	backendtest.Run(t, func(t *testing.T) backendtest.Subject {
		s, foreign := startServer(t), startServer(t)
		code := func(c codes.Code) func() func() {
			return s.failing(func(context.Context) error { return status.Error(c, "no") })
		}
		// The other trials reach the plugin with nothing in between.
		socket, front := s.socket, startProxy(t, s.socket)
		if path.Base(t.Name()) == string(backendtest.ErrorPage) {
			socket = front.socket
		}
		return backendtest.Subject{
			New: func() (backends.Backend, error) {
				return plugin.New(plugin.Config{Key: "k", Socket: "unix://" + socket})
			},
			NewForeign: func() (backends.Backend, error) {
				return plugin.New(plugin.Config{Key: "k", Socket: foreign.socket})
			},
			Rotate: s.rotate,
			Faults: map[backendtest.Fault]func() func(){
				backendtest.Outage:      code(codes.Unknown),
				backendtest.Throttled:   code(codes.ResourceExhausted),
				backendtest.Denied:      code(codes.PermissionDenied),
				backendtest.KeyUnusable: code(codes.FailedPrecondition),
				backendtest.ErrorPage:   func() func() { return front.block(http.StatusForbidden) },
				backendtest.Hang: s.failing(func(ctx context.Context) error {
					<-ctx.Done()
					return status.FromContextError(ctx.Err()).Err()
				}),
			},
			Impossible: map[backendtest.Fault]string{
				backendtest.ReadOnly: "the KMS API cannot say that a key which does not encrypt still decrypts",
			},
		}
	})
}

func TestLegacyDataPassesThroughUnchanged(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	old, err := s.Encrypt(t.Context(), "", []byte(plaintext))
	testbed.Must(t, err)
	s.rotate()
	reader := open(t, plugin.Config{Key: "k", Socket: s.socket}).(backends.LegacyReader)
	stored := backends.Stored{Ciphertext: old.Ciphertext, KeyID: old.KeyID, Annotations: old.Annotations}

	// One stray failure must not pass for damaged data.
	s.failing(func(context.Context) error { s.change(func() { s.fault = nil }); return errors.New("a hiccup") })()
	if got, err := reader.UnwrapLegacy(t.Context(), stored); err != nil || string(got) != plaintext {
		t.Fatalf("got %q, %v", got, err)
	}
	stored.V1 = true
	_, err = reader.UnwrapLegacy(t.Context(), stored)
	backendcall.WantKind(t, err, backends.BadRequest, "does not serve this version")
}

func TestAPluginThatRestartsIsFoundAgain(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	b := open(t, plugin.Config{Key: "k", Socket: s.socket})
	wrapped, err := b.Wrap(t.Context(), []byte(plaintext))
	testbed.Must(t, err)
	s.grpc.Close()
	_, err = b.Unwrap(t.Context(), wrapped)
	backendcall.WantKind(t, err, backends.Outage, s.socket, "check the path")
	s.listen()
	testbed.Eventually(t, "it opens the data", func() error { _, err := b.Unwrap(t.Context(), wrapped); return err })
}

func TestRepliesThatMustNotBeStored(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	b := open(t, plugin.Config{Key: "k", Socket: s.socket})
	for want, reply := range map[string]*service.EncryptResponse{
		"lacks a ciphertext": {KeyID: "1"},
		"or a key_id":        {Ciphertext: []byte("x")},
		"too large": {
			KeyID:       "1",
			Ciphertext:  []byte("x"),
			Annotations: map[string][]byte{saltAnnotation: make([]byte, 4096)},
		},
		"holds the plaintext": {KeyID: "1", Ciphertext: []byte("1" + plaintext)},
	} {
		s.change(func() { s.reply = reply })
		_, err := b.Wrap(t.Context(), []byte(plaintext))
		backendcall.WantKind(t, err, backends.Outage, want)
	}
	_, err := open(t, plugin.Config{Key: "k", Socket: s.socket, APIVersion: "v1"}).Wrap(t.Context(), []byte(plaintext))
	backendcall.WantKind(t, err, backends.Outage, "set apiVersion")
}

func TestBadSettings(t *testing.T) {
	t.Parallel()
	for cfg, want := range map[plugin.Config]string{
		{Socket: "/s"}:                                 "key must",
		{Key: "a b", Socket: "/s"}:                     "key must",
		{Key: "k"}:                                     "socket must",
		{Key: "k", Socket: "tcp://host:1"}:             "socket must",
		{Key: "k", Socket: "/s", APIVersion: "v1beta"}: "v2 or v1",
	} {
		if _, err := plugin.New(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", cfg, err, want)
		}
	}
}

func TestTheStoredFormIsFixed(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	b := open(t, plugin.Config{Key: "k", Socket: s.socket})
	reply, err := s.Encrypt(t.Context(), "", []byte(plaintext))
	testbed.Must(t, err)
	stored := backends.Wrapped{
		Key: backends.Key{Name: "k", Version: reply.KeyID}, Ciphertext: reply.Ciphertext,
		Data: append([]byte("\x22\x31\x0a\x13"+saltAnnotation+"\x12\x1a"), reply.Annotations[saltAnnotation]...),
	}
	if got, err := b.Unwrap(t.Context(), stored); err != nil || string(got.Plaintext) != plaintext {
		t.Errorf("got %q, %v", got.Plaintext, err)
	}
	s.change(func() { s.reply = reply })
	got, err := b.Wrap(t.Context(), []byte(plaintext))
	if err != nil || !reflect.DeepEqual(got, stored) || b.Info().Type != "plugin" {
		t.Errorf("got %+v, %v; want %+v", got, err, stored)
	}
}
