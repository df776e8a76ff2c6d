package fakeazure

import (
	"crypto/rand"
	"io"
	"maps"
	"net/http"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// Fault is an answer that a service gives to every request.
type Fault struct {
	Status int
	Body   string
	Header http.Header
	// Hang leaves requests unanswered instead.
	Hang bool
}

// Unavailable is the vault's answer in an outage.
func Unavailable() Fault {
	return Fault{
		Status: http.StatusServiceUnavailable,
		Body:   `{"error":{"code":"ServiceUnavailable","message":"Try again."}}`,
	}
}

// Throttled is the vault's answer past its request limit.
func Throttled() Fault {
	return Fault{
		Status: http.StatusTooManyRequests,
		Body:   `{"error":{"code":"Throttled","message":"Too many requests."}}`,
		Header: http.Header{"Retry-After": {"1"}},
	}
}

// ErrorPage is the answer of a proxy that blocks the request.
func ErrorPage() Fault {
	return Fault{
		Status: http.StatusForbidden,
		Body:   "<html><body><h1>403 Forbidden</h1>Access denied.</body></html>",
		Header: http.Header{"Content-Type": {"text/html"}},
	}
}

// Fail makes a service answer with fault.
func (s *Server) Fail(service Service, fault Fault) (undo func()) {
	return s.mu.Toggle(func(on bool) {
		s.faults[service] = Fault{}
		if on {
			s.faults[service] = fault
		}
	})
}

// Deny withdraws the permission for operations: wrapKey, unwrapKey or decrypt.
func (s *Server) Deny(operations ...string) (undo func()) {
	return s.mu.Toggle(func(on bool) {
		for _, operation := range operations {
			s.denied[operation] = on
		}
	})
}

// Requests counts all that a service has got, challenged ones included.
func (s *Server) Requests(service Service) int { return int(s.requests[service].Load()) }

func (s *Server) withFaults(service Service, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var fault Fault
		s.mu.Do(func() {
			s.requests[service].Add(1)
			fault = s.faults[service]
		})
		w.Header().Set("x-ms-request-id", rand.Text())
		switch {
		case fault.Hang:
			standin.Hang(r)
		case fault.Status != 0:
			w.Header().Set("Content-Type", "application/json")
			maps.Copy(w.Header(), fault.Header)
			w.WriteHeader(fault.Status)
			_, _ = io.WriteString(w, fault.Body)
		default:
			next.ServeHTTP(w, r)
		}
	})
}
