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
	"crypto/tls"
	"errors"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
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
	servers [serviceCount]*standin.Server
	// caFile holds caPEM. Both are empty without TLS.
	caPEM       []byte
	caFile      string
	clockOffset atomic.Int64

	mu standin.Mutex
	// keys is indexed by the ARN of a key or an alias, secrets by key id.
	keys    map[string]*regionalKey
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
		keys: map[string]*regionalKey{}, secrets: map[string]*keySecret{},
		grants: map[string]grant{}, tokens: map[string]string{}, denied: map[permission]bool{}, ttl: time.Hour,
		instance: instance{role: NodeRole, region: Region, token: standin.RandomHex(16)},
		faults:   map[faultScope]Fault{}, faultChanged: make(chan struct{}),
		calls: map[callScope]int{}, callsByKey: map[string]int{}, headers: map[Op]http.Header{},
		latencies: map[string]time.Duration{AnyRegion: opts.Latency},
	}
	var certificate []tls.Certificate
	if opts.TLS {
		certificate = append(certificate, standin.NewCertificate("localhost"))
		if err := s.writeCA(certificate[0]); err != nil {
			return nil, err
		}
	}
	s.servers[KMS] = standin.Serve(http.HandlerFunc(s.serveKMS), certificate...)
	s.servers[STS] = standin.Serve(http.HandlerFunc(s.serveSTS), certificate...)
	s.servers[Metadata] = standin.Serve(http.HandlerFunc(s.serveMetadata))
	s.servers[PodIdentity] = standin.Serve(http.HandlerFunc(s.servePodIdentity))
	return s, nil
}

func (s *Server) writeCA(certificate tls.Certificate) error {
	f, err := os.CreateTemp("", "fakeaws-ca-*.pem")
	if err != nil {
		return err
	}
	s.caPEM, s.caFile = standin.CertificatePEM(certificate), f.Name()
	_, err = f.Write(s.caPEM)
	err = errors.Join(err, f.Close())
	if err != nil {
		return errors.Join(err, os.Remove(s.caFile))
	}
	return nil
}

// Close stops every service and drops its connections, hanging ones included.
func (s *Server) Close() {
	for _, server := range s.servers {
		server.Close()
	}
	if s.caFile != "" {
		_ = os.Remove(s.caFile)
	}
}

// SetKeepAlives says whether a connection may stay open between requests.
func (s *Server) SetKeepAlives(on bool) {
	for _, server := range s.servers {
		server.Config.SetKeepAlivesEnabled(on)
	}
}

// URL returns a service's endpoint.
func (s *Server) URL(service Service) string { return s.servers[service].URL }

// CAPEM returns the certificate to trust under Options.TLS, or else nil.
func (s *Server) CAPEM() []byte { return s.caPEM }

// Env returns a whole environment, as KEY=VALUE, under which the SDK reaches
// only this Server and reads no shared file. It names no region and no
// credentials, so both come from the metadata service unless more is appended.
func (s *Server) Env() []string {
	env := []string{
		// The first catches any other service, which then gets an error.
		"AWS_ENDPOINT_URL=" + s.URL(STS),
		"AWS_ENDPOINT_URL_KMS=" + s.URL(KMS),
		"AWS_ENDPOINT_URL_STS=" + s.URL(STS),
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + s.URL(Metadata),
		"AWS_CONFIG_FILE=" + os.DevNull,
		"AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
	if s.caFile != "" {
		env = append(env, "AWS_CA_BUNDLE="+s.caFile)
	}
	return env
}

// SetLatency changes the delay of KMS replies in the regions that have none of their own.
func (s *Server) SetLatency(d time.Duration) { s.SetLatencyIn(AnyRegion, d) }

// SetLatencyIn gives the KMS replies of one region a delay of their own. Zero takes it away.
func (s *Server) SetLatencyIn(region string, d time.Duration) {
	s.mu.Do(func() { s.latencies[region] = d })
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
