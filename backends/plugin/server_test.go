package plugin_test

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"testing"

	"k8s.io/kms/pkg/service"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const saltAnnotation = "salt.plugin.example"

// server is a plugin on k8s.io/kms. Like most, it gives no gRPC codes. It needs
// its key_id and its annotation back.
type server struct {
	t      *testing.T
	socket string
	grpc   *service.GRPCService

	mu    sync.Mutex
	keys  map[string]cipher.AEAD
	keyID string
	fault func(context.Context) error
	// reply, if set, replaces each answer to Encrypt.
	reply *service.EncryptResponse
}

func startServer(t *testing.T) *server {
	s := &server{t: t, socket: testbed.SocketPath(t), keys: map[string]cipher.AEAD{}}
	s.rotate()
	s.listen()
	return s
}

func (s *server) listen() {
	running := service.NewGRPCService(s.socket, testbed.Patience, s)
	go func() { _ = running.ListenAndServe() }()
	s.grpc = running
	s.t.Cleanup(running.Close)
	testbed.Eventually(s.t, "the plugin listens", func() error { return kmsclient.Reach(s.t.Context(), s.socket) })
}

func (s *server) change(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *server) rotate() {
	block, err := aes.NewCipher([]byte(rand.Text()[:16]))
	testbed.Must(s.t, err)
	key, err := cipher.NewGCMWithRandomNonce(block)
	testbed.Must(s.t, err)
	s.change(func() {
		s.keyID = rand.Text()
		s.keys[s.keyID] = key
	})
}

// failing returns a fault in the shape that the conformance suite wants.
func (s *server) failing(fault func(context.Context) error) func() func() {
	return func() func() {
		s.change(func() { s.fault = fault })
		return func() { s.change(func() { s.fault = nil }) }
	}
}

func (s *server) suffer(ctx context.Context) error {
	var fault func(context.Context) error
	s.change(func() { fault = s.fault })
	if fault != nil {
		return fault(ctx)
	}
	return nil
}

func (s *server) Status(context.Context) (*service.StatusResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &service.StatusResponse{Version: "v2", Healthz: "ok", KeyID: s.keyID}, nil
}

func (s *server) Encrypt(ctx context.Context, _ string, plaintext []byte) (*service.EncryptResponse, error) {
	if err := s.suffer(ctx); err != nil {
		return nil, fmt.Errorf("cannot encrypt %s: %w", plaintext, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.reply != nil {
		return s.reply, nil
	}
	salt := []byte(rand.Text())
	return &service.EncryptResponse{
		Ciphertext:  s.keys[s.keyID].Seal(nil, nil, plaintext, salt),
		KeyID:       s.keyID,
		Annotations: map[string][]byte{saltAnnotation: salt},
	}, nil
}

func (s *server) Decrypt(ctx context.Context, _ string, req *service.DecryptRequest) ([]byte, error) {
	if err := s.suffer(ctx); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key := s.keys[req.KeyID]
	if key == nil {
		return nil, errors.New("unknown key_id")
	}
	return key.Open(nil, nil, req.Ciphertext, req.Annotations[saltAnnotation])
}
