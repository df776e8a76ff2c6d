// Package fakegcp is a loopback stand-in for Cloud KMS, Google's token, STS and
// impersonation endpoints, and the metadata server, with faults that can be
// switched on and off. It serves tests that use the real Google SDK.
//
//	fake := fakegcp.New()
//	defer fake.Close()
//	cfg := gcpkms.Config{Key: fake.CreateKey(), Endpoint: fake.URL()}
//	cmd.Env = fake.Env()
//
// A client starts as NodeAccount, through the metadata server, and every account
// may do everything until it is denied. Cloud KMS takes its routes and messages
// from Google's published service definition.
//
// All methods are safe for concurrent use. Naming a key or version that was
// never created is a bug in the caller, and panics.
package fakegcp

import (
	"crypto/rsa"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// NodeAccount is the service account of the metadata server.
const NodeAccount = "node@project.iam.gserviceaccount.com"

// Service is one of the stand-ins. All share one port.
type Service int

// The services.
const (
	KMS Service = iota
	// Token trades a service account's signed assertion for an access token.
	Token
	// STS trades another issuer's token for an access token.
	STS
	// Impersonation trades an access token for a service account's.
	Impersonation
	Metadata
	serviceCount
)

// Server is a running stand-in.
type Server struct {
	http *standin.Server

	mu   standin.Mutex
	keys map[string]*key
	// tokens is indexed by access token, signers by account; subjects maps
	// another issuer's token to its principal.
	tokens      map[string]grant
	signers     map[string]*rsa.PublicKey
	subjects    map[string]string
	denied      map[string]bool
	disabled    map[string]bool
	ttl         time.Duration
	clockOffset time.Duration
	faults      [serviceCount]Fault
	calls       [serviceCount]int
	headers     [serviceCount]http.Header
}

// handler serves a request whose body has been read. Server.mu is held.
type handler func(r *http.Request, body []byte) reply

// reply is an HTTP status and a body.
type reply struct {
	status int
	body   string
}

// New starts a Server on a free loopback port.
func New() *Server {
	s := &Server{
		keys:     map[string]*key{},
		tokens:   map[string]grant{},
		signers:  map[string]*rsa.PublicKey{},
		subjects: map[string]string{},
		denied:   map[string]bool{},
		disabled: map[string]bool{},
		ttl:      time.Hour,
	}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/projects/", s.serve(KMS, s.kmsRoutes()))
	mux.Handle("POST /token", s.serve(Token, s.tradeAssertion))
	mux.Handle("POST /v1/token", s.serve(STS, s.tradeSubjectToken))
	mux.Handle("POST /v1/projects/-/serviceAccounts/{call}", s.serve(Impersonation, s.impersonate))
	mux.Handle("GET /computeMetadata/v1/instance/service-accounts/default/{item}", s.serve(Metadata, s.metadata))
	s.http = standin.Serve(mux)
	return s
}

// Close stops the Server and drops its connections, hanging ones included.
func (s *Server) Close() { s.http.Close() }

// URL is the endpoint of every service.
func (s *Server) URL() string { return s.http.URL }

// Env returns variables, as KEY=VALUE, under which default credentials come
// from this Server's metadata service and from no file.
func (s *Server) Env() []string {
	return []string{
		"GCE_METADATA_HOST=" + s.http.Listener.Addr().String(), "GOOGLE_APPLICATION_CREDENTIALS=", "HOME=" + os.DevNull,
	}
}

// Calls returns how many requests a service has had.
func (s *Server) Calls(service Service) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[service]
}

// LastHeader returns the header of a service's latest request.
func (s *Server) LastHeader(service Service) http.Header {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.headers[service].Clone()
}

func (s *Server) serve(service Service, handle handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		var fault Fault
		var answer reply
		s.mu.Do(func() {
			s.calls[service]++
			s.headers[service], fault = r.Header.Clone(), s.faults[service]
			answer = fault.reply
			if answer.status == 0 && !fault.hang {
				answer = handle(r, body)
			}
		})
		contentType := "application/json"
		switch {
		case fault.hang:
			standin.Hang(r)
		case fault.byProxy:
			contentType = "text/html"
		case service == Metadata:
			w.Header().Set("Metadata-Flavor", "Google")
		}
		standin.Write(w, answer.status, contentType, answer.body)
	}
}
