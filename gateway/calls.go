package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/flood"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// The API server drops a reply whose ciphertext is longer than these.
const (
	maxV2Ciphertext = 1024
	maxV1Ciphertext = 65535
)

// method is an operation under one version of the KMS API.
type method int

const (
	encryptV1 method = iota
	decryptV1
	encryptV2
	decryptV2
	methods
)

func (m method) v1() bool    { return m < encryptV2 }
func (m method) api() string { return [methods]string{"v1", "v1", "v2", "v2"}[m] }
func (m method) operation() string {
	return [methods]string{"encrypt", "decrypt", "encrypt", "decrypt"}[m]
}

func (m method) rpc() string {
	return [methods]string{
		"v1beta1.KeyManagementService/Encrypt", "v1beta1.KeyManagementService/Decrypt",
		"v2.KeyManagementService/Encrypt", "v2.KeyManagementService/Decrypt",
	}[m]
}

// call is one Encrypt or Decrypt under observation.
type call struct {
	metrics *keyringMetrics
	method  method
	uid     string
	started time.Time
	// span is nil unless tracing is on.
	span trace.Span
}

func (e *endpoint) encrypt(ctx context.Context, m method, uid string, plaintext []byte) (keyring.Encrypted, error) {
	ctx, c := e.begin(ctx, m, uid)
	out, err := e.ring.Encrypt(ctx, plaintext, m.v1())
	limit := maxV2Ciphertext
	if m.v1() {
		limit = maxV1Ciphertext
	}
	if len(out.Ciphertext) > limit {
		err = &backends.Error{Kind: backends.BadRequest, Cure: "send a shorter plaintext", Err: fmt.Errorf(
			"the ciphertext would have %d bytes, and KMS %s allows %d", len(out.Ciphertext), m.api(), limit)}
	}
	if err == nil && out.LacksSlot {
		c.metrics.add(ctx, c.metrics.shortWrites, 1)
	}
	if !kmsclient.IsTrial(ctx) {
		e.callers.noteEncrypt(&c, out, err)
	}
	return out, e.end(ctx, &c, out.KeyID, err)
}

func (e *endpoint) decrypt(ctx context.Context, m method, uid string, stored backends.Stored) ([]byte, error) {
	ctx, c := e.begin(ctx, m, uid)
	plaintext, keyID, err := e.ring.Decrypt(ctx, stored)
	return plaintext, e.end(ctx, &c, keyID, err)
}

func (e *endpoint) begin(ctx context.Context, m method, uid string) (context.Context, call) {
	c := call{metrics: e.active.Load().metrics, method: m, uid: uid, started: time.Now()}
	if e.gateway.opts.TracerProvider != nil {
		ctx = propagation.TraceContext{}.Extract(ctx, incoming{ctx})
		ctx, c.span = e.gateway.tracer.Start(ctx, m.rpc(), trace.WithSpanKind(trace.SpanKindServer))
	}
	return ctx, c
}

// end records a call and returns its gRPC status.
func (e *endpoint) end(ctx context.Context, c *call, keyID string, err error) error {
	result := resultOf(ctx, err)
	c.metrics.request(ctx, c.method, time.Since(c.started), result, err)
	if c.span != nil {
		e.endSpan(ctx, c, keyID, result, err)
	}
	if log := e.gateway.opts.AccessLog; log != nil {
		from := "unknown"
		if p, ok := peer.FromContext(ctx); ok {
			from = p.Addr.String()
		}
		log.LogAttrs(ctx, slog.LevelInfo, "access",
			slog.String("keyring", e.listen), slog.String("peer", from), slog.String("api", c.method.api()),
			slog.String("operation", c.method.operation()), slog.String("uid", clip(c.uid)),
			slog.String("key_id", clip(keyID)), slog.String("result", result))
	}
	if err == nil {
		return nil
	}
	if skipped, due := e.repeats.Due(c.method.operation() + result); due {
		e.log.Warn("a call failed", "api", c.method.api(), "operation", c.method.operation(),
			"uid", clip(c.uid), "kind", result, "error", err, "repeats", skipped)
	}
	return toStatus(ctx, err)
}

func (e *endpoint) endSpan(ctx context.Context, c *call, keyID, result string, err error) {
	if c.span.IsRecording() {
		codeName := rpccode.Code(codeOf(ctx, err)).String() //nolint:gosec // There are 17 codes.
		c.span.SetAttributes(
			attribute.String("rpc.system.name", "grpc"), attribute.String("rpc.method", c.method.rpc()),
			// Versions 1.39 to 1.44 of the semantic conventions have the longer name.
			attribute.String("rpc.status_code", codeName), attribute.String("rpc.response.status_code", codeName),
			attribute.String("server.address", e.listen), attribute.String("network.transport", "unix"),
			attribute.String("kms.keyring", e.listen), attribute.String("kms.uid", clip(c.uid)),
			attribute.String("kms.key_id", clip(keyID)))
		if err != nil {
			c.span.SetAttributes(attribute.String("error.type", result))
			c.span.SetStatus(otelcodes.Error, errorText(err))
		}
	}
	c.span.End()
}

// resultOf names an outcome with one of a fixed set of labels.
func resultOf(ctx context.Context, err error) string {
	switch {
	case err == nil:
		return resultOK
	case errors.Is(ctx.Err(), context.Canceled):
		return "canceled"
	case errors.As(err, new(flood.Exceeded)):
		return "busy"
	}
	return backends.AsError(err).Kind.String()
}

func toStatus(ctx context.Context, err error) error {
	return status.Error(codeOf(ctx, err), err.Error())
}

func codeOf(ctx context.Context, err error) codes.Code {
	if err == nil {
		return codes.OK
	}
	switch kind := backends.AsError(err).Kind; {
	case kind == backends.BadRequest:
		return codes.InvalidArgument
	case kind == backends.Denied:
		return codes.PermissionDenied
	case kind == backends.KeyUnusable:
		return codes.FailedPrecondition
	case errors.As(err, new(flood.Exceeded)):
		return codes.ResourceExhausted
	case ctx.Err() != nil:
		return status.FromContextError(ctx.Err()).Code()
	}
	return codes.Unavailable
}

// clip bounds a caller's text before it is logged or traced.
func clip(s string) string {
	const limit = 256
	if len(s) <= limit {
		return s
	}
	return strings.ToValidUTF8(s[:limit], "")
}

// incoming reads a trace context from a call's metadata without copying it all.
type incoming struct{ ctx context.Context }

func (incoming) Set(string, string) {}
func (incoming) Keys() []string     { return nil }

func (in incoming) Get(key string) string {
	if values := metadata.ValueFromIncomingContext(in.ctx, key); len(values) > 0 {
		return values[0]
	}
	return ""
}
