package fakegcp

import (
	"crypto/rand"
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// Audience names the provider of the workload identity pool.
const Audience = "//iam.googleapis.com/projects/123/locations/global/workloadIdentityPools/pool/providers/provider"

// ServiceAccountKey returns a key file for an account, and voids its earlier one.
func (s *Server) ServiceAccountKey(account string) []byte {
	private := standin.NewRSA()
	s.mu.Do(func() { s.signers[account] = &private.PublicKey })
	return fmt.Appendf(nil,
		`{"type":"service_account","client_email":%s,"private_key_id":"1","private_key":%s,"token_uri":%s}`,
		quote(account), quote(string(standin.KeyPEM(private))), quote(s.URL()+"/token"))
}

// SubjectToken returns another issuer's token, which STS accepts as principal.
func (s *Server) SubjectToken(principal string) string {
	token := "subject." + rand.Text()
	s.mu.Do(func() { s.subjects[token] = principal })
	return token
}

// FederationConfig returns a credentials file that trades the subject token in
// tokenFile and then, unless account is empty, impersonates that.
func (s *Server) FederationConfig(tokenFile, account string) []byte {
	var impersonation string
	if account != "" {
		impersonation = s.URL() + "/v1/projects/-/serviceAccounts/" + account + ":generateAccessToken"
	}
	return fmt.Appendf(nil,
		`{"type":"external_account","audience":%s,"subject_token_type":"urn:ietf:params:oauth:token-type:jwt",`+
			`"token_url":%s,"service_account_impersonation_url":%s,"credential_source":{"file":%s}}`,
		quote(Audience), quote(s.URL()+"/v1/token"), quote(impersonation), quote(tokenFile))
}

// Deny takes all permissions from a principal, and returns its undoing.
func (s *Server) Deny(principal string) (undo func()) { return s.mark(s.denied, principal) }

// Disable voids a principal's tokens and gives it no new ones. It returns its undoing.
func (s *Server) Disable(principal string) (undo func()) { return s.mark(s.disabled, principal) }

func (s *Server) mark(set map[string]bool, principal string) (undo func()) {
	return s.mu.Toggle(func(on bool) { set[principal] = on })
}

// RevokeTokens voids every access token that has been issued.
func (s *Server) RevokeTokens() { s.mu.Do(func() { clear(s.tokens) }) }

// SetTokenTTL sets the life of new access tokens, which is an hour at first.
func (s *Server) SetTokenTTL(ttl time.Duration) { s.mu.Do(func() { s.ttl = ttl }) }

// SetClockOffset moves the clock by which signed assertions are judged.
func (s *Server) SetClockOffset(offset time.Duration) { s.mu.Do(func() { s.clockOffset = offset }) }
