//go:build !awsonly

package vault

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/hashicorp/vault/api"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/session"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

const (
	// fingerprintInput and fingerprintHash feed what slots store, so they are fixed.
	fingerprintInput = "kms-gateway vault v1 fingerprint"
	fingerprintHash  = "sha2-256"

	maxCiphertext = 2 * backends.MaxPlaintext
)

type backend struct {
	cfg     Config
	warning string
	leases  *session.Keeper[*lease]
	pool    transport.Pool
	guard   lockoutGuard
	// recalled is what an earlier process knew of the token in TokenFile.
	recalled atomic.Pointer[tokenNotes]
	// background ends, by stop, when the backend is closed.
	background context.Context
	stop       context.CancelFunc
}

// transitRequest and transitReply cover hmac, encrypt and decrypt. JSON
// carries bytes in base64, as Transit does.
type transitRequest struct {
	Input      []byte `json:"input,omitempty"`
	Algorithm  string `json:"algorithm,omitempty"`
	Plaintext  []byte `json:"plaintext,omitempty"`
	KeyVersion int    `json:"key_version,omitempty"`
	Ciphertext string `json:"ciphertext,omitempty"`
}

type transitReply struct {
	HMAC       string `json:"hmac"`
	Ciphertext string `json:"ciphertext"`
	Plaintext  []byte `json:"plaintext"`
}

// New checks cfg and returns its backend. It neither calls Vault nor reads the
// files that cfg names.
func New(cfg Config) (backends.Backend, error) {
	cfg, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	if _, err := newClient(cfg, nil); err != nil {
		return nil, err
	}
	b := &backend{cfg: cfg, warning: transport.CleartextWarning(cfg.Address)}
	b.background, b.stop = context.WithCancel(context.Background())
	b.leases = session.New(session.Source[*lease]{
		Origin:   "Vault at " + cfg.Address,
		Acquire:  b.login,
		Rejected: session.DeniedOrUntrusted,
		Retire:   b.retire,
	})
	return b, nil
}

func (b *backend) Info() backends.Info {
	current, expiry, ok := b.leases.Peek()
	if ok && b.cfg.TokenFile != "" {
		expiry = current.lifetime.known().expiry
	}
	return backends.Info{
		Type:             "vault",
		Key:              b.cfg.Key,
		Warning:          b.warning,
		Cleartext:        b.warning != "",
		Principal:        b.cfg.identity().principal,
		CredentialSource: b.cfg.identity().source,
		CredentialExpiry: expiry,
	}
}

func (b *backend) Holds(key backends.Key) bool       { return key.Name == b.cfg.Key }
func (b *backend) Refresh(ctx context.Context) error { return b.leases.Refresh(ctx) }
func (b *backend) Close() error                      { b.LogOut(); return nil }

// Wrap asks for the HMAC first: that fails on a deleted key, whereas encrypt
// would create a new one if the policy allowed it.
func (b *backend) Wrap(ctx context.Context, plaintext []byte) (wrapped backends.Wrapped, err error) {
	if len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		return wrapped, b.failure(backends.BadRequest, "encrypt",
			fmt.Errorf("the plaintext must be 1 to %d bytes", backends.MaxPlaintext))
	}
	err = b.use(ctx, func(c *api.Client) error {
		mark, err := b.transit(ctx, c, "hmac", transitRequest{
			Input:     []byte(fingerprintInput),
			Algorithm: fingerprintHash,
		})
		if err != nil {
			return err
		}
		version := versionOf(mark.HMAC)
		if version == 0 {
			return b.failure(backends.Outage, "hmac", errMalformed)
		}
		sealed, err := b.transit(ctx, c, "encrypt", transitRequest{Plaintext: plaintext, KeyVersion: version})
		if err != nil {
			return err
		}
		if versionOf(sealed.Ciphertext) != version {
			return b.failure(backends.Outage, "encrypt", errMalformed)
		}
		wrapped = backends.Wrapped{
			Key: backends.Key{
				Name:        b.cfg.Key,
				Version:     strconv.Itoa(version),
				Fingerprint: digest.Short(mark.HMAC),
			},
			Ciphertext: []byte(sealed.Ciphertext),
		}
		return nil
	})
	return wrapped, err
}

func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (unwrapped backends.Unwrapped, err error) {
	if !b.Holds(wrapped.Key) {
		return unwrapped, b.failure(backends.BadRequest, "decrypt",
			errors.New("the data is under a key of another name"))
	}
	ciphertext := string(wrapped.Ciphertext)
	if versionOf(ciphertext) == 0 {
		return unwrapped, b.failure(backends.BadRequest, "decrypt", errors.New("the data is not a Transit ciphertext"))
	}
	err = b.use(ctx, func(c *api.Client) error {
		opened, err := b.transit(ctx, c, "decrypt", transitRequest{Ciphertext: ciphertext})
		if err == nil && len(opened.Plaintext) == 0 {
			return b.failure(backends.Outage, "decrypt", errMalformed)
		}
		unwrapped.Plaintext = opened.Plaintext
		return err
	})
	return unwrapped, err
}

// CheckUnwrap sends junk, which Vault looks at only once the policy and the key have passed.
func (b *backend) CheckUnwrap(ctx context.Context) error {
	junk := "vault:v1:" + base64.StdEncoding.EncodeToString(make([]byte, 60))
	_, err := b.UnwrapLegacy(ctx, backends.Stored{Ciphertext: []byte(junk)})
	return fail.UnlessBadRequest(err)
}

// UnwrapLegacy reads a bare Transit string, which is what the usual Vault
// plugins store. Their key_id and annotations are not needed.
func (b *backend) UnwrapLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	out, err := b.Unwrap(ctx, backends.Wrapped{Key: backends.Key{Name: b.cfg.Key}, Ciphertext: stored.Ciphertext})
	return out.Plaintext, err
}

func (b *backend) transit(
	ctx context.Context, c *api.Client, operation string, request transitRequest,
) (transitReply, error) {
	path := b.cfg.Mount + "/" + operation + "/" + b.cfg.Key
	answer, err := post(ctx, c, path, request)
	if err != nil {
		sorted := sortError(err, func(r refusal) *backends.Error { return r.ofTransit(operation, path) })
		sorted.Action, sorted.Key, sorted.Principal = operation, b.cfg.Key, b.cfg.identity().principal
		return transitReply{}, sorted
	}
	transport.NoteRequestID(ctx, answer.RequestID)
	return answer.Data, nil
}

func (b *backend) failure(kind backends.Kind, operation string, err error) error {
	return &backends.Error{Kind: kind, Action: operation, Key: b.cfg.Key, Err: err}
}

// versionOf returns N of "vault:vN:BASE64", or 0 unless text is spelled just as
// Transit writes it. Transit itself reads several spellings of one ciphertext.
func versionOf(text string) int {
	rest, ok := strings.CutPrefix(text, "vault:v")
	if !ok || len(text) > maxCiphertext {
		return 0
	}
	number, body, _ := strings.Cut(rest, ":")
	version, err := strconv.Atoi(number)
	if err != nil || version < 1 || strconv.Itoa(version) != number {
		return 0
	}
	raw, err := base64.StdEncoding.DecodeString(body)
	if err != nil || len(raw) == 0 || base64.StdEncoding.EncodeToString(raw) != body {
		return 0
	}
	return version
}
