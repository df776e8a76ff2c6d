package fakegcp

import (
	"encoding/json"
	"fmt"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// Fault is what a service does in place of its work. The zero value is none.
type Fault struct {
	hang    bool
	byProxy bool
	reply   reply
	damage  Damage
}

// Damage is an accident to a KMS call in transit.
type Damage int

// The accidents.
const (
	// FlipRequest and FlipReply change a bit of the plaintext or ciphertext.
	FlipRequest Damage = iota + 1
	FlipReply
	// DropRequestChecksum and DropReplyChecksum lose the CRC32C.
	DropRequestChecksum
	DropReplyChecksum
)

// Damaged has KMS serve calls that meet with an accident.
func Damaged(damage Damage) Fault { return Fault{damage: damage} }

// Hang holds each request until its client leaves.
func Hang() Fault { return Fault{hang: true} }

// Unavailable answers with HTTP 503.
func Unavailable() Fault { return Status(codes.Unavailable, "", "The service is unavailable.") }

// Throttle answers as Google does past a quota.
func Throttle() Fault {
	return Status(codes.ResourceExhausted, "RATE_LIMIT_EXCEEDED", "Quota exceeded.")
}

// Status answers with a google.rpc.Status. The reason may be empty.
func Status(c codes.Code, reason, message string) Fault {
	return Fault{reply: rpcError(c, reason, message)}
}

// External answers as Cloud KMS does for a key in an external key manager: one
// violation gives the key's state, and a second how the call to the manager ended.
func External(state, cause string) Fault {
	return Raw(http.StatusBadRequest, fmt.Sprintf(
		`{"error":{"code":400,"message":"Could not use the key.","status":"FAILED_PRECONDITION","details":[`+
			`{"@type":"type.googleapis.com/google.rpc.PreconditionFailure","violations":[{"type":%s},{"type":%s}]}]}}`,
		quote(state), quote(cause)))
}

// ErrorPage answers as a proxy does that blocks the request.
func ErrorPage() Fault {
	return Fault{
		reply:   reply{http.StatusForbidden, "<html><body><h1>403 Forbidden</h1>Access denied.</body></html>"},
		byProxy: true,
	}
}

// OAuthError answers as the token and STS endpoints refuse.
func OAuthError(name, description string) Fault { return Fault{reply: oauthError(name, description)} }

// Raw answers with any status and body.
func Raw(status int, body string) Fault { return Fault{reply: reply{status, body}} }

// SetFault sets a service's fault and returns its undoing.
func (s *Server) SetFault(service Service, fault Fault) (undo func()) {
	s.mu.Do(func() { s.faults[service] = fault })
	return func() { s.SetFault(service, Fault{}) }
}

func rpcError(c codes.Code, reason, message string) reply {
	status, ok := map[codes.Code]int{
		codes.InvalidArgument:    400,
		codes.FailedPrecondition: 400,
		codes.Unauthenticated:    401,
		codes.PermissionDenied:   403,
		codes.NotFound:           404,
		codes.ResourceExhausted:  429,
		codes.Unavailable:        503,
		codes.DeadlineExceeded:   504,
	}[c]
	if !ok {
		status = http.StatusInternalServerError
	}
	var detail string
	switch {
	case reason == "":
	case c == codes.FailedPrecondition:
		detail = fmt.Sprintf(`{"@type":"type.googleapis.com/google.rpc.PreconditionFailure",`+
			`"violations":[{"type":%s}]}`, quote(reason))
	default:
		detail = fmt.Sprintf(`{"@type":"type.googleapis.com/google.rpc.ErrorInfo","reason":%s}`, quote(reason))
	}
	name := code.Code(c).String() //nolint:gosec // There are 17 codes.
	return reply{
		status,
		fmt.Sprintf(`{"error":{"code":%d,"message":%s,"status":%s,"details":[%s]}}`,
			status, quote(message), quote(name), detail),
	}
}

func oauthError(name, description string) reply {
	return reply{
		http.StatusBadRequest, fmt.Sprintf(`{"error":%s,"error_description":%s}`, quote(name), quote(description)),
	}
}

func quote(s string) []byte { return standin.Must(json.Marshal(s)) }
