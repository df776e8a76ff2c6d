//go:build !awsonly

package azurekv

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/netcause"
)

// A reply may echo a request or tell one padding fault from another, so its
// text is only ever matched, never quoted.

const (
	undecryptable = "the data is damaged or under another key"
	reachVault    = "check key and endpoint, and that the vault answers there"
)

// The codes of a key version that is outside its dates. It still unwraps.
const (
	keyExpired     = "KeyExpired"
	keyNotYetValid = "KeyNotYetValid"
)

var errMalformed = errors.New("the reply is not what Azure would send")

func malformed() *backends.Error { return &backends.Error{Err: errMalformed, Cure: reachVault} }

// refusal is Key Vault's error object.
type refusal struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	Inner   struct {
		Code string `json:"code"`
	} `json:"innererror"`
}

// rule gives the meaning of a status with one of the codes. The first that fits decides.
type rule struct {
	status      int
	codes       []string
	kind        backends.Kind
	cause, cure string
}

func rules(op operation) []rule {
	const forbidden = http.StatusForbidden
	invalid := rule{http.StatusBadRequest, []string{"BadParameter"}, backends.BadRequest, undecryptable, ""}
	if op == wrapKey {
		invalid.cause, invalid.cure = "the key cannot wrap this with RSA-OAEP-256", "use a key of type RSA or RSA-HSM"
	}
	return []rule{
		invalid,
		{
			http.StatusUnauthorized, []string{"Unauthorized"}, backends.Denied, "the vault does not accept the token",
			"log in to the tenant that the vault belongs to",
		},
		{forbidden, []string{"KeyDisabled"}, backends.KeyUnusable, "the key version is disabled", "enable it"},
		{
			forbidden, []string{keyExpired, keyNotYetValid}, backends.KeyUnusable,
			"the key version has expired or is not valid yet", "rotate the key, or change its dates",
		},
		{
			forbidden, []string{"KeyOperationForbidden"}, backends.KeyUnusable, "the key does not permit the operation",
			"use an RSA key with " + string(op) + " among its permitted operations",
		},
		{
			forbidden, []string{"ForbiddenByFirewall", "ForbiddenByConnection"}, backends.Denied,
			"the vault's network rules refuse this node", "allow the node's address, or use a private endpoint",
		},
		{
			forbidden, []string{"ForbiddenByRbac", "ForbiddenByPolicy", "AccessDenied", "Forbidden"}, backends.Denied,
			"permission denied", "grant " + string(op) + " on the key, by a role or an access policy",
		},
		{
			http.StatusNotFound, []string{"KeyNotFound", "VaultNotFound"}, backends.KeyUnusable,
			"the key or its version does not exist",
			"check key, or recover the deleted key; a new key of that name opens no old data",
		},
	}
}

func sortKeyError(err error, op operation) *backends.Error {
	reply, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok {
		return unanswered(err, reachVault)
	}
	r := refusalOf(reply.RawResponse)
	if reply.StatusCode == http.StatusBadRequest && r.Code != "" {
		// Whatever the code, or its variety would describe a padding fault.
		r = refusal{Code: "BadParameter"}
	}
	codes := r.codes()
	for _, rule := range rules(op) {
		for _, code := range rule.codes {
			if rule.status == reply.StatusCode && slices.Contains(codes, code) {
				return &backends.Error{
					Kind: rule.kind, BadCredentials: rule.status == http.StatusUnauthorized,
					StillUnwraps: op == wrapKey && (code == keyExpired || code == keyNotYetValid),
					Missing:      rule.status == http.StatusNotFound,
					Code:         code, Err: errors.New(rule.cause), Cure: rule.cure,
				}
			}
		}
	}
	e := &backends.Error{
		Code: "HTTP " + strconv.Itoa(reply.StatusCode),
		Err:  errors.New("the request failed"),
		Cure: "see the vault's diagnostic log, or that of a proxy before it",
	}
	e.Throttled = reply.StatusCode == http.StatusTooManyRequests
	if e.Throttled {
		e.Err, e.Cure = errors.New("the vault is throttling calls"), "move its other users to another vault"
	}
	return e
}

func refusalOf(response *http.Response) refusal {
	var reply struct {
		Error refusal `json:"error"`
	}
	if body, err := runtime.Payload(response); err == nil {
		_ = json.Unmarshal(body, &reply) // Anything else has no code, and so is an outage.
	}
	return reply.Error
}

// codes adds those that only the message shows. Without them a key's state
// could pass for a denial, which may end the process.
func (r refusal) codes() []string {
	codes := []string{r.Code, r.Inner.Code}
	for phrase, code := range map[string]string{
		"disabled key":              "KeyDisabled",
		"expired key":               keyExpired,
		"'not before'":              keyNotYetValid,
		"not yet valid":             keyNotYetValid,
		"not permitted on this key": "KeyOperationForbidden",
	} {
		if strings.Contains(r.Message, phrase) {
			codes = append(codes, code)
		}
	}
	return codes
}

// unanswered keeps only causes that cannot hold bytes of a reply.
func unanswered(err error, cure string) *backends.Error {
	if netcause.Untrusted(err) {
		cure = "give the gateway the system's root certificates, or set caFile"
	}
	return &backends.Error{Err: cmp.Or(netcause.Of(err), errMalformed), Cure: cure}
}
