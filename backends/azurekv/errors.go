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
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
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

func sortKeyError(err error, op operation) *backends.Error {
	reply, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok {
		return unanswered(err, reachVault)
	}
	code := codeOf(reply)
	e := meaning(code, op)
	e.Code = code
	return e
}

// codeOf returns the known code that best explains a reply, or else its HTTP status.
func codeOf(reply *azcore.ResponseError) string {
	var body struct {
		Error struct {
			Code, Message string
			InnerError    struct{ Code string }
		}
	}
	if text, err := runtime.Payload(reply.RawResponse); err == nil {
		_ = json.Unmarshal(text, &body) // Anything else has no code, and so is an outage.
	}
	r := body.Error
	if reply.StatusCode == http.StatusBadRequest && r.Code != "" {
		return "BadParameter" // Whatever the code, or its variety would describe a padding fault.
	}
	// Some codes only the message shows. Without them a key's state could pass for a denial, which may end the process.
	phrases := map[string][]string{
		"KeyDisabled":           {"disabled key"},
		keyExpired:              {"expired key"},
		keyNotYetValid:          {"'not before'", "not yet valid"},
		"KeyOperationForbidden": {"not permitted on this key"},
	}
	says := func(phrase string) bool { return strings.Contains(r.Message, phrase) }
	// The first that fits decides.
	known := map[int][]string{
		http.StatusBadRequest:   {"BadParameter"},
		http.StatusUnauthorized: {"Unauthorized"},
		http.StatusNotFound:     {"KeyNotFound", "VaultNotFound"},
		http.StatusForbidden: {
			"KeyDisabled", keyExpired, keyNotYetValid, "KeyOperationForbidden", "ForbiddenByFirewall",
			"ForbiddenByConnection", "ForbiddenByRbac", "ForbiddenByPolicy", "AccessDenied", "Forbidden",
		},
	}
	for _, code := range known[reply.StatusCode] {
		if code == r.Code || code == r.InnerError.Code || slices.ContainsFunc(phrases[code], says) {
			return code
		}
	}
	return "HTTP " + strconv.Itoa(reply.StatusCode)
}

func meaning(code string, op operation) *backends.Error {
	switch code {
	case "BadParameter":
		if op == wrapKey {
			return fail.BadRequest("the key cannot wrap this with RSA-OAEP-256", "use a key of type RSA or RSA-HSM")
		}
		return fail.BadRequest(undecryptable, "")
	case "Unauthorized":
		return fail.BadCredentials("the vault does not accept the token",
			"log in to the tenant that the vault belongs to")
	case "KeyDisabled":
		return fail.KeyUnusable("the key version is disabled", "enable it")
	case keyExpired, keyNotYetValid:
		e := fail.KeyUnusable("the key version has expired or is not valid yet", "rotate the key, or change its dates")
		e.StillUnwraps = op == wrapKey
		return e
	case "KeyOperationForbidden":
		return fail.KeyUnusable("the key does not permit the operation",
			"use an RSA key with "+string(op)+" among its permitted operations")
	case "ForbiddenByFirewall", "ForbiddenByConnection":
		return fail.Denied("the vault's network rules refuse this node",
			"allow the node's address, or use a private endpoint")
	case "ForbiddenByRbac", "ForbiddenByPolicy", "AccessDenied", "Forbidden":
		return fail.Denied("permission denied", "grant "+string(op)+" on the key, by a role or an access policy")
	case "KeyNotFound", "VaultNotFound":
		return fail.KeyMissing("the key or its version does not exist",
			"check key, or recover the deleted key; a new key of that name opens no old data")
	case "HTTP 429":
		return fail.Throttled("the vault is throttling calls", "move its other users to another vault")
	}
	return fail.Outage("the request failed", "see the vault's diagnostic log, or that of a proxy before it")
}

// unanswered keeps only causes that cannot hold bytes of a reply.
func unanswered(err error, cure string) *backends.Error {
	if transport.Untrusted(err) {
		cure = "give the gateway the system's root certificates, or set caFile"
	}
	return &backends.Error{Err: cmp.Or(transport.Cause(err), errMalformed), Cure: cure}
}
