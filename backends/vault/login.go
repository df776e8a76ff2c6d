//go:build !awsonly

package vault

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

type loginRequest struct {
	RoleID   string `json:"role_id,omitempty"`
	SecretID string `json:"secret_id,omitempty"`
	Name     string `json:"name,omitempty"`
	Role     string `json:"role,omitempty"`
	JWT      string `json:"jwt,omitempty"`
}

// login reads every file afresh and returns a client that has a token.
func (c Config) login(
	ctx context.Context, pool *transport.Pool, guard *lockoutGuard,
) (_ *client, expiry time.Time, err error) {
	tlsConfig, err := c.readTLS()
	if err != nil {
		return nil, expiry, unreadable(err)
	}
	conn, err := newClient(c, pool.For(tlsConfig))
	if err != nil {
		return nil, expiry, err
	}
	if c.TokenFile != "" {
		token, err := readToken(c.TokenFile)
		if err != nil {
			return nil, expiry, unreadable(err)
		}
		conn.sdk.SetToken(token)
		return conn, expiry, nil
	}

	mount, request, err := c.loginRequest()
	if err != nil {
		return nil, expiry, unreadable(err)
	}
	if err := guard.check(request.SecretID); err != nil {
		return nil, expiry, err
	}
	path, began := "auth/"+mount+"/login", time.Now()
	answer, err := post(ctx, conn, path, request)
	if err == nil && !isToken(answer.Auth.Token) {
		err = errMalformed
	}
	if err != nil {
		sorted := sortLogin(err)
		sorted.Action, sorted.Key, sorted.Principal = "log in", path, c.principal()
		if c.AppRole != nil && refusalOf(err).isOfSecretID() {
			return nil, expiry, guard.hold(request.SecretID, *sorted)
		}
		return nil, expiry, sorted
	}
	if answer.Auth.Seconds > 0 {
		expiry = began.Add(time.Duration(answer.Auth.Seconds) * time.Second)
	}
	conn.sdk.SetToken(answer.Auth.Token)
	return conn, expiry, nil
}

func (c Config) loginRequest() (mount string, request loginRequest, err error) {
	switch {
	case c.AppRole != nil:
		secret, err := secretfile.Read(c.AppRole.SecretIDFile)
		return c.AppRole.Mount, loginRequest{RoleID: c.AppRole.RoleID, SecretID: secret}, err
	case c.JWT != nil:
		jwt, err := readToken(c.JWT.TokenFile)
		return c.JWT.Mount, loginRequest{Role: c.JWT.Role, JWT: jwt}, err
	default:
		return c.Cert.Mount, loginRequest{Name: c.Cert.Role}, nil
	}
}

// principal leaves out the role id, which is half of a credential.
func (c Config) principal() string {
	switch {
	case c.AppRole != nil:
		return "the AppRole of " + c.AppRole.SecretIDFile
	case c.JWT != nil && c.JWT.Role != "":
		return "the JWT role " + c.JWT.Role
	case c.JWT != nil:
		return "the JWT in " + c.JWT.TokenFile
	case c.Cert != nil:
		return "the certificate in " + c.Cert.CertFile
	default:
		return "the token in " + c.TokenFile
	}
}

func (c Config) source() string {
	switch {
	case c.AppRole != nil:
		return "a login at auth/" + c.AppRole.Mount
	case c.JWT != nil:
		return "a login at auth/" + c.JWT.Mount + " with " + c.JWT.TokenFile
	case c.Cert != nil:
		return "a login at auth/" + c.Cert.Mount
	default:
		return "tokenFile"
	}
}

func readToken(path string) (string, error) {
	token, err := secretfile.Read(path)
	if err == nil && !isToken(token) {
		return "", fmt.Errorf("%s must hold one token and nothing else", path)
	}
	return token, err
}

func isToken(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' })
}

// unreadable is an outage, because an agent may be about to write the file.
func unreadable(err error) error {
	return &backends.Error{
		Action: "read the Vault credentials",
		Err:    err,
		Cure:   "check the file, and that the gateway's user may read it",
	}
}
