package fakeazure

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

type grant struct {
	audience string
	expires  time.Time
}

// NewSecretFile registers a client secret and returns the path of a file that holds it.
func (s *Server) NewSecretFile() string { return s.register(s.secrets) }

// NewTokenFile does the same for a federated token.
func (s *Server) NewTokenFile() string { return s.register(s.assertions) }

// NewCertificateFiles registers a certificate for the application, and returns
// the paths of it and its key.
func (s *Server) NewCertificateFiles() (certFile, keyFile string) {
	private := standin.NewRSA()
	s.mu.Do(func() { s.signers = append(s.signers, &private.PublicKey) })
	key := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(private)})
	return s.writeFile(standin.CertificatePEM(standin.SelfSign(private))), s.writeFile(key)
}

func (s *Server) register(accepted map[string]bool) string {
	value := rand.Text() + "~&=+"
	s.mu.Do(func() { accepted[value] = true })
	return s.writeFile([]byte(value + "\n"))
}

// RevokeCredentials forgets every secret, federated token and certificate.
func (s *Server) RevokeCredentials() {
	s.mu.Do(func() { clear(s.secrets); clear(s.assertions); s.signers = nil })
}

// RevokeTokens makes the vault reject every access token issued so far.
func (s *Server) RevokeTokens() { s.mu.Do(func() { clear(s.tokens) }) }

// SetTokenLife sets how long new access tokens last; at first an hour.
func (s *Server) SetTokenLife(life time.Duration) { s.mu.Do(func() { s.tokenLife = life }) }

// Logins counts the access tokens issued.
func (s *Server) Logins() int { return int(s.logins.Load()) }

func (s *Server) entra() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{tenant}/v2.0/.well-known/openid-configuration", func(w http.ResponseWriter, r *http.Request) {
		if r.PathValue("tenant") != TenantID {
			refuseLogin(w, http.StatusBadRequest, "invalid_tenant", 90002)
			return
		}
		base := s.URL(Entra) + "/" + TenantID
		writeJSON(w, http.StatusOK, map[string]string{
			"issuer":                 base + "/v2.0",
			"token_endpoint":         base + "/oauth2/v2.0/token",
			"authorization_endpoint": base + "/oauth2/v2.0/authorize",
		})
	})
	mux.HandleFunc("POST /"+TenantID+"/oauth2/v2.0/token", func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, 1<<20)
		audience, _, isDefault := strings.Cut(r.PostFormValue("scope"), "/.default")
		switch number := s.checkCredential(r); {
		case r.PostFormValue("grant_type") != "client_credentials" || !isDefault:
			refuseLogin(w, http.StatusBadRequest, "invalid_scope", 1002012)
		case r.PostFormValue("client_id") != ClientID:
			refuseLogin(w, http.StatusBadRequest, "unauthorized_client", 700016)
		case number != 0:
			refuseLogin(w, http.StatusUnauthorized, "invalid_client", number)
		default:
			s.issue(w, audience)
		}
	})
	return mux
}

// checkCredential returns the AADSTS number of its refusal, or 0.
func (s *Server) checkCredential(r *http.Request) int {
	secret, assertion := r.PostFormValue("client_secret"), r.PostFormValue("client_assertion")
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.secrets[secret], s.assertions[assertion]:
		return 0
	case secret != "":
		return 7000215
	}
	for _, signer := range s.signers {
		_, err := jwt.Parse(assertion, func(*jwt.Token) (any, error) { return signer, nil },
			jwt.WithValidMethods([]string{"RS256", "PS256"}), jwt.WithAudience(s.URL(Entra)+r.URL.Path),
			jwt.WithSubject(ClientID), jwt.WithExpirationRequired())
		if err == nil {
			return 0
		}
	}
	return 700027
}

// metadata has a system-assigned identity, and ClientID as a user-assigned one.
func (s *Server) metadata() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metadata/identity/oauth2/token", func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		id := query.Get("client_id")
		if r.Header.Get("Metadata") != "true" || (id != "" && id != ClientID) || query.Has("claims") {
			writeJSON(w, http.StatusBadRequest, map[string]string{
				"error":             "invalid_request",
				"error_description": "Identity not found",
			})
			return
		}
		s.issue(w, query.Get("resource"))
	})
	return mux
}

func (s *Server) issue(w http.ResponseWriter, audience string) {
	s.logins.Add(1)
	token, life := rand.Text(), time.Duration(0)
	s.mu.Do(func() {
		life = s.tokenLife
		s.tokens[token] = grant{audience, time.Now().Add(life)}
	})
	writeJSON(w, http.StatusOK, map[string]string{
		"token_type":   "Bearer",
		"access_token": token,
		"expires_in":   strconv.Itoa(int(life.Seconds())),
	})
}

func refuseLogin(w http.ResponseWriter, status int, name string, number int) {
	writeJSON(w, status, struct {
		Name    string `json:"error"`
		Numbers []int  `json:"error_codes"`
	}{name, []int{number}})
}
