package awskms

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

var (
	errMalformed      = errors.New("the reply is malformed")
	errRoleNotAllowed = errors.New("not attempted, because this is not one of the allowed roles")
)

const (
	codeAccessDenied = "AccessDeniedException"
	codeInvalidState = "KMSInvalidStateException"
	maxSkew          = 4 * time.Minute
	maxMessage       = 600
)

// sortError turns an SDK error into ours. It never wraps an error that may
// quote a reply or a request, since those hold plaintexts and tokens.
func sortError(err error, action, key string, id *identity) *backends.Error {
	e := &backends.Error{Action: action, Key: key, Principal: id.principal}
	if reply, ok := errors.AsType[*smithyhttp.ResponseError](err); ok {
		e.Throttled = reply.HTTPStatusCode() == http.StatusTooManyRequests
	}
	api, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		e.Err = transportCause(err)
		if transport.Untrusted(err) {
			e.Cure = "set AWS_CA_BUNDLE to the CA of the endpoint's certificate, and use a name that it covers"
		}
		return e
	}
	// A signature error goes on to print the signed request, token included.
	message, _, _ := strings.Cut(api.ErrorMessage(), "\n")
	if token := id.creds.SessionToken; token != "" {
		message = strings.ReplaceAll(message, token, "[token]")
	}
	message = strings.ToValidUTF8(message[:min(len(message), maxMessage)], "")
	if rest, ok := strings.CutPrefix(message, "User: arn:"); ok {
		who, _, _ := strings.Cut(rest, " ")
		e.Principal = "arn:" + who
	}
	e.Code, e.Err = api.ErrorCode(), errors.New(cmp.Or(message, "no detail given"))
	if _, ok := retry.DefaultThrottleErrorCodes[e.Code]; ok {
		e.Throttled = true
	}
	e.Kind, e.Cure = sortCode(e.Code, message, action)
	e.Missing = e.Code == "NotFoundException" || e.Code == "InvalidArnException"
	if fromExternalKeyStore(e) {
		e.Kind, e.Cure = backends.Outage, "check the external key store's proxy and key manager"
		e.Throttled = strings.Contains(message, "very high request rate")
	}
	if isSignatureCode(e.Code) && clockSkewed(err, message) {
		e.Kind, e.ClockSkew, e.Cure = backends.Outage, true, "set this node's clock"
	}
	e.BadCredentials = e.Kind == backends.Denied && (isStaleCode(e.Code) || e.Code == "InvalidIdentityToken")
	return e
}

// sortSourceError sorts a failure to get credentials, which can be the fault of
// neither the caller's input nor the key.
func sortSourceError(err error, action, key string, id *identity) *backends.Error {
	e := sortError(err, action, key, id)
	if e.Kind == backends.BadRequest || e.Kind == backends.KeyUnusable {
		e.Kind, e.Cure = backends.Outage, ""
	}
	return e
}

// sortAcquireError is sortSourceError for a call that would have given credentials.
// What mends itself is an outage: a false denial stops every node at once.
func sortAcquireError(err error, action, key string, id *identity) *backends.Error {
	e := sortSourceError(err, action, key, id)
	switch {
	case e.Code == "InvalidIdentityToken" && strings.Contains(strings.ToLower(e.Err.Error()), "verification key"):
		e.Cure = "check that STS can reach the OIDC provider, and that it publishes the key of the token"
	case e.Code == "ExpiredTokenException", e.Code == "ExpiredToken",
		e.Code == "" && strings.Contains(e.Err.Error(), "token is expired"): // The Pod Identity agent gives no code.
		e.Cure = "check what renews the web identity token or the source credentials"
	default:
		return e
	}
	e.Kind, e.BadCredentials = backends.Outage, false
	return e
}

func sortCode(code, message, action string) (backends.Kind, string) {
	switch code {
	case "InvalidCiphertextException":
		return backends.BadRequest, "the data is damaged, or was written under another encryption context"
	case "IncorrectKeyException", "ValidationException":
		return backends.BadRequest, ""
	case codeAccessDenied, "AccessDenied", "IDPRejectedClaim", "InvalidIdentityToken", "InvalidTokenException",
		"RegionDisabledException":
		return backends.Denied, "allow this principal " + action + " in its IAM policy and in the key policy"
	case "DisabledException":
		return backends.KeyUnusable, "enable the key"
	case "NotFoundException", "InvalidArnException":
		return backends.KeyUnusable, "check the key's name, account and region"
	case "InvalidKeyUsageException":
		return backends.KeyUnusable, "use a symmetric encryption key"
	case codeInvalidState:
		// The same code reports a disconnected key store, which is an outage.
		if strings.Contains(strings.ToLower(message), "pending") {
			return backends.KeyUnusable, "cancel the key's deletion or import its material, then enable it"
		}
	}
	if isStaleCode(code) {
		return backends.Denied, "renew the credentials at their source"
	}
	return backends.Outage, ""
}

// fromExternalKeyStore reports a failure behind KMS. All of them share one code
// with the states of a key, a timeout as much as a refusal.
func fromExternalKeyStore(e *backends.Error) bool {
	return e.Code == codeInvalidState && strings.Contains(strings.ToLower(e.Err.Error()), "external key")
}

func isSignatureCode(code string) bool {
	return code == "InvalidSignatureException" || code == "SignatureDoesNotMatch"
}

// isStaleCode reports a fault in the credentials rather than in their rights.
func isStaleCode(code string) bool {
	switch code {
	case "ExpiredTokenException", "ExpiredToken", "UnrecognizedClientException", "InvalidClientTokenId":
		return true
	}
	return isSignatureCode(code)
}

func credentialsRejected(err error) bool {
	e := backends.AsError(err)
	return e.Kind == backends.Denied && isStaleCode(e.Code)
}

func clockSkewed(err error, message string) bool {
	if strings.HasPrefix(message, "Signature expired") || strings.HasPrefix(message, "Signature not yet current") {
		return true
	}
	reply, ok := errors.AsType[*smithyhttp.ResponseError](err)
	if !ok {
		return false
	}
	date, err := http.ParseTime(reply.Response.Header.Get("Date"))
	return err == nil && time.Since(date).Abs() > maxSkew
}

func transportCause(err error) error {
	if _, ok := errors.AsType[*processcreds.ProviderError](err); ok {
		return errors.New("credential_process failed or printed no valid credentials; " +
			"its output is withheld, so run it by hand")
	}
	if _, ok := errors.AsType[*smithy.DeserializationError](err); ok {
		if reply, ok := errors.AsType[*smithyhttp.ResponseError](err); ok {
			return fmt.Errorf("%w (HTTP %d)", errMalformed, reply.HTTPStatusCode())
		}
		return errMalformed
	}
	if transport, ok := errors.AsType[*url.Error](err); ok {
		return transport
	}
	// The instance profile's provider quotes an earlier reply in this case.
	if _, ok := errors.AsType[*json.SyntaxError](err); ok || errors.Is(err, io.ErrUnexpectedEOF) {
		return errMalformed
	}
	return err
}
