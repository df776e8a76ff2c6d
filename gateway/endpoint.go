package gateway

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/status"
	"k8s.io/kms/apis/v1beta1"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/gateway/internal/flood"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/gateway/internal/socket"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
)

const (
	maxMetadata = 16 << 10
	// maxStreams is for each connection. A client queues any more.
	maxStreams = 1024
	drainLimit = 4 * time.Second
	// streamWorkers keep their grown stacks from one call to the next.
	streamWorkers = 16
	// A fixed flow-control window turns off gRPC's bandwidth estimate, which
	// costs a ping and its answer for nearly every call.
	connectionWindow = 1 << 20
	streamWindow     = 64 << 10

	socketCheckInterval = time.Second
)

// endpoint is one socket and its keyring.
type endpoint struct {
	gateway *Gateway
	listen  string
	log     *slog.Logger
	ring    *keyring.Keyring
	active  atomic.Pointer[instance]
	repeats *repeats.Filter
	account flood.Account
	callers callers
	servers servers
	// unreachable says why no new connection can reach the socket, or is nil.
	unreachable atomic.Pointer[string]
}

// open listens on the socket, and keeps its file in place until ctx is done.
func (e *endpoint) open(ctx context.Context, background *sync.WaitGroup) (net.Listener, error) {
	cfg := e.active.Load().cfg.Socket
	gid, err := cfg.gid()
	if err != nil {
		return nil, err
	}
	listener, err := socket.Listen(ctx, e.listen, socket.Options{
		Mode: cfg.Mode, GID: gid, AllowedUIDs: cfg.AllowedUIDs,
		Refused: func(who net.Addr) {
			e.warnRarely("refused a peer that is not among the allowed uids", "peer", who.String())
		},
	})
	if err != nil {
		return nil, err
	}
	kmsclient.ForgetExit(e.listen)
	background.Go(func() { e.keepListening(ctx, listener) })
	return flood.Listener(listener, &e.gateway.budget, func() {
		e.warnRarely("closed a connection to stay within the limit", "limit", flood.MaxConnections)
	}), nil
}

func (e *endpoint) keepListening(ctx context.Context, listener *socket.Listener) {
	for pause.For(ctx, socketCheckInterval) {
		restored, err := listener.Restore(ctx)
		if err != nil {
			err = fmt.Errorf("the socket file is gone or replaced, and the gateway cannot listen again: %w", err)
		}
		before := e.unreachable.Swap(adminpb.Text(err))
		switch {
		case restored:
			e.log.Warn("the socket file was gone or replaced; listening again")
		case err != nil && (before == nil || *before != errorText(err)):
			e.log.Error("no new connection can reach this keyring; trying again every second", "error", err)
		case err == nil && before != nil:
			e.log.Info("the socket file is back")
		}
	}
}

func (e *endpoint) newServer() *grpc.Server {
	var interceptors []grpc.UnaryServerInterceptor
	if e.gateway.opts.LogCalls {
		// Payload events would log plaintexts, so only FinishCall is asked for.
		interceptors = append(interceptors, logging.UnaryServerInterceptor(
			logging.LoggerFunc(func(ctx context.Context, _ logging.Level, msg string, fields ...any) {
				e.log.DebugContext(ctx, msg, fields...)
			}), logging.WithLogOnEvents(logging.FinishCall), logging.WithFieldsFromContextAndCallMeta(uidField)))
	}
	interceptors = append(interceptors, recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(e.logPanic)))
	services := &chargedServices{endpoint: e, methods: map[string]bool{}}
	services.server = grpc.NewServer(
		grpc.ChainUnaryInterceptor(interceptors...),
		grpc.InTapHandle(services.start),
		grpc.ForceServerCodecV2(exactCodec{encoding.GetCodecV2(protocodec.Name)}),
		grpc.ReadBufferSize(readBuffer),
		grpc.MaxRecvMsgSize(flood.MaxMessage),
		grpc.MaxHeaderListSize(maxMetadata),
		grpc.MaxConcurrentStreams(maxStreams),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.ConnectionTimeout(drainLimit),
	)
	v2.RegisterKeyManagementServiceServer(services, &v2Service{endpoint: e})
	v1beta1.RegisterKeyManagementServiceServer(services, &v1Service{endpoint: e})
	adminpb.RegisterAdminServiceServer(services, &adminService{endpoint: e})
	return services.server
}

func (e *endpoint) logPanic(p any) error {
	// Any value but the runtime's own error could hold a secret.
	cause := fmt.Sprintf("%T", p)
	if err, ok := p.(runtime.Error); ok {
		cause = err.Error()
	}
	e.log.Error("a call panicked", "cause", cause, "stack", withoutArguments(debug.Stack()))
	return status.Error(codes.Internal, "internal error; see the gateway's log")
}

// drain lets calls in flight finish, within a limit.
func drain(server *grpc.Server) {
	timer := time.AfterFunc(drainLimit, server.Stop)
	defer timer.Stop()
	server.GracefulStop()
}
