package rig

import (
	"bytes"
	"context"
	"net"

	"google.golang.org/grpc"
	v1beta1 "k8s.io/kms/apis/v1beta1"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// The floor carries as many bytes as an envelope under one key of the stand-in does.
const (
	floorKeyID  = "slots1-000000000000000000000000"
	floorHeader = 320
	// floorOverhead is an envelope's preamble, nonce and tag.
	floorOverhead = 35
)

// ServeFloor runs a stock gRPC server that only echoes, until ctx ends.
func ServeFloor(ctx context.Context, socket string) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	annotations := map[string][]byte{envelope.Annotation: bytes.Repeat([]byte{1}, floorHeader)}
	v2.RegisterKeyManagementServiceServer(server, &echoV2{annotations: annotations})
	v1beta1.RegisterKeyManagementServiceServer(server, &echoV1{})
	defer context.AfterFunc(ctx, server.Stop)()
	return server.Serve(listener)
}

func pad(plaintext []byte, by int) []byte {
	return append(make([]byte, by, by+len(plaintext)), plaintext...)
}

func unpad(ciphertext []byte, by int) []byte { return ciphertext[min(by, len(ciphertext)):] }

type echoV2 struct {
	v2.UnimplementedKeyManagementServiceServer
	annotations map[string][]byte
}

func (e *echoV2) Encrypt(_ context.Context, req *v2.EncryptRequest) (*v2.EncryptResponse, error) {
	ciphertext := pad(req.GetPlaintext(), floorOverhead)
	return &v2.EncryptResponse{Ciphertext: ciphertext, KeyId: floorKeyID, Annotations: e.annotations}, nil
}

func (*echoV2) Decrypt(_ context.Context, req *v2.DecryptRequest) (*v2.DecryptResponse, error) {
	return &v2.DecryptResponse{Plaintext: unpad(req.GetCiphertext(), floorOverhead)}, nil
}

type echoV1 struct {
	v1beta1.UnimplementedKeyManagementServiceServer
}

//nolint:staticcheck // KMS v1 is deprecated, and clusters still store it.
func (*echoV1) Encrypt(_ context.Context, req *v1beta1.EncryptRequest) (*v1beta1.EncryptResponse, error) {
	return &v1beta1.EncryptResponse{Cipher: pad(req.GetPlain(), floorOverhead+floorHeader)}, nil
}

//nolint:staticcheck // As above.
func (*echoV1) Decrypt(_ context.Context, req *v1beta1.DecryptRequest) (*v1beta1.DecryptResponse, error) {
	return &v1beta1.DecryptResponse{Plain: unpad(req.GetCipher(), floorOverhead+floorHeader)}, nil
}
