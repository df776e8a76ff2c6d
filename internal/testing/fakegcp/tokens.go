package fakegcp

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
)

// TokenPrefix starts every access token, so that tests can look for leaks.
const TokenPrefix = "ya29."

const scope = "https://www.googleapis.com/auth/cloud-platform"

type grant struct {
	principal string
	expires   time.Time
}

func (s *Server) issue(principal string) string {
	token := TokenPrefix + rand.Text()
	s.tokens[token] = grant{principal, time.Now().Add(s.ttl)}
	return token
}

func (s *Server) tokenReply(principal string) reply {
	return reply{
		http.StatusOK,
		fmt.Sprintf(`{"access_token":%s,"token_type":"Bearer","expires_in":%d}`,
			quote(s.issue(principal)), s.ttl/time.Second),
	}
}

func (s *Server) authorize(r *http.Request, permission, resource string) (refusal reply, ok bool) {
	g, known := s.tokens[strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")]
	switch {
	case !known || time.Now().After(g.expires) || s.disabled[g.principal]:
		return rpcError(codes.Unauthenticated, "", "Request had invalid authentication credentials."), false
	case s.denied[g.principal], s.denied[permission]:
		return rpcError(codes.PermissionDenied, "IAM_PERMISSION_DENIED",
			"Permission '"+permission+"' denied on resource '"+resource+"' (or it may not exist)."), false
	}
	return refusal, true
}

// DenyAll takes one permission, such as "useToEncrypt", from every principal.
func (s *Server) DenyAll(permission string) (undo func()) {
	return s.mark(s.denied, "cloudkms.cryptoKeyVersions."+permission)
}

func (s *Server) tradeAssertion(_ *http.Request, body []byte) reply {
	form, _ := url.ParseQuery(string(body))
	parts := strings.Split(form.Get("assertion"), ".")
	if form.Get("grant_type") != "urn:ietf:params:oauth:grant-type:jwt-bearer" || len(parts) != 3 {
		return oauthError("invalid_request", "Bad Request")
	}
	var claims struct {
		Iss, Scope string
		Iat        int64
	}
	// What does not decode fails the signature.
	payload, _ := base64.RawURLEncoding.DecodeString(parts[1])
	signature, _ := base64.RawURLEncoding.DecodeString(parts[2])
	_ = json.Unmarshal(payload, &claims)
	signer, sum := s.signers[claims.Iss], sha256.Sum256([]byte(parts[0]+"."+parts[1]))
	switch {
	case signer == nil || s.disabled[claims.Iss] || rsa.VerifyPKCS1v15(signer, crypto.SHA256, sum[:], signature) != nil:
		return oauthError("invalid_grant", "Invalid JWT Signature.")
	case (time.Since(time.Unix(claims.Iat, 0)) + s.clockOffset).Abs() > time.Hour:
		return oauthError("invalid_grant",
			"Invalid JWT: Token must be a short-lived token (60 minutes) and in a reasonable timeframe.")
	case claims.Scope != scope:
		return oauthError("invalid_scope", "Invalid OAuth scope provided.")
	}
	return s.tokenReply(claims.Iss)
}

func (s *Server) tradeSubjectToken(_ *http.Request, body []byte) reply {
	form, _ := url.ParseQuery(string(body))
	principal, known := s.subjects[form.Get("subject_token")]
	switch {
	case form.Get("grant_type") != "urn:ietf:params:oauth:grant-type:token-exchange" || form.Get("scope") != scope:
		return oauthError("invalid_request", "Bad Request")
	case form.Get("audience") != Audience:
		return oauthError("invalid_target", "The audience is not a provider.")
	case !known || s.disabled[principal]:
		return oauthError("invalid_grant", "Unable to verify the ID Token signature.")
	}
	return s.tokenReply(principal)
}

func (s *Server) impersonate(r *http.Request, _ []byte) reply {
	account := strings.TrimSuffix(r.PathValue("call"), ":generateAccessToken")
	if refusal, ok := s.authorize(r, "iam.serviceAccounts.getAccessToken", account); !ok {
		return refusal
	}
	expiry := time.Now().Add(s.ttl).UTC().Format(time.RFC3339)
	return reply{
		http.StatusOK, fmt.Sprintf(`{"accessToken":%s,"expireTime":%s}`, quote(s.issue(account)), quote(expiry)),
	}
}

func (s *Server) metadata(r *http.Request, _ []byte) reply {
	switch item := r.PathValue("item"); {
	case r.Header.Get("Metadata-Flavor") != "Google":
		return reply{http.StatusForbidden, "Forbidden"}
	case item == "token" && s.disabled[NodeAccount]:
		return reply{http.StatusUnauthorized, `"Service account is deleted or disabled."`}
	case item == "token":
		return s.tokenReply(NodeAccount)
	case item == "email":
		return reply{http.StatusOK, NodeAccount}
	}
	return reply{http.StatusNotFound, "Not Found"}
}
