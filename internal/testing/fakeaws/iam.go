package fakeaws

import (
	"net/http"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

const (
	maxSkew    = 5 * time.Minute
	dateLayout = "20060102T150405Z"
)

// Credentials are those of one session of a role.
type Credentials struct {
	AccessKeyID     string `json:"AccessKeyId" xml:"AccessKeyId"`
	SecretAccessKey string
	SessionToken    string
	Expiration      time.Time
}

// Env returns the variables that make the SDK use c, to append to [Server.Env].
func (c Credentials) Env() []string {
	return []string{
		"AWS_ACCESS_KEY_ID=" + c.AccessKeyID,
		"AWS_SECRET_ACCESS_KEY=" + c.SecretAccessKey,
		"AWS_SESSION_TOKEN=" + c.SessionToken,
	}
}

type grant struct {
	role, session, token string
	expires              time.Time
}

type permission struct {
	role string
	op   Op
}

// caller is who signed a request, and for where.
type caller struct{ role, session, region string }

// RoleARN returns the ARN of a role of Account. Other functions take its name.
func RoleARN(role string) string { return "arn:aws:iam::" + Account + ":role/" + role }

// Deny takes actions away from a role, at once and for all its sessions.
// AssumeRole is denied to the role that calls; AssumeRoleWithWebIdentity to the
// role that is asked for.
func (s *Server) Deny(role string, ops ...Op) { s.setDenied(role, ops, true) }

// Allow undoes Deny.
func (s *Server) Allow(role string, ops ...Op) { s.setDenied(role, ops, false) }

func (s *Server) setDenied(role string, ops []Op, denied bool) {
	if len(ops) == 0 {
		panic("fakeaws: name at least one action")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, op := range ops {
		s.denied[permission{roleName(role), op}] = denied
	}
}

// IssueCredentials starts a session of a role, for the environment, a profile
// or a credential_process.
func (s *Server) IssueCredentials(role string) Credentials {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.issue(role, "issued")
}

// IssueToken returns a web identity or Pod Identity token for a role.
func (s *Server) IssueToken(role string) string {
	token := "token-" + standin.RandomHex(16)
	s.mu.Do(func() { s.tokens[token] = roleName(role) })
	return token
}

// SetTokensExpired puts every token from IssueToken past its expiry, or undoes that.
func (s *Server) SetTokensExpired(expired bool) { s.mu.Do(func() { s.tokensExpired = expired }) }

// SetCredentialTTL sets the life of credentials issued from now on. It starts
// as one hour.
func (s *Server) SetCredentialTTL(ttl time.Duration) { s.mu.Do(func() { s.ttl = ttl }) }

// ExpireCredentials makes all credentials issued so far get ExpiredToken.
func (s *Server) ExpireCredentials() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for accessKey, g := range s.grants {
		g.expires = time.Time{}
		s.grants[accessKey] = g
	}
}

// RevokeCredentials makes all credentials issued so far unknown.
func (s *Server) RevokeCredentials() { s.mu.Do(func() { clear(s.grants) }) }

// issue makes credentials. s.mu is held.
func (s *Server) issue(role, session string) Credentials {
	c := Credentials{
		AccessKeyID:     "ASIA" + strings.ToUpper(standin.RandomHex(8)),
		SecretAccessKey: "secret-" + standin.RandomHex(16),
		SessionToken:    "session-" + standin.RandomHex(32),
		Expiration:      time.Now().Add(s.ttl).UTC(),
	}
	s.grants[c.AccessKeyID] = grant{roleName(role), session, c.SessionToken, c.Expiration}
	return c
}

func (s *Server) authenticate(r *http.Request, service Service) (caller, *apiError) {
	fail := func(kmsCode, stsCode, message string) (caller, *apiError) {
		if service == STS {
			return caller{}, &apiError{http.StatusForbidden, stsCode, message}
		}
		return caller{}, refuse(kmsCode, message)
	}
	accessKey, region := credentialScope(r)
	s.mu.Lock()
	g, known := s.grants[accessKey]
	s.mu.Unlock()
	date := r.Header.Get("X-Amz-Date")
	signed, _ := time.Parse(dateLayout, date)
	now := s.now().UTC()
	switch {
	case !known || g.token != r.Header.Get("X-Amz-Security-Token"):
		return fail("UnrecognizedClientException", "InvalidClientTokenId",
			"The security token included in the request is invalid.")
	case now.Sub(signed) > maxSkew:
		return fail("InvalidSignatureException", "SignatureDoesNotMatch",
			"Signature expired: "+date+" is now earlier than "+now.Add(-maxSkew).Format(dateLayout))
	case signed.Sub(now) > maxSkew:
		return fail("InvalidSignatureException", "SignatureDoesNotMatch",
			"Signature not yet current: "+date+" is still later than "+now.Add(maxSkew).Format(dateLayout))
	case time.Now().After(g.expires):
		return fail("ExpiredTokenException", "ExpiredToken",
			"The security token included in the request is expired")
	}
	return caller{g.role, g.session, region}, nil
}

func (c caller) arn() string {
	return "arn:" + partitionOf(c.region) + ":sts::" + Account + ":assumed-role/" + c.role + "/" + c.session
}

func (c caller) denial(code string, op Op, resource string) *apiError {
	return refuse(code, "User: "+c.arn()+" is not authorized to perform: "+string(op)+" on resource: "+resource+
		" because no identity-based policy allows the "+string(op)+" action")
}

// roleName drops all but the name from a role's ARN or path, as STS does.
func roleName(role string) string { return role[strings.LastIndexByte(role, '/')+1:] }
