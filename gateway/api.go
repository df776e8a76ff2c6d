package gateway

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/kms/apis/v1beta1"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
)

// v2Service and v1Service adapt the two KMS APIs to the endpoint's one path.
type v2Service struct {
	v2.UnimplementedKeyManagementServiceServer
	*endpoint
}

func (s *v2Service) Status(ctx context.Context, _ *v2.StatusRequest) (*v2.StatusResponse, error) {
	s.callers.noteStatus()
	s.noteServer(ctx, false)
	state, err := s.ring.Status(ctx)
	if err != nil {
		return nil, toStatus(ctx, err)
	}
	reply := &v2.StatusResponse{Version: s.active.Load().cfg.StatusVersion, Healthz: "ok", KeyId: state.KeyID}
	if state.Outage != nil {
		reply.Healthz = errorText(state.Outage)
	}
	return reply, nil
}

func (s *v2Service) Encrypt(ctx context.Context, req *v2.EncryptRequest) (*v2.EncryptResponse, error) {
	out, err := s.encrypt(ctx, encryptV2, req.GetUid(), req.GetPlaintext())
	if err != nil {
		return nil, err
	}
	s.noteServer(ctx, true)
	return &v2.EncryptResponse{Ciphertext: out.Ciphertext, KeyId: out.KeyID, Annotations: out.Annotations}, nil
}

func (s *v2Service) Decrypt(ctx context.Context, req *v2.DecryptRequest) (*v2.DecryptResponse, error) {
	stored := backends.Stored{Ciphertext: req.GetCiphertext(), KeyID: req.GetKeyId(), Annotations: req.GetAnnotations()}
	if len(stored.Ciphertext) > maxV2Ciphertext {
		return nil, s.refuse(ctx, decryptV2, req.GetUid(), &backends.Error{
			Kind: backends.BadRequest,
			Err:  fmt.Errorf("a KMS v2 ciphertext has up to %d bytes, not %d", maxV2Ciphertext, len(stored.Ciphertext)),
		})
	}
	plaintext, err := s.decrypt(ctx, decryptV2, req.GetUid(), stored)
	if err != nil {
		return nil, err
	}
	return &v2.DecryptResponse{Plaintext: plaintext}, nil
}

type v1Service struct {
	v1beta1.UnimplementedKeyManagementServiceServer
	*endpoint
}

const v1Version = "v1beta1"

//nolint:staticcheck // KMS v1 is deprecated, and clusters still store it.
func (s *v1Service) Version(ctx context.Context, req *v1beta1.VersionRequest) (*v1beta1.VersionResponse, error) {
	if err := checkV1(req.GetVersion()); err != nil {
		return nil, err
	}
	s.noteServer(ctx, true)
	return &v1beta1.VersionResponse{
		Version: v1Version, RuntimeName: instrumentation, RuntimeVersion: buildinfo.Version(),
	}, nil
}

//nolint:staticcheck // As above.
func (s *v1Service) Encrypt(ctx context.Context, req *v1beta1.EncryptRequest) (*v1beta1.EncryptResponse, error) {
	if err := checkV1(req.GetVersion()); err != nil {
		return nil, err
	}
	out, err := s.encrypt(ctx, encryptV1, "", req.GetPlain())
	if err != nil {
		return nil, err
	}
	return &v1beta1.EncryptResponse{Cipher: out.Ciphertext}, nil
}

//nolint:staticcheck // As above.
func (s *v1Service) Decrypt(ctx context.Context, req *v1beta1.DecryptRequest) (*v1beta1.DecryptResponse, error) {
	if err := checkV1(req.GetVersion()); err != nil {
		return nil, err
	}
	plaintext, err := s.decrypt(ctx, decryptV1, "", backends.Stored{V1: true, Ciphertext: req.GetCipher()})
	if err != nil {
		return nil, err
	}
	return &v1beta1.DecryptResponse{Plain: plaintext}, nil
}

func checkV1(version string) error {
	if version != "" && version != v1Version {
		return status.Errorf(codes.InvalidArgument, "this API's version is %s, not %.20q", v1Version, version)
	}
	return nil
}
