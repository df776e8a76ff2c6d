package rig

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"k8s.io/kms/apis/v1beta1"
	v2 "k8s.io/kms/apis/v2"
)

// ServeFloor runs a stock gRPC server that only echoes, until ctx ends.
func ServeFloor(ctx context.Context, socket string) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	v2.RegisterKeyManagementServiceServer(server, &echoV2{})
	v1beta1.RegisterKeyManagementServiceServer(server, &echoV1{})
	defer context.AfterFunc(ctx, server.Stop)()
	return server.Serve(listener)
}

type echoV2 struct {
	v2.UnimplementedKeyManagementServiceServer
}

func (*echoV2) Encrypt(_ context.Context, req *v2.EncryptRequest) (*v2.EncryptResponse, error) {
	return &v2.EncryptResponse{Ciphertext: req.GetPlaintext(), KeyId: "floor"}, nil
}

func (*echoV2) Decrypt(_ context.Context, req *v2.DecryptRequest) (*v2.DecryptResponse, error) {
	return &v2.DecryptResponse{Plaintext: req.GetCiphertext()}, nil
}

type echoV1 struct {
	v1beta1.UnimplementedKeyManagementServiceServer
}

//nolint:staticcheck // KMS v1 is deprecated, and clusters still store it.
func (*echoV1) Encrypt(_ context.Context, req *v1beta1.EncryptRequest) (*v1beta1.EncryptResponse, error) {
	return &v1beta1.EncryptResponse{Cipher: req.GetPlain()}, nil
}

//nolint:staticcheck // As above.
func (*echoV1) Decrypt(_ context.Context, req *v1beta1.DecryptRequest) (*v1beta1.DecryptResponse, error) {
	return &v1beta1.DecryptResponse{Plain: req.GetCipher()}, nil
}
