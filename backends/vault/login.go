//go:build !awsonly

package vault

import (
	"context"
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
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

// login reads every file afresh and returns the lease of a token.
func (b *backend) login(ctx context.Context) (_ *lease, expiry time.Time, err error) {
	tlsConfig, err := b.cfg.readTLS()
	if err != nil {
		return nil, expiry, unreadable(err)
	}
	conn, err := newClient(b.cfg, b.pool.For(tlsConfig))
	if err != nil {
		return nil, expiry, err
	}
	if b.cfg.TokenFile != "" {
		token, err := readToken(b.cfg.TokenFile)
		if err != nil {
			return nil, expiry, unreadable(err)
		}
		return b.newLease(conn, token), expiry, nil
	}

	mount, request, err := b.cfg.loginRequest()
	if err != nil {
		return nil, expiry, unreadable(err)
	}
	if err := b.guard.check(request.SecretID); err != nil {
		return nil, expiry, err
	}
	path, began := "auth/"+mount+"/login", time.Now()
	answer, err := post(ctx, conn, path, request)
	if err == nil && !transport.IsWord(answer.Auth.Token) {
		err = errMalformed
	}
	if err != nil {
		sorted := sortError(err, refusal.ofLogin)
		sorted.Action, sorted.Key, sorted.Principal = "log in", path, b.cfg.identity().principal
		if b.cfg.AppRole != nil && refusalOf(err).isOfSecretID() {
			return nil, expiry, b.guard.hold(request.SecretID, *sorted)
		}
		return nil, expiry, sorted
	}
	if answer.Auth.Seconds > 0 {
		expiry = began.Add(time.Duration(answer.Auth.Seconds) * time.Second)
	}
	return b.newLease(conn, answer.Auth.Token), expiry, nil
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

// identity is what Info and errors show of a login. It leaves out the role id, which is half of a credential.
type identity struct{ principal, source string }

func (c Config) identity() identity {
	const at = "a login at auth/"
	switch {
	case c.AppRole != nil:
		return identity{"the AppRole of " + c.AppRole.SecretIDFile, at + c.AppRole.Mount}
	case c.JWT != nil && c.JWT.Role != "":
		return identity{"the JWT role " + c.JWT.Role, at + c.JWT.Mount + " with " + c.JWT.TokenFile}
	case c.JWT != nil:
		return identity{"the JWT in " + c.JWT.TokenFile, at + c.JWT.Mount + " with " + c.JWT.TokenFile}
	case c.Cert != nil:
		return identity{"the certificate in " + c.Cert.CertFile, at + c.Cert.Mount}
	default:
		return identity{"the token in " + c.TokenFile, "tokenFile"}
	}
}

func readToken(path string) (string, error) {
	token, err := secretfile.Read(path)
	if err == nil && !transport.IsWord(token) {
		return "", fmt.Errorf("%s must hold one token and nothing else", path)
	}
	return token, err
}

// unreadable is an outage, because an agent may be about to write the file.
func unreadable(err error) error {
	return fail.During("read the Vault credentials", err, "check the file, and that the gateway's user may read it")
}
