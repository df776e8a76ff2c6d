package reseal

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	kmsservice "k8s.io/kms/pkg/service"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	callLimit = 15 * time.Second
	// patience is how long one call is repeated while a key service throttles or is away.
	patience = 2 * time.Minute
)

// withPatience repeats a call that may yet succeed. In the direct format under
// KMS v1, each object is a call to AWS.
func withPatience(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	passing := func(err error) bool {
		code := status.Code(err)
		return code == codes.Unavailable || code == codes.ResourceExhausted || code == codes.DeadlineExceeded
	}
	_, err := pause.Retry(ctx, patience, passing, func() (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, callLimit)
		defer cancel()
		return struct{}{}, invoke(ctx, method, request, reply, conn, opts...)
	})
	return err
}

// v1Service is a plugin as the API server's KMS v1 transformer calls it: with no context.
type v1Service struct {
	ctx    context.Context
	plugin kmsclient.Plugin
}

func (s v1Service) Encrypt(dataKey []byte) ([]byte, error) {
	sealed, err := s.plugin.Encrypt(s.ctx, dataKey)
	return sealed.Ciphertext, err
}

func (s v1Service) Decrypt(ciphertext []byte) ([]byte, error) {
	return s.plugin.Decrypt(s.ctx, kmsclient.Sealed{Ciphertext: ciphertext})
}

// v2Service is a plugin as the KMS v2 transformer calls it.
type v2Service struct {
	plugin kmsclient.Plugin
	// opened has Decrypt's answers. It is asked only for the seed and the data key that this run has made.
	opened unlock.Memo[string, []byte]
}

func (s v2Service) Encrypt(ctx context.Context, _ string, seed []byte) (*kmsservice.EncryptResponse, error) {
	sealed, err := s.plugin.Encrypt(ctx, seed)
	return &kmsservice.EncryptResponse{
		Ciphertext: sealed.Ciphertext, KeyID: sealed.KeyID, Annotations: sealed.Annotations,
	}, err
}

func (s v2Service) Decrypt(ctx context.Context, _ string, r *kmsservice.DecryptRequest) ([]byte, error) {
	id := fmt.Sprintf("%d %s%d %s%s", len(r.Ciphertext), r.Ciphertext, len(r.KeyID), r.KeyID, r.Annotations)
	sealed := kmsclient.Sealed{Ciphertext: r.Ciphertext, KeyID: r.KeyID, Annotations: r.Annotations}
	return s.opened.Get(id, func() ([]byte, error) { return s.plugin.Decrypt(ctx, sealed) })
}

func (s v2Service) Status(ctx context.Context) (*kmsservice.StatusResponse, error) {
	reply, err := s.plugin.Status(ctx)
	return &kmsservice.StatusResponse{
		Version: reply.GetVersion(), Healthz: reply.GetHealthz(), KeyID: reply.GetKeyId(),
	}, err
}
