//go:build !awsonly

package azurekv

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// wire follows no redirect and bounds replies, which the SDK reads whole.
type wire struct {
	through *http.Transport
	// endpoint, if set, has passed checkOrigin and gets every request. It is applied
	// below the SDK, which so still checks the challenge against the vault's own name.
	endpoint string
}

// trusting lets Azure's servers renegotiate, as the SDK's own transport does.
func trusting(roots *x509.CertPool) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots, Renegotiation: tls.RenegotiateFreelyAsClient}
}

func (w wire) Do(r *http.Request) (*http.Response, error) {
	if w.endpoint != "" {
		r = r.Clone(r.Context())
		r.URL.Scheme, r.URL.Host, _ = strings.Cut(strings.TrimSuffix(w.endpoint, "/"), "://")
	}
	return transport.Bounded{Through: w.through}.RoundTrip(r)
}

func sdkOptions(via policy.Transporter) policy.ClientOptions {
	return policy.ClientOptions{Transport: via, Retry: policy.RetryOptions{MaxRetries: -1}}
}
