//go:build !awsonly

package vault

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/hashicorp/vault/api"

	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

type reply struct {
	RequestID string       `json:"request_id"`
	Data      transitReply `json:"data"`
	Auth      struct {
		Token   string `json:"client_token"`
		Seconds int32  `json:"lease_duration"`
	} `json:"auth"`
}

// newClient undoes all that the SDK takes from VAULT_* variables.
func newClient(cfg Config, through *http.Transport) (*api.Client, error) {
	c, err := api.NewClient(&api.Config{
		Address: cfg.Address, MaxRetries: 0, DisableRedirects: true,
		CheckRetry: func(context.Context, *http.Response, error) (bool, error) { return false, nil },
		HttpClient: &http.Client{Transport: transport.Bounded{Through: through}, CheckRedirect: transport.NoRedirect},
	})
	if err != nil {
		// The SDK's message may quote the variable.
		return nil, errors.New("the Vault library cannot parse a VAULT_* environment variable; " +
			"unset them all, as the gateway uses none")
	}
	c.ClearToken()
	c.SetHeaders(http.Header{api.RequestHeaderName: {"true"}})
	c.SetWrappingLookupFunc(func(_, _ string) string { return "" })
	if cfg.Namespace != "" {
		c.SetNamespace(cfg.Namespace)
	}
	return c, nil
}

// post makes one request. Its error may quote the reply, so it must be sorted
// before it leaves the package.
func post[T transitRequest | loginRequest](
	ctx context.Context, c *api.Client, path string, request T,
) (answer reply, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	ctx, cancel := context.WithTimeout(ctx, transport.MaxCall)
	defer cancel()
	response, err := c.Logical().WriteRawWithContext(ctx, path, body)
	if response != nil {
		defer response.Body.Close()
	}
	switch {
	case err != nil:
	case response.StatusCode >= http.StatusMultipleChoices:
		err = &api.ResponseError{StatusCode: response.StatusCode}
	case response.StatusCode != http.StatusNoContent && response.DecodeJSON(&answer) != nil:
		err = errMalformed
	}
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	return answer, err
}

func (c Config) readTLS() (*tls.Config, error) {
	roots, err := secretfile.Roots(c.CAFile)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots}
	if c.Cert != nil {
		cert, err := secretfile.Read(c.Cert.CertFile)
		if err != nil {
			return nil, err
		}
		key, err := secretfile.Read(c.Cert.KeyFile)
		if err != nil {
			return nil, err
		}
		pair, err := tls.X509KeyPair([]byte(cert), []byte(key))
		if err != nil {
			return nil, fmt.Errorf("%s and %s are not a PEM certificate and its key: %w",
				c.Cert.CertFile, c.Cert.KeyFile, err)
		}
		config.Certificates = []tls.Certificate{pair}
		// Offer it even if the listener names other CAs than the login trusts.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return config, nil
}
