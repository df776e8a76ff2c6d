// Package kmsclient connects to the socket of a KMS plugin.
package kmsclient

import (
	"context"
	"net"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

// Address returns the path, or the abstract "@name", that socket stands for.
// It takes the "unix://" form of an EncryptionConfiguration too.
func Address(socket string) string {
	path, ok := strings.CutPrefix(socket, "unix://")
	if ok && strings.HasPrefix(path, "/@") {
		return path[1:]
	}
	return path
}

const (
	userAgent = "kms-gateway"
	trialKey  = "kms-gateway-trial"
)

// IsOurs reports whether a call that a server has got came through Dial, and so not from an API server.
func IsOurs(ctx context.Context) bool {
	agent := metadata.ValueFromIncomingContext(ctx, "user-agent")
	return len(agent) > 0 && strings.HasPrefix(agent[0], userAgent)
}

// AsTrial marks the calls made with ctx as a tool's questions. A gateway does not list their
// failures as unreadable data.
func AsTrial(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, trialKey, "true")
}

// IsTrial is AsTrial's other end.
func IsTrial(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, trialKey)) > 0
}

// Dial prepares a connection, which is made on first use. The socket's name
// never passes through gRPC's URL parser.
func Dial(socket string, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUserAgent(userAgent),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", Address(socket))
		}),
	}, opts...)...)
}
