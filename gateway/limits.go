package gateway

import (
	"context"
	"errors"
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

	"github.com/kmsgateway/kms-gateway/gateway/internal/flood"
)

const (
	// annotationOverhead is about what a map entry takes beyond its text.
	annotationOverhead = 128
	// readBuffer is for each connection. Requests in it are not yet charged.
	readBuffer = 16 << 10
)

// callerOf relies on the server's listener being a flood.Listener.
func callerOf(ctx context.Context) *flood.Caller {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(*flood.Caller) //nolint:forcetypeassert // As above.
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

// chargedServices charges each method that it registers to the process's
// budget. An interceptor would come too late, with the request already read.
type chargedServices struct {
	server   *grpc.Server
	endpoint *endpoint
	methods  map[string]bool
}

func (s *chargedServices) RegisterService(desc *grpc.ServiceDesc, service any) {
	charged := *desc
	charged.Methods = slices.Clone(desc.Methods)
	for i, m := range desc.Methods {
		s.methods["/"+desc.ServiceName+"/"+m.MethodName] = true
		charged.Methods[i].Handler = s.charge(m.Handler)
	}
	s.server.RegisterService(&charged, service)
}

// chargedCall is a call's context, with its charge.
type chargedCall struct {
	context.Context
	flood.Call
	endpoint *endpoint
	decode   func(any) error
	request  proto.Message
}

type chargeKey struct{}

func (c *chargedCall) Value(key any) any {
	if key == (chargeKey{}) {
		return c
	}
	return c.Context.Value(key)
}

func chargeOf(ctx context.Context) *chargedCall {
	return ctx.Value(chargeKey{}).(*chargedCall) //nolint:forcetypeassert // Each call passes start.
}

// start runs on a connection's reader, before any work. It turns away what gRPC would answer
// with no handler, since only a handler ends a charge.
func (s *chargedServices) start(ctx context.Context, call *tap.Info) (context.Context, error) {
	if !s.methods[call.FullMethodName] {
		return ctx, status.Error(codes.Unimplemented, "unknown method")
	}
	c := &chargedCall{Context: ctx, Call: callerOf(ctx).Start(), endpoint: s.endpoint}
	if err := ctx.Err(); err != nil {
		c.End()
		return ctx, status.FromContextError(err).Err()
	}
	return c, nil
}

func (*chargedServices) charge(handler grpc.MethodHandler) grpc.MethodHandler {
	return func(srv any, ctx context.Context, decode func(any) error, next grpc.UnaryServerInterceptor) (any, error) {
		c := chargeOf(ctx)
		defer c.End()
		c.decode = decode
		return handler(srv, ctx, c.receive, next)
	}
}

// receive fills in request, or refuses the call. It does not then look into the request, which Read may still be
// filling.
func (c *chargedCall) receive(request any) error {
	c.request = request.(proto.Message) //nolint:forcetypeassert // Every service is generated from a proto.
	err := c.Receive(c)
	if _, exceeded := errors.AsType[flood.Exceeded](err); !exceeded {
		return err
	}
	if m, ok := methodOf(c.request); ok {
		return c.endpoint.refuse(c, m, "", err)
	}
	return status.Error(codes.ResourceExhausted, err.Error())
}

// Read implements flood.Request.
func (c *chargedCall) Read() (size int, err error) {
	if err := c.decode(c.request); err != nil {
		return 0, err
	}
	req, ok := c.request.(*v2.DecryptRequest)
	if !ok {
		return proto.Size(c.request), nil
	}
	size = len(req.GetCiphertext()) + len(req.GetUid()) + len(req.GetKeyId()) + len(req.ProtoReflect().GetUnknown())
	for name, value := range req.GetAnnotations() {
		size += len(name) + len(value) + annotationOverhead
	}
	return size, nil
}

// wait is the keyring's Options.Wait.
func (e *endpoint) wait(ctx context.Context) (resume, release func(), err error) {
	return chargeOf(ctx).Wait(&e.account)
}

// refuse records a call that never reaches the keyring, and returns its gRPC status.
func (e *endpoint) refuse(ctx context.Context, m method, uid string, err error) error {
	ctx, c := e.begin(ctx, m, uid)
	return e.end(ctx, &c, "", err)
}

//nolint:staticcheck // KMS v1 is deprecated, and clusters still store it.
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
