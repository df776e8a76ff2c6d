//go:build !awsonly

package azurekv

import (
	"encoding/json"
	"net/http"
	"strconv"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// Microsoft Entra's AADSTS numbers that need more than the general verdict.
const (
	issuerUnreachable    = 50166
	issuerRequestFailed  = 501661
	issuerEndpointFailed = 90061
	loopDetected         = 50196
	transientFault       = 90033
	tenantThrottled      = 90055
	unknownTenant        = 90002
	unknownApplication   = 700016
	assertionOutOfPeriod = 700024
	wrongSecret          = 7000215
	expiredSecret        = 7000222
)

// loginRefusal is an OAuth error reply. Its zero value stands for none.
type loginRefusal struct {
	status int
	name   string
	number int
}

func parseLoginRefusal(status int, body []byte) loginRefusal {
	var reply struct {
		Name    string `json:"error"`
		Numbers []int  `json:"error_codes"`
	}
	_ = json.Unmarshal(body, &reply) // Anything else has only its status.
	r := loginRefusal{status: status, name: reply.Name}
	if len(reply.Numbers) > 0 {
		r.number = reply.Numbers[0]
	}
	return r
}

func (r loginRefusal) final() bool {
	switch r.name {
	case "invalid_client", "unauthorized_client", "invalid_grant", "invalid_request", "invalid_tenant",
		"invalid_resource", "invalid_scope", "access_denied":
		return r.status == http.StatusBadRequest || r.status == http.StatusUnauthorized ||
			r.status == http.StatusForbidden
	}
	return false
}

// sortLogin sorts a failed login by its last exchange, which ended in err or r.
func (c Config) sortLogin(err error, r loginRefusal) *backends.Error {
	reach := "check that " + c.origin() + " answers"
	if err != nil || r.status == 0 {
		return unanswered(err, reach)
	}
	var e *backends.Error
	switch {
	case r.status == http.StatusTooManyRequests, r.number == tenantThrottled, r.number == loopDetected:
		e = fail.Throttled("logins are being throttled", "")
	case r.number == issuerUnreachable, r.number == issuerRequestFailed, r.number == issuerEndpointFailed:
		e = fail.Outage("the issuer of the federated token does not answer Entra",
			"publish the issuer's discovery document and keys where Entra reaches them")
	case r.number == assertionOutOfPeriod && c.Certificate != nil:
		// The assertion was dated a moment ago, by this node.
		e = fail.ClockSkew("the signed assertion is not valid at Entra's time", "check this node's clock")
	case r.number == assertionOutOfPeriod:
		// Whatever writes the token may be about to replace it.
		e = fail.Outage("the federated token has expired or is not valid yet", "keep a live token in tokenFile")
	case r.number == transientFault, !r.final():
		e = fail.Outage("the login failed", reach)
	default:
		e = fail.BadCredentials("the login was refused", c.loginCure(r.number))
	}
	e.Code = "HTTP " + strconv.Itoa(r.status)
	if r.number != 0 {
		e.Code = "AADSTS" + strconv.Itoa(r.number)
	}
	return e
}

func (c Config) loginCure(number int) string {
	switch {
	case c.ManagedIdentity != nil:
		return "assign the identity to this machine, and set managedIdentity.clientId if it is user-assigned"
	case number == unknownTenant, number == unknownApplication:
		return "check tenantId and clientId"
	case number == wrongSecret:
		return "put the secret's value, not its id, in secretFile"
	case number == expiredSecret:
		return "the secret has expired: put a new one in secretFile"
	case c.WorkloadIdentity != nil:
		return "give the identity a federated credential with the token's issuer, subject and audience"
	}
	return "check that the application has this " + c.identity().source + ", and see Entra's sign-in log"
}
