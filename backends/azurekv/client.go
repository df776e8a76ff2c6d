//go:build !awsonly

package azurekv

import (
	"context"
	"crypto/x509"
	"net/http"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/security/keyvault/azkeys"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// apiVersion is pinned so that a newer SDK cannot outrun a national cloud.
const apiVersion = "7.5"

// operation is named as in access policies and a key's permitted operations.
type operation string

const (
	wrapKey   operation = "wrapKey"
	unwrapKey operation = "unwrapKey"
	decrypt   operation = "decrypt"
)

type request struct {
	operation operation
	// version is empty for the latest.
	version   string
	algorithm azkeys.EncryptionAlgorithm
	value     []byte
}

// client is the SDK with one token, so that nothing that it caches outlives a login.
type client struct {
	sdk     *azkeys.Client
	keyName string
	wire    wire
}

func (b *backend) newClient(roots *x509.CertPool, token string) (*client, error) {
	key, trust := b.key, trusting(roots)
	if b.cfg.Endpoint != "" {
		trust.ServerName = key.host
	}
	c := &client{keyName: key.name, wire: wire{b.pool.For(trust), b.cfg.Endpoint}}
	options := &azkeys.ClientOptions{ClientOptions: sdkOptions(c)}
	options.APIVersion = apiVersion
	var err error
	c.sdk, err = azkeys.NewClient("https://"+key.host, heldToken(token), options)
	return c, err
}

// Do is the SDK's way out.
func (c *client) Do(r *http.Request) (*http.Response, error) {
	response, err := c.wire.Do(r)
	if err == nil {
		transport.NoteRequestID(r.Context(), response.Header.Get("x-ms-request-id"))
	}
	return response, err
}

// send makes one request, after the challenge if this client has not met it yet.
// Its error may quote the reply, so it must be sorted before it leaves the package.
func (c *client) send(ctx context.Context, r request) (result []byte, version string, err error) {
	defer survive(&err)
	ctx, cancel := context.WithTimeout(ctx, transport.MaxCall)
	defer cancel()
	out, err := c.dispatch(ctx, r)
	if err != nil {
		return nil, "", err
	}
	if out.KID == nil {
		return nil, "", errMalformed
	}
	used, version, ok := splitKeyURL(string(*out.KID))
	if !ok || used.name != c.keyName || !isVersion(version) || (r.version != "" && version != r.version) {
		return nil, "", errMalformed
	}
	return out.Result, version, nil
}

func (c *client) dispatch(ctx context.Context, r request) (azkeys.KeyOperationResult, error) {
	parameters := azkeys.KeyOperationParameters{Algorithm: &r.algorithm, Value: r.value}
	switch r.operation {
	case wrapKey:
		out, err := c.sdk.WrapKey(ctx, c.keyName, r.version, parameters, nil)
		return out.KeyOperationResult, err
	case unwrapKey:
		out, err := c.sdk.UnwrapKey(ctx, c.keyName, r.version, parameters, nil)
		return out.KeyOperationResult, err
	default:
		out, err := c.sdk.Decrypt(ctx, c.keyName, r.version, parameters, nil)
		return out.KeyOperationResult, err
	}
}

// survive is deferred around the SDK, which indexes past the end of some
// malformed replies, such as a challenge that names no tenant.
func survive(err *error) {
	if recover() != nil {
		*err = errMalformed
	}
}

// heldToken answers the vault's challenge. Renewal is the session's job. The
// scope asked for is ignored: the configuration chose the token's, and the SDK
// would keep asking for that of one stray challenge.
type heldToken string

func (h heldToken) GetToken(context.Context, policy.TokenRequestOptions) (azcore.AccessToken, error) {
	return azcore.AccessToken{Token: string(h), ExpiresOn: time.Now().Add(time.Hour)}, nil
}
