//go:build !awsonly

package azurekv

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/url"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
)

const maxReply = 1 << 20

// wire follows no redirect and bounds replies, which the SDK reads whole.
type wire struct {
	*http.Transport
	// endpoint, if set, gets every request. It is applied below the SDK, which
	// so still checks the challenge against the vault's own name.
	endpoint *url.URL
}

// trusting lets Azure's servers renegotiate, as the SDK's own transport does.
func trusting(roots *x509.CertPool) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots, Renegotiation: tls.RenegotiateFreelyAsClient}
}

// newWire takes an endpoint that is empty or has passed checkOrigin.
func newWire(through *http.Transport, endpoint string) *wire {
	t := &wire{Transport: through}
	if endpoint != "" {
		t.endpoint, _ = url.Parse(endpoint)
	}
	return t
}

func (t *wire) Do(r *http.Request) (*http.Response, error) {
	if t.endpoint != nil {
		r = r.Clone(r.Context())
		r.URL.Scheme, r.URL.Host = t.endpoint.Scheme, t.endpoint.Host
	}
	response, err := t.RoundTrip(r)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxReply)
	}
	return response, err
}

func sdkOptions(via policy.Transporter) policy.ClientOptions {
	return policy.ClientOptions{Transport: via, Retry: policy.RetryOptions{MaxRetries: -1}}
}
