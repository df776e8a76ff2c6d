// Package fakeaws is a loopback stand-in for AWS KMS, STS, the EC2 metadata
// service and the Pod Identity agent, with faults that can be switched on and
// off. It serves tests and benchmarks that use the real AWS SDK.
//
//	fake, err := fakeaws.New(fakeaws.Options{})
//	defer fake.Close()
//	key := fake.CreateKey(fakeaws.KeySpec{})
//	cmd := exec.Command("kms-gateway", "--key", key.ARN)
//	cmd.Env = fake.Env()
//
// A client starts as NodeRole, through the metadata service, and every role may
// do everything until it is denied. Requests are checked for their access key,
// session token and date, but signatures are not verified.
//
// All methods are safe for concurrent use. Naming a key that was never created
// is a bug in the caller, and panics.
package fakeaws

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// The defaults of keys, roles and the metadata service.
const (
	Region   = "us-east-1"
	Account  = "111122223333"
	NodeRole = "node"
)

// Service is one of the stand-ins. Each has its own port.
type Service int

// The services.
const (
	KMS Service = iota
	STS
	Metadata
	PodIdentity
	serviceCount
)

// Options configure a Server. The zero value is plain HTTP with no delay.
type Options struct {
	// TLS serves KMS and STS over HTTPS, under the authority that CAPEM returns.
	TLS bool
	// Latency delays every KMS reply.
	Latency time.Duration
}

// Server is a running stand-in.
type Server struct {
	urls        [serviceCount]string
	connections [serviceCount]atomic.Int64
	closed      [serviceCount]atomic.Int64
	servers     []*http.Server
	authority   *authority
	clockOffset atomic.Int64

	mu sync.Mutex
	// keys and aliases are indexed by ARN, secrets by key id.
	keys    map[string]*regionalKey
	aliases map[string]*regionalKey
	secrets map[string]*keySecret
	// grants is indexed by access key; tokens maps a token to its role.
	grants       map[string]grant
	tokens       map[string]string
	denied       map[permission]bool
	ttl          time.Duration
	instance     instance
	faults       map[faultScope]Fault
	faultChanged chan struct{}
	latencies    map[string]time.Duration
	calls        map[callScope]int
	callsByKey   map[string]int
	headers      map[Op]http.Header
	sessionNames []string

	hidesDeniedKeys, tokensExpired bool
}

// New starts a Server on free loopback ports.
func New(opts Options) (*Server, error) {
	s := &Server{
		keys: map[string]*regionalKey{}, aliases: map[string]*regionalKey{}, secrets: map[string]*keySecret{},
		grants: map[string]grant{}, tokens: map[string]string{}, denied: map[permission]bool{}, ttl: time.Hour,
		instance: instance{role: NodeRole, region: Region, token: randomHex(16)},
		faults:   map[faultScope]Fault{}, faultChanged: make(chan struct{}),
		calls: map[callScope]int{}, callsByKey: map[string]int{}, headers: map[Op]http.Header{},
		latencies: map[string]time.Duration{AnyRegion: opts.Latency},
	}
	if opts.TLS {
		var err error
		s.authority, err = newAuthority()
		if err != nil {
			return nil, err
		}
	}
	handlers := [serviceCount]http.HandlerFunc{
		KMS: s.serveKMS, STS: s.serveSTS, Metadata: s.serveMetadata, PodIdentity: s.servePodIdentity,
	}
	for service, handler := range handlers {
		if err := s.listen(Service(service), handler); err != nil {
			s.Close()
			return nil, err
		}
	}
	return s, nil
}

func (s *Server) listen(service Service, handler http.Handler) error {
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	scheme := "http://"
	if s.authority != nil && (service == KMS || service == STS) {
		scheme = "https://"
		listener = tls.NewListener(listener, &tls.Config{
			Certificates: []tls.Certificate{s.authority.certificate}, MinVersion: tls.VersionTLS12,
		})
	}
	s.urls[service] = scheme + listener.Addr().String()
	server := &http.Server{
		Handler: handler, ReadHeaderTimeout: time.Minute,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				s.connections[service].Add(1)
			}
			if state == http.StateClosed || state == http.StateHijacked {
				s.closed[service].Add(1)
			}
		},
	}
	s.servers = append(s.servers, server)
	go func() {
		err := server.Serve(listener)
		if !errors.Is(err, http.ErrServerClosed) {
			panic(err)
		}
	}()
	return nil
}

// Close stops every service and drops its connections, hanging ones included.
func (s *Server) Close() {
	for _, server := range s.servers {
		_ = server.Close()
	}
	if s.authority != nil {
		_ = os.Remove(s.authority.file)
	}
}

// SetKeepAlives says whether a connection may stay open between requests.
func (s *Server) SetKeepAlives(on bool) {
	for _, server := range s.servers {
		server.SetKeepAlivesEnabled(on)
	}
}

// URL returns a service's endpoint.
func (s *Server) URL(service Service) string { return s.urls[service] }

// CAPEM returns the certificate to trust under Options.TLS, or else nil.
func (s *Server) CAPEM() []byte {
	if s.authority == nil {
		return nil
	}
	return s.authority.pem
}

// Env returns a whole environment, as KEY=VALUE, under which the SDK reaches
// only this Server and reads no shared file. It names no region and no
// credentials, so both come from the metadata service unless more is appended.
func (s *Server) Env() []string {
	env := []string{
		// The first catches any other service, which then gets an error.
		"AWS_ENDPOINT_URL=" + s.urls[STS],
		"AWS_ENDPOINT_URL_KMS=" + s.urls[KMS],
		"AWS_ENDPOINT_URL_STS=" + s.urls[STS],
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + s.urls[Metadata],
		"AWS_CONFIG_FILE=" + os.DevNull,
		"AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
	if s.authority != nil {
		env = append(env, "AWS_CA_BUNDLE="+s.authority.file)
	}
	return env
}

// SetLatency changes the delay of KMS replies in the regions that have none of their own.
func (s *Server) SetLatency(d time.Duration) { s.SetLatencyIn(AnyRegion, d) }

// SetLatencyIn gives the KMS replies of one region a delay of their own. Zero takes it away.
func (s *Server) SetLatencyIn(region string, d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latencies[region] = d
}

func (s *Server) latencyIn(region string) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return cmp.Or(s.latencies[region], s.latencies[AnyRegion])
}

// SetClockOffset moves the clock of KMS and STS. They refuse a request that is
// dated more than five minutes from it.
func (s *Server) SetClockOffset(d time.Duration) { s.clockOffset.Store(int64(d)) }

func (s *Server) now() time.Time { return time.Now().Add(time.Duration(s.clockOffset.Load())) }
