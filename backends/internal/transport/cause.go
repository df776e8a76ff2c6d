package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
)

// ErrNoReply stands for a failure of which nothing can be quoted.
var ErrNoReply = errors.New("the connection gave no valid HTTP reply")

// Cause returns the network's part in an HTTP client's error, or nil if there is none.
// The rest of such an error may quote a request or a reply, and so a secret.
func Cause(err error) error {
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return cause
	}
	if cause, ok := errors.AsType[*net.OpError](err); ok {
		return cause
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return tls.RecordHeaderError{Msg: "the server does not speak TLS"}
	}
	for _, cause := range []error{
		context.Canceled, context.DeadlineExceeded, http.ErrSchemeMismatch, io.EOF, io.ErrUnexpectedEOF,
	} {
		if errors.Is(err, cause) {
			return cause
		}
	}
	return nil
}

// Untrusted reports whether the server's certificate was refused.
func Untrusted(err error) bool {
	_, ok := errors.AsType[*tls.CertificateVerificationError](err)
	return ok
}
