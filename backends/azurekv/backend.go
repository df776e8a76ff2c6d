//go:build !awsonly

package azurekv

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/security/keyvault/azkeys"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/session"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// The sizes of RSA-2048 and RSA-4096, and what OAEP with SHA-256 fits in the latter.
const (
	minCiphertext = 256
	maxCiphertext = 512
	maxPlaintext  = maxCiphertext - 2*32 - 2
)

type backend struct {
	cfg     Config
	key     keyRef
	warning string
	clients *session.Keeper[*client]
	pool    transport.Pool
}

// New checks cfg and returns its backend. It neither calls Azure nor reads the
// files that cfg names.
func New(cfg Config) (backends.Backend, error) {
	cfg.Key = strings.TrimSuffix(cfg.Key, "/")
	key, err := parseKey(cfg.Key)
	if err != nil {
		return nil, err
	}
	cfg, err = cfg.checked(key)
	if err != nil {
		return nil, err
	}
	if err := cfg.checkLoginForFIPS(); err != nil {
		return nil, err
	}
	b := &backend{cfg: cfg, key: key}
	// The metadata service has a link-local address, and no TLS.
	if m := cfg.ManagedIdentity; m != nil && !isLinkLocal(m.Endpoint) {
		b.warning = transport.CleartextWarning(m.Endpoint)
	}
	b.clients = session.New(session.Source[*client]{
		Origin:   cfg.origin(),
		Acquire:  b.connect,
		Rejected: session.DeniedOrUntrusted,
	})
	return b, nil
}

func isLinkLocal(endpoint string) bool {
	u, err := url.Parse(endpoint)
	return err == nil && net.ParseIP(u.Hostname()).IsLinkLocalUnicast()
}

func (b *backend) Info() backends.Info {
	_, expiry, _ := b.clients.Peek()
	who := b.cfg.identity()
	return backends.Info{
		Type: "azure", Key: b.cfg.Key, LegacyOnly: b.legacyOnly(), Warning: b.warning, Cleartext: b.warning != "",
		Principal: who.principal(), CredentialSource: who.source, CredentialExpiry: expiry,
	}
}

// legacyOnly reports whether the key is read with RSA1_5. An attack on that
// padding opens any ciphertext of the key, so such a key never holds slots.
func (b *backend) legacyOnly() bool { return b.cfg.LegacyV1Version != "" }

func (b *backend) Holds(key backends.Key) bool       { return !b.legacyOnly() && key.Name == b.key.name }
func (b *backend) Refresh(ctx context.Context) error { return b.clients.Refresh(ctx) }

func (b *backend) Close() error {
	b.clients.Close()
	b.pool.Close()
	return nil
}

// Wrap names no version, so that Key Vault takes the latest and says which.
func (b *backend) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	switch {
	case b.legacyOnly():
		return backends.Wrapped{}, b.badRequest(wrapKey, "a key that is read with RSA1_5 never holds slots",
			"make this backend decryptOnly, and write with another key")
	case len(plaintext) == 0 || len(plaintext) > maxPlaintext:
		return backends.Wrapped{}, b.badRequest(wrapKey,
			fmt.Sprintf("the plaintext must be 1 to %d bytes, not %d", maxPlaintext, len(plaintext)), "")
	}
	ciphertext, version, err := b.call(ctx, request{wrapKey, "", azkeys.EncryptionAlgorithmRSAOAEP256, plaintext})
	if err != nil {
		return backends.Wrapped{}, err
	}
	if len(ciphertext) < minCiphertext || len(ciphertext) > maxCiphertext {
		return backends.Wrapped{}, b.describe(wrapKey, malformed())
	}
	// Versions are random, so they tell namesakes apart without a fingerprint.
	return backends.Wrapped{Key: backends.Key{Name: b.key.name, Version: version}, Ciphertext: ciphertext}, nil
}

func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	switch {
	case !b.Holds(wrapped.Key):
		return backends.Unwrapped{}, b.badRequest(unwrapKey,
			"the data is under a key of another name, or legacyV1Version bars this one from slots", "")
	case !isVersion(wrapped.Key.Version), len(wrapped.Ciphertext) == 0, len(wrapped.Ciphertext) > maxCiphertext:
		return backends.Unwrapped{}, b.badRequest(unwrapKey, "the data is not a key version and an RSA ciphertext", "")
	}
	r := request{unwrapKey, wrapped.Key.Version, azkeys.EncryptionAlgorithmRSAOAEP256, wrapped.Ciphertext}
	plaintext, _, err := b.call(ctx, r)
	if err == nil && len(plaintext) == 0 {
		err = b.describe(unwrapKey, malformed())
	}
	return backends.Unwrapped{Plaintext: plaintext}, err
}

// CheckUnwrap sends junk, which Key Vault looks at only once the rights and the key have passed.
// Another plugin's data takes another right, and the versions that the settings name.
func (b *backend) CheckUnwrap(ctx context.Context) error {
	op, versions := decrypt, slices.Clone(b.cfg.LegacyVersions)
	if b.legacyOnly() {
		versions = append(versions, b.cfg.LegacyV1Version)
	}
	if len(versions) == 0 {
		op, versions = unwrapKey, []string{""}
	}
	for _, version := range versions {
		junk := request{op, version, azkeys.EncryptionAlgorithmRSAOAEP256, make([]byte, minCiphertext)}
		if _, _, err := b.call(ctx, junk); fail.UnlessBadRequest(err) != nil {
			return err
		}
	}
	return nil
}

// call returns an operation's result, and the key version that gave it.
func (b *backend) call(ctx context.Context, r request) (result []byte, version string, err error) {
	err = b.clients.Do(ctx, func(c *client) (err error) {
		result, version, err = c.send(ctx, r)
		if err != nil {
			return b.describe(r.operation, sortKeyError(err, r.operation))
		}
		return nil
	})
	return result, version, err
}

func (b *backend) badRequest(op operation, cause, cure string) error {
	return b.describe(op, fail.BadRequest(cause, cure))
}

func (b *backend) describe(op operation, e *backends.Error) error {
	e.Action, e.Key, e.Principal = string(op), b.cfg.Key, b.cfg.identity().principal()
	return e
}
