package fakeazure

import (
	"cmp"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"
)

type vaultError struct {
	status               int
	code, inner, message string
}

func (e *vaultError) write(w http.ResponseWriter) {
	type body struct {
		Code    string `json:"code"`
		Message string `json:"message,omitempty"`
		Inner   *body  `json:"innererror,omitempty"`
	}
	reply := body{Code: e.code, Message: e.message}
	if e.inner != "" {
		reply.Inner = &body{Code: e.inner}
	}
	writeJSON(w, e.status, map[string]body{"error": reply})
}

func badParameter(message string) *vaultError {
	return &vaultError{http.StatusBadRequest, "BadParameter", "", message}
}

func forbidden(inner, message string) *vaultError {
	return &vaultError{http.StatusForbidden, "Forbidden", inner, message}
}

// serveVault serves POST /keys/NAME[/VERSION]/OPERATION.
func (s *Server) serveVault(w http.ResponseWriter, r *http.Request) {
	_, domain, _ := strings.Cut(r.Host, ".")
	if !s.accepts(r, "https://"+domain) {
		w.Header().Set("WWW-Authenticate",
			fmt.Sprintf(`Bearer authorization="%s/%s", resource="https://%s"`, s.URL(Entra), TenantID, domain))
		refusal := vaultError{http.StatusUnauthorized, "Unauthorized", "", "AKV10000: the request lacks a valid token."}
		refusal.write(w)
		return
	}
	reply, refusal := s.operate(r)
	if refusal != nil {
		refusal.write(w)
		return
	}
	writeJSON(w, http.StatusOK, reply)
}

func (s *Server) accepts(r *http.Request, audience string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.tokens[strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")]
	return g.audience == audience && time.Now().Before(g.expires)
}

func (s *Server) operate(r *http.Request) (map[string]string, *vaultError) {
	parts := strings.FieldsFunc(r.URL.Path, func(c rune) bool { return c == '/' })
	if r.Method != http.MethodPost || len(parts) < 3 || len(parts) > 4 || parts[0] != "keys" ||
		!r.URL.Query().Has("api-version") {
		return nil, badParameter("The method, path or api-version is wrong.")
	}
	operation := map[string]string{
		"wrapkey":   "wrapKey",
		"unwrapkey": "unwrapKey",
		"decrypt":   "decrypt",
	}[parts[len(parts)-1]]
	private, id, refusal := s.find(parts[1], strings.Join(parts[2:len(parts)-1], ""), operation)
	if refusal != nil {
		return nil, refusal
	}
	var in struct{ Alg, Value string }
	if json.NewDecoder(r.Body).Decode(&in) != nil || (in.Alg != oaep && in.Alg != pkcs1) {
		return nil, badParameter("The body or its algorithm is wrong.")
	}
	value, err := base64.RawURLEncoding.DecodeString(in.Value)
	switch {
	case err != nil || len(value) == 0:
		return nil, badParameter("The value is not base64url.")
	case operation == "wrapKey":
		value, err = encrypt(&private.PublicKey, in.Alg, value)
	case len(value) != private.Size():
		return nil, badParameter("The value's length is wrong.")
	default:
		value, err = decrypt(private, in.Alg, value)
	}
	if err != nil {
		return nil, badParameter(err.Error())
	}
	return map[string]string{
		"kid":   "https://" + r.Host + "/keys/" + id,
		"value": base64.RawURLEncoding.EncodeToString(value),
	}, nil
}

// find returns a key's version, by default the latest, and its NAME/VERSION.
func (s *Server) find(name, version, operation string) (*rsa.PrivateKey, string, *vaultError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k := s.key(name)
	switch {
	case operation == "" || s.denied[operation]:
		return nil, "", forbidden("ForbiddenByRbac", "The caller is not authorized.")
	case k == nil || k.deleted || k.versions[cmp.Or(version, k.latest)] == nil:
		return nil, "", &vaultError{http.StatusNotFound, "KeyNotFound", "", "No such key."}
	}
	version = cmp.Or(version, k.latest)
	notAllowed := "Operation " + operation + " is not allowed "
	// The refusals for dates have no inner code, since Azure documents none.
	switch {
	case k.disabled:
		return nil, "", forbidden("KeyDisabled", notAllowed+"on a disabled key.")
	case operation == "wrapKey" && k.dates[version] == Expired:
		return nil, "", forbidden("", notAllowed+"on an expired key.")
	case operation == "wrapKey" && k.dates[version] == NotYetValid:
		return nil, "", forbidden("", notAllowed+"because the 'not before' constraint on this key is not met.")
	}
	return k.versions[version], k.name + "/" + version, nil
}
