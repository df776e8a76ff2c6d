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
	"crypto/rsa"
	"encoding/json"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends/azurekv"
	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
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

	t        testing.TB
	servers  [serviceCount]*standin.Server
	requests [serviceCount]atomic.Int64
	logins   atomic.Int64

	mu     standin.Mutex
	faults [serviceCount]Fault
	keys   map[string]*key
	denied map[string]bool
	// secrets, assertions and the keys of certificates are what the application may log in with.
	secrets, assertions map[string]bool
	signers             []*rsa.PublicKey
	tokens              map[string]grant
	tokenLife           time.Duration
}

// Start starts the services, with no key yet.
func Start(t testing.TB) *Server {
	t.Helper()
	s := &Server{
		t: t, tokenLife: time.Hour,
		keys: map[string]*key{}, denied: map[string]bool{},
		secrets: map[string]bool{}, assertions: map[string]bool{}, tokens: map[string]grant{},
	}
	certificate := standin.NewCertificate(VaultHost, HSMHost)
	s.CAFile = s.writeFile(standin.CertificatePEM(certificate))
	s.servers[Vault] = standin.Serve(s.withFaults(Vault, http.HandlerFunc(s.serveVault)), certificate)
	s.servers[Entra] = standin.Serve(s.withFaults(Entra, s.entra()), certificate)
	s.servers[Metadata] = standin.Serve(s.withFaults(Metadata, s.metadata()))
	for _, server := range s.servers {
		t.Cleanup(server.Close)
	}
	return s
}

// Connections counts the connections so far to the vault. Those of a login end with it.
func (s *Server) Connections() int { return int(s.servers[Vault].Accepted.Load()) }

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

func (s *Server) writeFile(data []byte) string { return testbed.WriteFile(s.t, rand.Text(), data) }

func writeJSON[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have left.
}
