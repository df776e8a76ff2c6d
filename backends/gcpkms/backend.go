//go:build !awsonly

package gcpkms

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net/http"
	"strings"

	"cloud.google.com/go/kms/apiv1/kmspb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/session"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

const (
	encrypt = "cloudkms.cryptoKeyVersions.useToEncrypt"
	decrypt = "cloudkms.cryptoKeyVersions.useToDecrypt"

	maxCiphertext = 2 * backends.MaxPlaintext
)

type backend struct {
	cfg       Config
	warning   string
	transport *http.Transport
	clients   *session.Keeper[*client]
}

// New checks cfg and returns its backend. It neither calls Google nor looks for
// credentials.
func New(cfg Config) (backends.Backend, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	b := &backend{cfg: cfg, warning: transport.CleartextWarning(cfg.Endpoint), transport: transport.New(nil)}
	b.clients = session.New(session.Source[*client]{
		Origin:   "the source of the Google credentials (a token endpoint, or the metadata server)",
		Acquire:  b.connect,
		Rejected: func(err error) bool { return backends.AsError(err).BadCredentials },
	})
	return b, nil
}

func (b *backend) Info() backends.Info {
	info := backends.Info{Type: "gcp", Key: b.cfg.Key, Warning: b.warning, Cleartext: b.warning != ""}
	if c, expiry, ok := b.clients.Peek(); ok {
		info.Principal, info.CredentialSource, info.CredentialExpiry = c.principal, c.source, expiry
	}
	return info
}

func (b *backend) Holds(key backends.Key) bool       { return key.Name == b.cfg.Key }
func (b *backend) Refresh(ctx context.Context) error { return b.clients.Refresh(ctx) }

func (b *backend) Close() error {
	b.clients.Close()
	b.transport.CloseIdleConnections()
	return nil
}

func (b *backend) Wrap(ctx context.Context, plaintext []byte) (wrapped backends.Wrapped, err error) {
	if len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		return wrapped, b.badRequest(encrypt, fmt.Errorf("the plaintext must be 1 to %d bytes", backends.MaxPlaintext))
	}
	err = b.call(ctx, encrypt, func(ctx context.Context, c *client) error {
		reply, err := c.Encrypt(ctx, &kmspb.EncryptRequest{
			Name:            b.cfg.Key,
			Plaintext:       plaintext,
			PlaintextCrc32C: checksum(plaintext),
		})
		if err != nil {
			return err
		}
		version := versionOf(reply.Name, b.cfg.Key)
		switch {
		case version == "" || len(reply.Ciphertext) == 0 || len(reply.Ciphertext) > maxCiphertext:
			return errMalformed
		case !reply.VerifiedPlaintextCrc32C || !intact(reply.Ciphertext, reply.CiphertextCrc32C):
			return errChecksum
		}
		wrapped = backends.Wrapped{Key: backends.Key{Name: b.cfg.Key, Version: version}, Ciphertext: reply.Ciphertext}
		return nil
	})
	return wrapped, err
}

func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	if !b.Holds(wrapped.Key) {
		return backends.Unwrapped{}, b.badRequest(decrypt, errors.New("the data is under a key of another name"))
	}
	plaintext, err := b.open(ctx, wrapped.Ciphertext)
	return backends.Unwrapped{Plaintext: plaintext}, err
}

// CheckUnwrap prefers a round trip. Junk shows the rights, but names no version and so shows no state.
func (b *backend) CheckUnwrap(ctx context.Context) error {
	wrapped, err := b.Wrap(ctx, []byte{0})
	if err == nil {
		_, err = b.open(ctx, wrapped.Ciphertext)
		return err
	}
	if !backends.AsError(err).MayStillUnwrap() {
		return err
	}
	_, err = b.open(ctx, make([]byte, 64))
	return fail.UnlessBadRequest(err)
}

// UnwrapLegacy reads what GoogleCloudPlatform/k8s-cloudkms-plugin stored: a bare
// ciphertext and, under KMS v2, a key_id of KEY[/cryptoKeyVersions/N][:SUFFIX].
// That plugin lets the key_id choose the key; here it only saves a call.
func (b *backend) UnwrapLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	if stored.KeyID != "" {
		ring, rest, _ := strings.Cut(stored.KeyID, "/cryptoKeys/")
		key := ring + "/cryptoKeys/" + rest[:strings.IndexAny(rest+"/", "/:")]
		if !isKeyName(key) {
			return nil, b.badRequest(decrypt, errors.New("the data's key_id names no Cloud KMS key"))
		}
		if !sameKey(key, b.cfg.Key) {
			return nil, b.badRequest(decrypt, fmt.Errorf(
				"the data is under %s; add that key as a decryptOnly backend with legacy: true", key))
		}
	}
	return b.open(ctx, stored.Ciphertext)
}

func (b *backend) open(ctx context.Context, ciphertext []byte) (plaintext []byte, err error) {
	if len(ciphertext) == 0 || len(ciphertext) > maxCiphertext {
		return nil, b.badRequest(decrypt, fmt.Errorf("the ciphertext must be 1 to %d bytes", maxCiphertext))
	}
	err = b.call(ctx, decrypt, func(ctx context.Context, c *client) error {
		reply, err := c.Decrypt(ctx, &kmspb.DecryptRequest{
			Name:             b.cfg.Key,
			Ciphertext:       ciphertext,
			CiphertextCrc32C: checksum(ciphertext),
		})
		switch {
		case err != nil:
			return err
		case len(reply.Plaintext) == 0:
			return errMalformed
		case !intact(reply.Plaintext, reply.PlaintextCrc32C):
			clear(reply.Plaintext)
			return errChecksum
		}
		plaintext = reply.Plaintext
		return nil
	})
	return plaintext, err
}

// call runs one request with live credentials, and sorts its error.
func (b *backend) call(ctx context.Context, action string, request func(context.Context, *client) error) error {
	ctx, cancel := context.WithTimeout(ctx, transport.MaxCall)
	defer cancel()
	return b.clients.Do(ctx, func(c *client) error {
		err := request(ctx, c)
		if err == nil {
			return nil
		}
		e := sortKMS(err, action)
		e.Action, e.Key, e.Principal = action, b.cfg.Key, c.principal
		return e
	})
}

func (b *backend) badRequest(action string, err error) error {
	return &backends.Error{Kind: backends.BadRequest, Action: action, Key: b.cfg.Key, Err: err}
}

func checksum(data []byte) *wrapperspb.Int64Value {
	return wrapperspb.Int64(int64(crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))))
}

func intact(data []byte, sum *wrapperspb.Int64Value) bool {
	return sum != nil && sum.Value == checksum(data).Value
}
