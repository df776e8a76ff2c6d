//go:build !awsonly

package gcpkms

import (
	"cmp"
	"errors"
	"io/fs"
	"net/http"
	"strconv"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

var (
	errMalformed = errors.New("the reply is not what Google would send")
	errChecksum  = errors.New("a CRC32C checksum is missing or wrong, so the call was damaged in transit")
)

const (
	checkPath     = "if it goes on, check the endpoint and any proxy before it"
	attachAccount = "on Google Cloud, attach a service account to the instance; " +
		"elsewhere, set credentialsFile or GOOGLE_APPLICATION_CREDENTIALS"
)

// coded gives e the code of r.
func (r *refusal) coded(e *backends.Error) *backends.Error {
	e.Code = r.Error()
	return e
}

func (r *refusal) throttled() bool {
	return r.status == http.StatusTooManyRequests || r.has("RATE_LIMIT_EXCEEDED") || r.code == "quota_exceeded"
}

func (r *refusal) outage() *backends.Error {
	if r.throttled() {
		return fail.Throttled("Google is throttling calls", "raise the project's quota")
	}
	return fail.Outage("the request failed", checkPath)
}

func sortKMS(err error, action string) *backends.Error {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.coded(r.ofKMS(action))
	}
	if errors.Is(err, errChecksum) {
		return &backends.Error{Err: err, Cure: checkPath}
	}
	return unanswered(cmp.Or(transportCause(err), errMalformed), "check the endpoint, and that this node reaches it")
}

// ofKMS goes by Google's code. A bare HTTP status may be a proxy's.
func (r *refusal) ofKMS(action string) *backends.Error {
	switch {
	case r.throttled():
	case r.code == "UNAUTHENTICATED":
		return fail.BadCredentials("the access token is expired, revoked or unknown",
			"check that the account and its key are enabled")
	case r.code == "PERMISSION_DENIED":
		return fail.Denied("permission denied", denialCure(r))
	case r.code == "NOT_FOUND":
		return fail.KeyMissing("the key does not exist", "check its project, location, key ring and name")
	case r.code == "FAILED_PRECONDITION":
		return sortPrecondition(r)
	case r.code == "INVALID_ARGUMENT" && (r.has("INVALID_CHECKSUM") || r.says("checksum")):
		return fail.Outage(errChecksum.Error(), checkPath)
	case r.code == "INVALID_ARGUMENT" && action == decrypt:
		return fail.BadRequest("the data is damaged or under another key", "")
	}
	return r.outage()
}

func denialCure(r *refusal) string {
	switch {
	case r.has("SERVICE_DISABLED"):
		return "enable cloudkms.googleapis.com in the project"
	case r.has("BILLING_DISABLED"):
		return "enable billing for the project"
	case r.has("ACCESS_TOKEN_SCOPE_INSUFFICIENT"):
		return "give the instance the cloud-platform access scope"
	case r.has("SECURITY_POLICY_VIOLATED"):
		return "let this node through the VPC Service Controls perimeter"
	case r.has("USER_PROJECT_DENIED"):
		return "grant this principal serviceusage.services.use on the quota project, or name none"
	}
	return "grant this principal roles/cloudkms.cryptoKeyEncrypterDecrypter on the key, and check that the key exists"
}

// sortPrecondition tells a key's state from an external key manager's outage.
func sortPrecondition(r *refusal) *backends.Error {
	switch {
	case r.has("KEY_DISABLED") || r.says("is not enabled, current state"):
		return fail.KeyUnusable("the key version is disabled, destroyed or not ready",
			"enable the version, after restoring it if its destruction is scheduled")
	case r.has("CRYPTO_SCHEME_MISMATCH") || r.says("key purpose"):
		return fail.KeyUnusable("the key has another purpose", "use a symmetric key of purpose ENCRYPT_DECRYPT")
	case r.says("primary version"):
		return fail.KeyUnusable("the key has no primary version", "make one of its versions the primary")
	case r.has("EXTERNAL_RESOURCE_EXHAUSTED", "OVERLOADED_EKM"):
		return fail.Throttled("the external key manager is throttling calls", "raise its limits")
	case r.has("EXTERNAL_PERMISSION_DENIED"):
		// If the refusal concerns the key, Google disables the version and then says so.
		return fail.Outage("the external key manager refuses Google",
			"grant Cloud EKM's service account the use of the key there")
	}
	return fail.Outage("Cloud KMS cannot use the key at present",
		"check the project's billing and any external key manager; the Cloud Audit Logs have the reason")
}

