package etcdread

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// logIn gets a new token, if there is a user. The client's own login hides why a connection fails.
func (l *Live) logIn(ctx context.Context) error {
	if l.access.User == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, l.access.Timeout)
	defer cancel()
	request := &pb.AuthenticateRequest{Name: l.access.User, Password: l.access.Password}
	reply, err := pb.NewAuthClient(l.client.ActiveConnection()).Authenticate(ctx, request)
	if err != nil && !errors.Is(rpctypes.Error(err), rpctypes.ErrAuthNotEnabled) {
		return fmt.Errorf("log in: %w", err)
	}
	l.token = reply.GetToken()
	return nil
}

func (l *Live) withToken(ctx context.Context) context.Context {
	if l.token == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, l.token)
}

func tokenIsStale(err error) bool {
	err = rpctypes.Error(err)
	return errors.Is(err, rpctypes.ErrInvalidAuthToken) || errors.Is(err, rpctypes.ErrAuthOldRevision)
}

func loginIsRefused(err error) bool {
	for ; err != nil; err = errors.Unwrap(err) {
		known := rpctypes.Error(err)
		if errors.Is(known, rpctypes.ErrAuthFailed) || errors.Is(known, rpctypes.ErrUserEmpty) ||
			errors.Is(known, rpctypes.ErrPermissionDenied) {
			return true
		}
	}
	return false
}
