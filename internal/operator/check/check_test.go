package check_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/internal/operator/check"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// plugin keeps plaintexts in a table. Each function, if set, plants a fault.
type plugin struct {
	v2.UnimplementedKeyManagementServiceServer
	status  func(*v2.StatusResponse)
	encrypt func(plaintext []byte, reply *v2.EncryptResponse)
	decrypt func(ctx context.Context, plaintext []byte, err error) ([]byte, error)

	mu    sync.Mutex
	table map[string][]byte
}

func (p *plugin) Status(context.Context, *v2.StatusRequest) (*v2.StatusResponse, error) {
	reply := &v2.StatusResponse{Version: "v2", Healthz: "ok", KeyId: "k"}
	if p.status != nil {
		p.status(reply)
	}
	return reply, nil
}

func (p *plugin) Encrypt(_ context.Context, req *v2.EncryptRequest) (*v2.EncryptResponse, error) {
	reply := &v2.EncryptResponse{Ciphertext: []byte(rand.Text()), KeyId: "k"}
	if p.encrypt != nil {
		p.encrypt(req.GetPlaintext(), reply)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.table[reply.GetKeyId()+string(reply.GetCiphertext())] = req.GetPlaintext()
	return reply, nil
}

func (p *plugin) Decrypt(ctx context.Context, req *v2.DecryptRequest) (*v2.DecryptResponse, error) {
	p.mu.Lock()
	plaintext, known := p.table[req.GetKeyId()+string(req.GetCiphertext())]
	p.mu.Unlock()
	var err error
	if !known {
		err = errors.New("unknown ciphertext")
	}
	if p.decrypt != nil {
		plaintext, err = p.decrypt(ctx, plaintext, err)
	}
	return &v2.DecryptResponse{Plaintext: plaintext}, err
}

func TestEachFaultIsNamed(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		plugin  *plugin
		v1      bool
		timeout time.Duration
		want    []string
	}{
		"sound":   {plugin: &plugin{}},
		"only v2": {plugin: &plugin{}, v1: true, want: []string{"fail status"}},
		"old version": {
			plugin: &plugin{status: func(s *v2.StatusResponse) { s.Version = "v2alpha1" }},
			want:   []string{"fail version"},
		},
		"loud ok": {
			plugin: &plugin{status: func(s *v2.StatusResponse) { s.Healthz = "OK" }},
			want:   []string{"fail healthz"},
		},
		"no key_id": {
			plugin: &plugin{status: func(s *v2.StatusResponse) { s.KeyId = "" }},
			want:   []string{"fail key-id"},
		},
		"two key_ids": {
			plugin: &plugin{status: func(s *v2.StatusResponse) { s.KeyId = "other" }},
			want:   []string{"fail key-id-agrees"},
		},
		"long ciphertext": {
			plugin: &plugin{encrypt: func(_ []byte, r *v2.EncryptResponse) { r.Ciphertext = make([]byte, 1025) }},
			want:   []string{"fail reply-limits"},
		},
		"slash in an annotation": {
			plugin: &plugin{
				encrypt: func(_ []byte, r *v2.EncryptResponse) {
					r.Annotations = map[string][]byte{"kms.example/v": nil}
				},
			},
			want: []string{"fail reply-limits"},
		},
		"no encryption": {
			plugin: &plugin{encrypt: func(p []byte, r *v2.EncryptResponse) { r.Ciphertext = p }},
			want:   []string{"fail conceals"},
		},
		"wrong plaintext": {
			plugin: &plugin{
				decrypt: func(context.Context, []byte, error) ([]byte, error) { return make([]byte, 32), nil },
			},
			want: []string{"fail round-trip"},
		},
		"no authentication": {
			plugin: &plugin{
				decrypt: func(_ context.Context, p []byte, _ error) ([]byte, error) { return bytes.Clone(p), nil },
			},
			want: []string{"warn damage", "warn unknown-key-id"},
		},
		"hang": {
			plugin: &plugin{decrypt: func(ctx context.Context, _ []byte, _ error) ([]byte, error) {
				<-ctx.Done()
				return nil, ctx.Err()
			}}, timeout: 3 * time.Second, want: []string{"fail round-trip"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			socket := testbed.SocketPath(t)
			listener, err := net.Listen("unix", socket)
			testbed.Must(t, err)
			server := grpc.NewServer()
			t.Cleanup(server.Stop)
			c.plugin.table = map[string][]byte{}
			v2.RegisterKeyManagementServiceServer(server, c.plugin)
			go func() { _ = server.Serve(listener) }()
			if c.timeout == 0 {
				c.timeout = testbed.Patience
			}

			var got []string
			for _, f := range check.Plugin(t.Context(), "unix://"+socket, c.v1, c.timeout) {
				if f.Result != verdict.OK && f.Check != "latency" {
					got = append(got, string(f.Result)+" "+f.Check)
				}
				if (f.Cure == "") != (f.Result == verdict.OK) {
					t.Errorf("%+v: every fault, and nothing else, has a cure", f)
				}
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("found %q, want %q", got, c.want)
			}
		})
	}
}