func unanswered(cause error, cure string) *backends.Error {
	if transport.Untrusted(cause) {
		cure = "add the CA of the server's certificate to the system's roots or to SSL_CERT_FILE, " +
			"and use a name that it covers"
	}
	return &backends.Error{Err: cause, Cure: cure}
}

// sortToken sorts a failure to get a token with a credentials file. The SDK's
// own text is withheld, as it quotes replies and a program's output.
func sortToken(err error) *backends.Error {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.coded(r.ofToken())
	}
	if cause := transportCause(err); cause != nil {
		return unanswered(cause, "check that this node reaches the URLs in the credentials file")
	}
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return &backends.Error{Err: cause, Cure: checkFile}
	}
	text := err.Error()
	// X.509 federation has an HTTP client of its own, and reports in this form.
	if _, reply, ok := strings.Cut(text, "status code "); ok {
		number, body, _ := strings.Cut(reply, ": ")
		if status, err := strconv.Atoi(number); err == nil {
			r := parseRefusal(status, []byte(body))
			return r.coded(r.ofToken())
		}
	}
	switch {
	case strings.Contains(text, "GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES"):
		return fail.Outage("the file names a program to run", "set GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES=1")
	case strings.Contains(text, "private key"):
		return fail.Outage("the private key is not valid", "use the file just as Google issued it")
	}
	return fail.Outage("the credential source or the token endpoint gave no valid token",
		"check the file's credential_source and URLs")
}

func (r *refusal) ofToken() *backends.Error {
	switch {
	case r.throttled() || r.status >= http.StatusInternalServerError:
		return r.outage()
	case r.says("reasonable timeframe", "in the future"):
		return fail.ClockSkew("the credential's time is too far from Google's", "set this node's clock")
	case r.says("is stale to sign-in"):
		// Whatever writes the token may be about to replace it.
		return fail.Outage("the subject token has expired", "keep a live token in the file's credential_source")
	case r.says("error connecting to"):
		return fail.Outage("Google cannot reach the identity provider",
			"check that the issuer answers, or upload its keys to the pool's provider")
	}
	switch r.code {
	case "invalid_grant", "invalid_client", "invalid_request", "invalid_target", "unauthorized_client", "access_denied",
		"disabled_client", "deleted_client", "UNAUTHENTICATED":
		return fail.BadCredentials("Google refused the credentials",
			"check that the account and its key are enabled or, with federation, "+
				"that the subject token is live and suits the provider's audience and condition")
	case "PERMISSION_DENIED", "NOT_FOUND":
		return fail.Denied("the service account may not be impersonated",
			"check that it exists, enable iamcredentials.googleapis.com, "+
				"and grant roles/iam.workloadIdentityUser or roles/iam.serviceAccountTokenCreator on it")
	}
	return r.outage()
}

func sortMetadata(err error) *backends.Error {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.coded(r.ofMetadata())
	}
	return &backends.Error{Err: cmp.Or(transportCause(err), errMalformed), Cure: attachAccount}
}

// ofMetadata allows for another cloud's server at the same address. Google's
// own also answers 403 to a broken connection, so a status alone is no denial.
func (r *refusal) ofMetadata() *backends.Error {
	switch {
	case r.throttled():
		return r.outage()
	case r.status == http.StatusUnauthorized && r.says("service account is deleted or disabled"):
		return fail.BadCredentials("the instance's service account is deleted or disabled",
			"enable or undelete it, or attach another to the instance")
	case r.status == http.StatusForbidden && r.says("iam returned 403"):
		return fail.BadCredentials("IAM refused the metadata server a token",
			"grant this workload roles/iam.workloadIdentityUser on the service account")
	case r.fromMetadata && r.status == http.StatusForbidden:
		return fail.Outage("the metadata server turned the request down",
			"check that the instance's settings allow the endpoint, and the network path to it")
	}
	return fail.Outage("the metadata server gave no token", attachAccount)
}
