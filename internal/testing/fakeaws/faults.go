package fakeaws

import (
	"cmp"
	"io"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/share"
	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// Fault is what a service does in place of its work. The zero value is none.
type Fault struct {
	kind  faultKind
	reply apiError
	// only and share, if set, narrow down the requests that it strikes.
	only  Op
	share *share.Share
	quota *rate.Limiter
	delay time.Duration
}

type faultKind int

const (
	noFault faultKind = iota
	hang
	reset
	errorReply
	errorPage
	malformed
	wrongPlaintext
	denial
)

// Hang holds each request until the fault is cleared or replaced, and then
// treats it as newly arrived.
func Hang() Fault { return Fault{kind: hang} }

// Reset answers with a TCP reset.
func Reset() Fault { return Fault{kind: reset} }

// ServerError answers with HTTP 500.
func ServerError() Fault {
	return ErrorCode(http.StatusInternalServerError, "InternalFailure", "The request processing has failed.")
}

// Throttle answers as KMS does past its quota.
func Throttle() Fault {
	return ErrorCode(http.StatusBadRequest, "ThrottlingException", "Rate exceeded")
}

// ErrorCode answers with any error, in the service's own format.
func ErrorCode(status int, code, message string) Fault {
	return Fault{kind: errorReply, reply: apiError{status, code, message}}
}

// ErrorPage answers as a proxy in front of the service does: 403, with HTML.
func ErrorPage() Fault { return Fault{kind: errorPage} }

// ExternalKeyStore answers as KMS does to any failure of an external key store.
func ExternalKeyStore(because string) Fault {
	return ErrorCode(http.StatusBadRequest, "KMSInvalidStateException", "AWS KMS rejected the request "+because)
}

// Malformed answers with HTTP 200 and body, or by default with broken text.
func Malformed(body ...string) Fault {
	return Fault{kind: malformed, reply: apiError{message: cmp.Or(cmp.Or(body...), `{"Plaintext":<broken`)}}
}

// WrongPlaintext makes Decrypt succeed with one bit flipped.
func WrongPlaintext() Fault { return Fault{kind: wrongPlaintext} }

// Denial makes KMS answer as it does to a role that lacks the action.
func Denial() Fault { return Fault{kind: denial} }

// Only spares every other operation.
func (f Fault) Only(op Op) Fault {
	f.only = op
	return f
}

// ForShare strikes a random part, from 0 to 1, of the requests, and spares the
// rest. One seed strikes the same places in the order of arrival.
func (f Fault) ForShare(part float64, seed uint64) Fault {
	f.share = share.Of(part, seed)
	return f
}

// PastQuota spares the requests that a token bucket has room for. It holds one second's worth.
func (f Fault) PastQuota(perSecond int) Fault {
	f.quota = rate.NewLimiter(rate.Limit(perSecond), perSecond)
	return f
}

// After delays the answer to each request that the fault strikes.
func (f Fault) After(delay time.Duration) Fault {
	f.delay = delay
	return f
}

func (f Fault) strikes(op Op) bool {
	if (f.only != "" && f.only != op) || (f.quota != nil && f.quota.Allow()) {
		return false
	}
	return f.share.Picks()
}

type faultScope struct {
	service Service
	region  string
}

// SetFault sets the fault of a service in one region, or in AnyRegion. A
// region's own fault comes first.
func (s *Server) SetFault(service Service, region string, fault Fault) {
	s.changeFaults(func() { s.faults[faultScope{service, region}] = fault })
}

// ClearFaults undoes every SetFault.
func (s *Server) ClearFaults() { s.changeFaults(func() { clear(s.faults) }) }

func (s *Server) changeFaults(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	close(s.faultChanged)
	s.faultChanged = make(chan struct{})
}

// admit counts a request whose body has been read, and applies its fault. If
// that leaves the request to be served, it returns the fault and true.
func (s *Server) admit(w http.ResponseWriter, r *http.Request, service Service, op Op, region string) (Fault, bool) {
	s.record(op, region, r.Header)
	fault := s.outwaitHang(r, service, op, region)
	if fault.delay > 0 && !pause.For(r.Context(), fault.delay) {
		return fault, false
	}
	w.Header().Set("Date", s.now().UTC().Format(http.TimeFormat))
	w.Header().Set("X-Amzn-Requestid", newUUID())
	switch fault.kind {
	case hang, reset:
		standin.Reset(w)
	case errorReply:
		fault.reply.write(w, service)
	case errorPage:
		w.Header().Del("X-Amzn-Requestid")
		standin.Write(w, http.StatusForbidden, "text/html",
			"<html><body><h1>403 Forbidden</h1><code>AccessDenied</code></body></html>")
	case malformed:
		_, _ = io.WriteString(w, fault.reply.message)
	default:
		return fault, true
	}
	return fault, false
}

// outwaitHang returns a hang only if the client has left.
func (s *Server) outwaitHang(r *http.Request, service Service, op Op, region string) Fault {
	for {
		s.mu.Lock()
		fault := cmp.Or(s.faults[faultScope{service, region}], s.faults[faultScope{service, AnyRegion}])
		changed := s.faultChanged
		s.mu.Unlock()
		if !fault.strikes(op) {
			return Fault{}
		}
		if fault.kind != hang {
			return fault
		}
		select {
		case <-changed:
		case <-r.Context().Done():
			return fault
		}
	}
}
