package doctor

import (
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
)

// checkNeeds warns of backends that work now, and would not after a cold start.
func (c *cluster) checkNeeds() {
	// A hosted control plane's pod uses the DNS and the tokens of another cluster.
	if c.server != nil && c.plugin != nil && c.plugin.pod == c.server.pod && !c.server.pod.HostNetwork {
		return
	}
	for _, need := range c.needs {
		c.warn("cold-start", need.Backend, need.Detail, need.Cure)
	}
}

// checkToken warns of the one credential that the gateway cannot replace by itself.
func (t *trial) checkToken(info backends.Info, confirmed bool) {
	const check = "token-expiry"
	switch end := info.CredentialExpiry; {
	case info.Type != "vault" || info.CredentialSource != "tokenFile":
	case !end.IsZero():
		t.warn(check, t.Name,
			fmt.Sprintf("the token ends at %s, in %v, and the gateway never renews a tokenFile",
				end.UTC().Format(time.RFC3339), time.Until(end).Round(time.Second)),
			"unless Vault Agent or the like keeps it alive, log in with appRole or cert")
	case !confirmed:
		t.warn(check, t.Name, "Vault did not say when the token ends, and the gateway never renews a tokenFile",
			`grant "read" on auth/token/lookup-self, as the default policy does`)
	default:
		t.ok(check, t.Name, "the token does not expire")
	}
}
