//go:build !awsonly

package azurekv

import (
	"cmp"
	"context"
	"crypto/fips140"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// identity is what the four logins have in common.
type identity struct{ source, tenantID, clientID, file string }

func (c Config) identity() identity {
	switch {
	case c.ManagedIdentity != nil:
		return identity{source: "managed identity", clientID: c.ManagedIdentity.ClientID}
	case c.ClientSecret != nil:
		return identity{"client secret", c.ClientSecret.TenantID, c.ClientSecret.ClientID, c.ClientSecret.SecretFile}
	case c.Certificate != nil:
		return identity{"client certificate", c.Certificate.TenantID, c.Certificate.ClientID, c.Certificate.KeyFile}
	}
	w := c.WorkloadIdentity
	return identity{
		"workload identity", cmp.Or(w.TenantID, os.Getenv("AZURE_TENANT_ID")),
		cmp.Or(w.ClientID, os.Getenv("AZURE_CLIENT_ID")), cmp.Or(w.TokenFile, os.Getenv("AZURE_FEDERATED_TOKEN_FILE")),
	}
}

func (i identity) principal() string {
	if i.clientID == "" {
		return "the machine's " + i.source
	}
	return "client " + i.clientID
}

func (c Config) origin() string {
	if c.ManagedIdentity != nil {
		return cmp.Or(c.ManagedIdentity.Endpoint, "the Azure metadata service")
	}
	return c.AuthorityHost
}

// checkLoginForFIPS refuses the logins in which the SDK takes a certificate's SHA-1, and so would panic.
func (c Config) checkLoginForFIPS() error {
	const forbidden = " uses SHA-1, which GODEBUG=fips140=only forbids; use fips140=on, or another login"
	switch {
	case !fips140.Enforced():
		return nil
	case c.Certificate != nil && strings.EqualFold(c.Certificate.TenantID, "adfs"):
		return errors.New("a certificate login to AD FS" + forbidden)
	case c.ManagedIdentity != nil && os.Getenv("IDENTITY_SERVER_THUMBPRINT") != "":
		return errors.New("the managed identity of Service Fabric (IDENTITY_SERVER_THUMBPRINT)" + forbidden)
	}
	return nil
}

// connect reads the files afresh, logs in and returns a client with the token.
func (b *backend) connect(ctx context.Context) (*client, time.Time, error) {
	fail := func(e *backends.Error) (*client, time.Time, error) {
		e.Action, e.Principal = "log in", b.cfg.identity().principal()
		return nil, time.Time{}, e
	}
	roots, err := secretfile.Roots(b.cfg.CAFile)
	if err != nil {
		return fail(&backends.Error{Err: err, Cure: "check caFile"})
	}
	via := b.cfg.newExchange(roots)
	credential, err := b.cfg.credential(sdkOptions(via))
	if err != nil {
		return fail(&backends.Error{Err: err, Cure: "check the settings and files of the " + b.cfg.identity().source})
	}
	token, err := b.token(ctx, credential)
	if err != nil || token.Token == "" {
		return fail(b.cfg.sortLogin(cmp.Or(ctx.Err(), via.err), via.refusal))
	}
	c, err := b.newClient(roots, token.Token)
	if err != nil {
		return fail(&backends.Error{Err: err})
	}
	return c, token.ExpiresOn, nil
}

func (b *backend) token(ctx context.Context, credential azcore.TokenCredential) (_ azcore.AccessToken, err error) {
	defer survive(&err)
	options := policy.TokenRequestOptions{Scopes: []string{b.key.scope()}}
	if b.cfg.ManagedIdentity != nil {
		// The SDK keeps these tokens in one cache for the whole process, and
		// only claims get past it.
		options.Claims = "{}"
	}
	return credential.GetToken(ctx, options)
}

// credential makes no call. The authority is the operator's choice or a known
// one, so it is never looked up at the public cloud's discovery service.
func (c Config) credential(options policy.ClientOptions) (azcore.TokenCredential, error) {
	who := c.identity()
	if c.ManagedIdentity != nil {
		managed := &azidentity.ManagedIdentityCredentialOptions{ClientOptions: options}
		if who.clientID != "" {
			managed.ID = azidentity.ClientID(who.clientID)
		}
		return azidentity.NewManagedIdentityCredential(managed)
	}
	if who.tenantID == "" || who.clientID == "" || who.file == "" {
		return nil, errors.New("workloadIdentity needs tenantId, clientId and tokenFile, or AZURE_TENANT_ID, " +
			"AZURE_CLIENT_ID and AZURE_FEDERATED_TOKEN_FILE")
	}
	secret, err := secretfile.Read(who.file)
	if err != nil {
		return nil, err
	}
	options.Cloud.ActiveDirectoryAuthorityHost = c.AuthorityHost
	switch {
	case c.ClientSecret != nil:
		return azidentity.NewClientSecretCredential(who.tenantID, who.clientID, secret,
			&azidentity.ClientSecretCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
	case c.Certificate != nil:
		pair, err := c.Certificate.pair(secret)
		if err != nil {
			return nil, err
		}
		chain := []*x509.Certificate{pair.Leaf}
		return azidentity.NewClientCertificateCredential(who.tenantID, who.clientID, chain, pair.PrivateKey,
			&azidentity.ClientCertificateCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
	}
	assertion := func(context.Context) (string, error) { return secret, nil }
	return azidentity.NewClientAssertionCredential(who.tenantID, who.clientID, assertion,
		&azidentity.ClientAssertionCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
}

func (c *Certificate) pair(key string) (tls.Certificate, error) {
	cert, err := secretfile.Read(c.CertFile)
	if err != nil {
		return tls.Certificate{}, err
	}
	pair, err := tls.X509KeyPair([]byte(cert), []byte(key))
	if _, isRSA := pair.PrivateKey.(*rsa.PrivateKey); err != nil || !isRSA {
		return pair, fmt.Errorf("%s and %s are not a PEM certificate and its unencrypted RSA key",
			c.CertFile, c.KeyFile)
	}
	return pair, nil
}

// exchange carries one login's requests, one after another, and keeps how the
// last one ended. The SDK's own errors turn causes into text and quote replies.
type exchange struct {
	wire    wire
	err     error
	refusal loginRefusal
}

func (c Config) newExchange(roots *x509.CertPool) *exchange {
	through := transport.New(trusting(roots))
	through.DisableKeepAlives = true
	if c.ManagedIdentity == nil {
		return &exchange{wire: wire{through: through}}
	}
	through.Proxy = nil // A proxy would get its own machine's token, or none.
	return &exchange{wire: wire{through, c.ManagedIdentity.Endpoint}}
}

func (e *exchange) Do(r *http.Request) (response *http.Response, err error) {
	e.refusal = loginRefusal{}
	response, e.err = e.wire.Do(r)
	if e.err != nil {
		return nil, e.err
	}
	var body []byte
	body, e.err = runtime.Payload(response)
	if e.err != nil {
		return nil, e.err
	}
	if response.StatusCode >= http.StatusMultipleChoices {
		e.refusal = parseLoginRefusal(response.StatusCode, body)
	}
	return response, nil
}
