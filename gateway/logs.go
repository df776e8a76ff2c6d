package gateway

import (
	"context"
	"regexp"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"

	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
)

const repeatInterval = 10 * time.Second

// warnAhead logs what works now and may soon not, once an hour.
func (e *endpoint) warnAhead(ctx context.Context) {
	logged := repeats.New(time.Hour)
	for pause.For(ctx, max(e.active.Load().cfg.ProbeInterval, time.Second)) {
		for _, warning := range e.ring.Warnings() {
			if _, due := logged.Due(warning); due {
				e.log.Warn(warning)
			}
		}
	}
}

// warnRarely logs a warning that a peer can cause at will.
func (e *endpoint) warnRarely(msg string, args ...any) {
	skipped, due := e.repeats.Due(msg)
	if due {
		e.log.Warn(msg, append(args, "repeats", skipped)...)
	}
}

// withoutArguments drops the argument words, which may be key material, from a
// stack trace.
func withoutArguments(stack []byte) string {
	return string(regexp.MustCompile(`(?m)\([^()]*\)$`).ReplaceAll(stack, nil))
}

// uidField ties a logged call to the API server's own log.
func uidField(_ context.Context, call interceptors.CallMeta) logging.Fields {
	if req, ok := call.ReqOrNil.(interface{ GetUid() string }); ok {
		return logging.Fields{"uid", clip(req.GetUid())}
	}
	return nil
}
