//go:build !awsonly

package vault

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/vault/api"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// Vault or a proxy may echo a request, so a reply's text is only ever matched,
// never quoted.

const cureOfSilence = "check address, and that Vault answers there"

var errMalformed = errors.New("the reply is not what Vault would send")

// refusal is a reply with an error status. Its zero value stands for no reply.
type refusal struct {
	status   int
	messages []string
}

func refusalOf(err error) (r refusal) {
	if e, ok := errors.AsType[*api.ResponseError](err); ok {
		r.status = e.StatusCode
		if !e.RawError {
			r.messages = e.Errors
		}
	}
	return r
}

func (r refusal) says(phrases ...string) bool {
	text := strings.ToLower(strings.Join(r.messages, "\n"))
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}

// isDenial reports whether Vault itself has refused. A proxy's 403 has other words.
func (r refusal) isDenial() bool {
	refused := r.status == http.StatusForbidden || r.status == http.StatusUnauthorized
	return refused && r.says("permission denied", "invalid token", "bad token", "not authorized")
}

// isOfSecretID reports whether a login has failed in the way that counts toward Vault's user
// lockout. A role that is locked already is told "permission denied", and that does not count.
func (r refusal) isOfSecretID() bool { return r.says("invalid role or secret id", "invalid secret id") }

// isFromSecondary reports whether a disaster-recovery secondary, which serves no client, has answered.
func (r refusal) isFromSecondary() bool { return r.says("path disabled in replication") }

// sortError gives a refusal to meaning, and sorts any other failure itself.
func sortError(err error, meaning func(refusal) *backends.Error) *backends.Error {
	r := refusalOf(err)
	switch {
	case r.status != 0:
		e := meaning(r)
		e.Code, e.Throttled = "HTTP "+strconv.Itoa(r.status), r.status == http.StatusTooManyRequests
		return e
	case errors.Is(err, errMalformed):
		return &backends.Error{Err: errMalformed, Cure: cureOfSilence}
	case transport.Untrusted(err):
		const cure = "set caFile to the CA of Vault's certificate, and use a name that it covers"
		return &backends.Error{Err: transport.Cause(err), Cure: cure}
	}
	return &backends.Error{Err: cmp.Or(transport.Cause(err), transport.ErrNoReply), Cure: cureOfSilence}
}

func (r refusal) ofTransit(operation, path string) *backends.Error {
	invalid := r.status == http.StatusBadRequest
	switch {
	case r.isFromSecondary():
	case r.status == http.StatusForbidden && r.says("invalid token", "bad token"):
		return fail.BadCredentials("the token is expired, revoked or unknown",
			`supply a live token whose policy grants "update" on `+path)
	case r.isDenial():
		return fail.Denied("permission denied",
			`grant "update" on `+path+" in the token's policy, and check that the token is live")
	case r.status == http.StatusNotFound && r.says("no handler for route", "unsupported path", "namespace not found"):
		return fail.KeyMissing("no Transit engine serves "+path, "check mount and namespace")
	case invalid && r.says("key not found", "soft-deleted"):
		return fail.KeyMissing("the key does not exist",
			"check its name or restore it from a backup; a new key of that name opens no old data")
	case (invalid || r.status == http.StatusInternalServerError) &&
		r.says("not supported for key type", "key derivation"):
		return fail.KeyUnusable("the key cannot encrypt, or needs a context",
			"use a key of type aes256-gcm96 that is not derived")
	case invalid && operation == "decrypt" && r.says("too old"):
		retired := fail.BadRequest("the data is under a retired version of the key",
			"lower the key's min_decryption_version")
		retired.Retired = true
		return retired
	case invalid && operation == "decrypt" && len(r.messages) > 0,
		operation == "decrypt" && r.says("invalid ciphertext", "decryption error"):
		return fail.BadRequest("the data is damaged or under another key", "")
	}
	return r.outage()
}

func (r refusal) ofLogin() *backends.Error {
	switch {
	case r.isFromSecondary():
	case r.status == http.StatusBadRequest && r.says("fetching keys", "error configuring token validator"):
		return fail.Outage("Vault cannot get the keys of the JWT's issuer", "check that Vault reaches the issuer")
	case r.status == http.StatusBadRequest && r.says("not yet valid", "issued in the future"):
		return fail.ClockSkew("the credential is not valid yet", "check the clocks")
	case r.status == http.StatusBadRequest && len(r.messages) > 0, r.isDenial(), r.isOfSecretID(),
		r.says("no handler for route", "failed to match all constraints"):
		return fail.BadCredentials("Vault refused the login",
			"check the login's mount and role, that its credential has not expired, and sys/locked-users")
	}
	return r.outage()
}

func (r refusal) outage() *backends.Error {
	switch {
	case r.status == http.StatusTooManyRequests:
		return fail.Throttled("Vault is throttling calls", "raise its rate limit quota")
	case r.isFromSecondary():
		return fail.Outage("the server is a disaster-recovery secondary",
			"set address to the primary, or promote this one")
	case r.says("is sealed"):
		return fail.Outage("Vault is sealed", "unseal it")
	case r.status < http.StatusBadRequest, r.says("standby", "node not active"):
		return fail.Outage("the server is a standby, or redirects",
			"set address to the active node, or to one that forwards requests")
	default:
		return fail.Outage("the request failed", "see the log of Vault, or of a proxy before it")
	}
}
