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
	"github.com/kmsgateway/kms-gateway/backends/internal/netcause"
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

func (r refusal) as(kind backends.Kind, cause, cure string) *backends.Error {
	return &backends.Error{
		Kind: kind, Throttled: r.status == http.StatusTooManyRequests,
		Code: "HTTP " + strconv.Itoa(r.status), Err: errors.New(cause), Cure: cure,
	}
}

func (r refusal) badCredentials(cause, cure string) *backends.Error {
	e := r.as(backends.Denied, cause, cure)
	e.BadCredentials = true
	return e
}

func sortTransit(err error, operation, path string) *backends.Error {
	r := refusalOf(err)
	invalid := r.status == http.StatusBadRequest
	switch {
	case r.isFromSecondary():
	case r.status == http.StatusForbidden && r.says("invalid token", "bad token"):
		return r.badCredentials("the token is expired, revoked or unknown",
			`supply a live token whose policy grants "update" on `+path)
	case r.isDenial():
		return r.as(backends.Denied, "permission denied",
			`grant "update" on `+path+" in the token's policy, and check that the token is live")
	case r.status == http.StatusNotFound && r.says("no handler for route", "unsupported path", "namespace not found"):
		return r.as(backends.KeyUnusable, "no Transit engine serves "+path, "check mount and namespace").OfMissingKey()
	case invalid && r.says("key not found", "soft-deleted"):
		return r.as(backends.KeyUnusable, "the key does not exist",
			"check its name or restore it from a backup; a new key of that name opens no old data").OfMissingKey()
	case (invalid || r.status == http.StatusInternalServerError) &&
		r.says("not supported for key type", "key derivation"):
		return r.as(backends.KeyUnusable, "the key cannot encrypt, or needs a context",
			"use a key of type aes256-gcm96 that is not derived")
	case invalid && operation == "decrypt" && r.says("too old"):
		retired := r.as(backends.BadRequest, "the data is under a retired version of the key",
			"lower the key's min_decryption_version")
		retired.Retired = true
		return retired
	case invalid && operation == "decrypt" && len(r.messages) > 0,
		operation == "decrypt" && r.says("invalid ciphertext", "decryption error"):
		return r.as(backends.BadRequest, "the data is damaged or under another key", "")
	}
	return outage(err)
}

func sortLogin(err error) *backends.Error {
	r := refusalOf(err)
	switch {
	case r.isFromSecondary():
	case r.status == http.StatusBadRequest && r.says("fetching keys", "error configuring token validator"):
		return r.as(backends.Outage, "Vault cannot get the keys of the JWT's issuer",
			"check that Vault reaches the issuer")
	case r.status == http.StatusBadRequest && r.says("not yet valid", "issued in the future"):
		e := r.as(backends.Outage, "the credential is not valid yet", "check the clocks")
		e.ClockSkew = true
		return e
	case r.status == http.StatusBadRequest && len(r.messages) > 0, r.isDenial(), r.isOfSecretID(),
		r.says("no handler for route", "failed to match all constraints"):
		return r.badCredentials("Vault refused the login",
			"check the login's mount and role, that its credential has not expired, and sys/locked-users")
	}
	return outage(err)
}

func outage(err error) *backends.Error {
	switch r := refusalOf(err); {
	case r.status == 0:
		return unanswered(err)
	case r.status == http.StatusTooManyRequests:
		return r.as(backends.Outage, "Vault is throttling calls", "raise its rate limit quota")
	case r.isFromSecondary():
		return r.as(backends.Outage, "the server is a disaster-recovery secondary",
			"set address to the primary, or promote this one")
	case r.says("is sealed"):
		return r.as(backends.Outage, "Vault is sealed", "unseal it")
	case r.status < http.StatusBadRequest, r.says("standby", "node not active"):
		return r.as(backends.Outage, "the server is a standby, or redirects",
			"set address to the active node, or to one that forwards requests")
	default:
		return r.as(backends.Outage, "the request failed", "see the log of Vault, or of a proxy before it")
	}
}

func unanswered(err error) *backends.Error {
	if errors.Is(err, errMalformed) {
		return &backends.Error{Err: errMalformed, Cure: cureOfSilence}
	} else if netcause.Untrusted(err) {
		return &backends.Error{
			Err:  netcause.Of(err),
			Cure: "set caFile to the CA of Vault's certificate, and use a name that it covers",
		}
	}
	return &backends.Error{Err: cmp.Or(netcause.Of(err), netcause.ErrNoReply), Cure: cureOfSilence}
}
