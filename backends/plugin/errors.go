package plugin

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// vague reports whether err's code says nothing of its cause.
func vague(err error) bool {
	code := status.Code(err)
	return code == codes.Unknown || code == codes.Internal
}

// notGRPC reports whether err stands for a plain HTTP reply. gRPC derives a code
// from its status, such as PermissionDenied from 403, and only the text tells.
func notGRPC(err error) bool {
	return strings.Contains(status.Convert(err).Message(), "unexpected HTTP status code received from server")
}

func (b *backend) failure(kind backends.Kind, action, cause string) *backends.Error {
	return &backends.Error{Kind: kind, Action: action, Key: b.cfg.Key, Err: errors.New(cause)}
}

// sort goes by the gRPC code. A plugin's message may echo the request, so it is
// never quoted.
func (b *backend) sort(ctx context.Context, action string, err error) error {
	code := status.Code(err)
	e := b.failure(backends.Outage, action, "the plugin on "+b.cfg.Socket+" failed")
	e.Code, e.Cure = code.String(), "read the plugin's log"
	if notGRPC(err) {
		e.Err = errors.New("a call through " + b.cfg.Socket + " was answered in plain HTTP, not in gRPC")
		e.Cure = "check any proxy before the plugin, or between it and its key service"
		return e
	}
	switch code {
	case codes.InvalidArgument, codes.OutOfRange, codes.DataLoss:
		e.Kind = backends.BadRequest
	case codes.PermissionDenied, codes.Unauthenticated:
		e.Kind, e.BadCredentials = backends.Denied, code == codes.Unauthenticated
	case codes.FailedPrecondition, codes.NotFound:
		e.Kind, e.Missing = backends.KeyUnusable, code == codes.NotFound
	case codes.ResourceExhausted:
		e.Throttled = true
	case codes.Unimplemented:
		e.Err = errors.New("the plugin does not serve this version of the KMS API")
		e.Cure = "set apiVersion to the one that it serves"
		if action == "Decrypt" {
			// The data chose the version.
			e.Kind, e.Cure = backends.BadRequest, ""
		}
	case codes.Canceled, codes.DeadlineExceeded:
		e.Err = context.DeadlineExceeded
		if code == codes.Canceled {
			e.Err = context.Canceled
		}
	case codes.Unavailable:
		if cause := kmsclient.Reach(ctx, b.cfg.Socket); cause != nil {
			e.Err, e.Cure = cause, ""
		}
	}
	return e
}
