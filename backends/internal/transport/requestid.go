package transport

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
)

// maxRequestID is far above any vendor's, and keeps a broken reply out of the span.
const maxRequestID = 128

// NoteRequestID puts a vendor's request id, if there is one, on the attempt's span.
func NoteRequestID(ctx context.Context, id string) {
	if span := trace.SpanFromContext(ctx); id != "" && len(id) <= maxRequestID && span.IsRecording() {
		span.SetAttributes(attribute.String("kms.request_id", id))
	}
}
