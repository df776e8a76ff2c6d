// Package fakeazure is a loopback stand-in for Azure Key Vault, Microsoft Entra
// and the managed identity endpoint, for tests that use the real Azure SDK.
//
//	fake := fakeazure.Start(t)
//	fake.Rotate("k8s") // Creates the key.
//	backend, err := azurekv.New(fake.Config("k8s"))
//
// The vault is named under the reserved domain .test, so a request that missed
// its endpoint could reach nothing. All methods are safe for concurrent use.
package fakeazure

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends/azurekv"
)

// The names that the stand-in answers to.
const (
	VaultHost = "kms.vault.azure.test"
	HSMHost   = "kms.managedhsm.azure.test"
	TenantID  = "11111111-1111-1111-1111-111111111111"
	ClientID  = "22222222-2222-2222-2222-222222222222"
)

// Service is one of the stand-ins. Each has its own port.
type Service int

// The services.
const (
	Vault Service = iota
	Entra
	Metadata
	serviceCount
)

// Server runs the services until its test ends.
type Server struct {
	// CAFile holds the certificate of Vault and Entra.
	CAFile string

	t       testing.TB
	servers [serviceCount]*httptest.Server
	closing chan struct{}

	mu          sync.Mutex
	faults      [serviceCount]Fault
	connections atomic.Int32
	requests    [serviceCount]int
	keys        map[string]*key
	denied      map[string]bool
	// secrets, assertions and certificates are what the application may log in with.
	secrets, assertions map[string]bool
	certificates        []*x509.Certificate
	tokens              map[string]grant
	logins              int
	tokenLife           time.Duration
}

// Start starts the services, with no key yet.
func Start(t testing.TB) *Server {
	t.Helper()
	s := &Server{
		t: t, closing: make(chan struct{}), tokenLife: time.Hour,
		keys: map[string]*key{}, denied: map[string]bool{},
		secrets: map[string]bool{}, assertions: map[string]bool{}, tokens: map[string]grant{},
	}
	certificate := s.serverCertificate()
	for service, handler := range map[Service]http.Handler{Vault: s.vault(), Entra: s.entra(), Metadata: s.metadata()} {
		server := httptest.NewUnstartedServer(s.withFaults(service, handler))
		server.Config.ErrorLog = log.New(io.Discard, "", 0)
		server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew && service == Vault {
				s.connections.Add(1)
			}
		}
		s.servers[service] = server
		if service == Metadata {
			server.Start()
		} else {
			server.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
			server.StartTLS()
		}
		t.Cleanup(server.Close)
	}
	t.Cleanup(func() { close(s.closing) })
	return s
}

// Connections counts the connections so far to the vault. Those of a login end with it.
func (s *Server) Connections() int { return int(s.connections.Load()) }

// URL returns a service's address.
func (s *Server) URL(service Service) string { return s.servers[service].URL }

// Config returns the settings of a backend on the named key, with a client secret.
func (s *Server) Config(name string) azurekv.Config {
	return azurekv.Config{
		Key:           "https://" + VaultHost + "/keys/" + name,
		Endpoint:      s.URL(Vault),
		AuthorityHost: s.URL(Entra),
		CAFile:        s.CAFile,
		ClientSecret:  &azurekv.ClientSecret{TenantID: TenantID, ClientID: ClientID, SecretFile: s.NewSecretFile()},
	}
}

func (s *Server) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *Server) writeFile(data []byte) string {
	path := filepath.Join(s.t.TempDir(), rand.Text())
	s.must(os.WriteFile(path, data, 0o600))
	return path
}

func writeJSON[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have left.
}
