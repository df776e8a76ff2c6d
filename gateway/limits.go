package gateway

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"
	"google.golang.org/protobuf/proto"
	"k8s.io/kms/apis/v1beta1"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/flood"
	"github.com/kmsgateway/kms-gateway/policy"
)

// annotationOverhead is about what a map entry takes beyond its text.
const annotationOverhead = 128

// callerOf relies on the server's listener being a flood.Listener.
func callerOf(ctx context.Context) *flood.Caller {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(*flood.Caller) //nolint:forcetypeassert // As above.
}

// paceCalls refuses nothing: until its request is read, a call that a cached
// KEK can answer looks like any other.
func paceCalls(ctx context.Context, _ *tap.Info) (context.Context, error) {
	callerOf(ctx).Pace()
	return ctx, nil
}

// exactCodec joins a request's frames in a buffer of their size. gRPC's codec
// takes 1 MiB for any request over 32 KiB.
type exactCodec struct{ encoding.CodecV2 }

func (c exactCodec) Unmarshal(frames mem.BufferSlice, request any) error {
	if len(frames) > 1 {
		frames = mem.BufferSlice{mem.SliceBuffer(frames.Materialize())}
	}
	return c.CodecV2.Unmarshal(frames, request)
}

// limitedServices puts each method that it registers under the process's
// limits. An interceptor would come too late, with the request already read.
type limitedServices struct {
	server   *grpc.Server
	endpoint *endpoint
}

func (s limitedServices) RegisterService(desc *grpc.ServiceDesc, service any) {
	limited := *desc
	limited.Methods = slices.Clone(desc.Methods)
	for i, m := range desc.Methods {
		limited.Methods[i].Handler = s.endpoint.limit(m.Handler)
	}
	s.server.RegisterService(&limited, service)
}

func (e *endpoint) limit(handler grpc.MethodHandler) grpc.MethodHandler {
	return func(srv any, ctx context.Context, decode func(any) error, next grpc.UnaryServerInterceptor) (any, error) {
		c := &limitedCall{endpoint: e, ctx: ctx, caller: callerOf(ctx), decode: decode}
		defer c.release()
		return handler(srv, ctx, c.admit, next)
	}
}

// limitedCall is one call's claim on the process's limits.
type limitedCall struct {
	endpoint *endpoint
	ctx      context.Context
	caller   *flood.Caller
	decode   func(any) error
	request  proto.Message
	size     int
	admitted bool
}

// admit fills in request, and counts the call as in flight or refuses it.
func (c *limitedCall) admit(request any) error {
	c.request = request.(proto.Message) //nolint:forcetypeassert // Every service is generated from a proto.
	limits := &c.endpoint.gateway.limits
	size, err := limits.Receive(c.caller, c)
	if _, ok := errors.AsType[flood.Exceeded](err); ok {
		return c.refuse("", err)
	}
	if err != nil {
		return err
	}
	err = limits.Admit(size, flood.NeedsBackend)
	if err != nil {
		// Only now is it worth finding out whether the call can do better.
		err = limits.Admit(size, c.endpoint.priority(c.request))
	}
	if err != nil {
		return c.refuse(uidOf(c.request), err)
	}
	c.size, c.admitted = size, true
	c.caller.Begin()
	return nil
}

// Read implements flood.Request.
func (c *limitedCall) Read() (size int, err error) {
	if err := c.decode(c.request); err != nil {
		return 0, err
	}
	size = proto.Size(c.request)
	if req, ok := c.request.(*v2.DecryptRequest); ok {
		size += len(req.GetAnnotations()) * annotationOverhead
	}
	return size, nil
}

func (c *limitedCall) release() {
	c.caller.Answered()
	if c.admitted {
		c.caller.End()
		c.endpoint.gateway.limits.Release(c.size)
	}
}

// refuse does not look into the request, which Read may still be filling.
func (c *limitedCall) refuse(uid string, exceeded error) error {
	done := c.caller.Refusing()
	defer done()
	err := fmt.Errorf("too many calls: %w", exceeded)
	m, ok := methodOf(c.request)
	if !ok {
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	return c.endpoint.refuse(c.ctx, m, uid, &backends.Error{Err: err})
}

// refuse records a call that never reaches the keyring, and returns its gRPC status.
func (e *endpoint) refuse(ctx context.Context, m method, uid string, err error) error {
	ctx, c := e.begin(ctx, m, uid)
	return e.end(ctx, &c, "", err)
}

//nolint:staticcheck // KMS v1 is deprecated, and clusters still store it.
func (e *endpoint) priority(request proto.Message) flood.Priority {
	var cached bool
	switch req := request.(type) {
	case *v1beta1.EncryptRequest, *v2.EncryptRequest:
		cached = e.active.Load().cfg.Format != policy.Direct
	case *v1beta1.DecryptRequest:
		cached = e.active.Load().ring.IsCached(storedV1(req.GetCipher()))
	case *v2.DecryptRequest:
		cached = e.active.Load().ring.IsCached(storedV2(req))
	default:
		return flood.Control
	}
	if cached {
		return flood.Cached
	}
	return flood.NeedsBackend
}

//nolint:staticcheck // As above.
func methodOf(request proto.Message) (m method, ok bool) {
	switch request.(type) {
	case *v1beta1.EncryptRequest:
		return encryptV1, true
	case *v1beta1.DecryptRequest:
		return decryptV1, true
	case *v2.EncryptRequest:
		return encryptV2, true
	case *v2.DecryptRequest:
		return decryptV2, true
	}
	return 0, false
}

func uidOf(request proto.Message) string {
	if req, ok := request.(interface{ GetUid() string }); ok {
		return req.GetUid()
	}
	return ""
}
