// Package awskms is the AWS KMS backend. It needs only kms:Encrypt and
// kms:Decrypt, and also reads what aws-encryption-provider stored.
package awskms

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/kms"
	"github.com/aws/aws-sdk-go-v2/service/kms/types"
	"github.com/aws/smithy-go/middleware"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/session"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// maxBlob is the largest ciphertext that KMS accepts.
const maxBlob = 6144

// backend is the key in one region.
type backend struct {
	cfg         Config
	key         keyRef
	contextHash string
	// warning is of a configured endpoint without TLS, in any region.
	warning string
	// region is empty if it is left to the SDK's chain.
	region     string
	route      route
	identities *session.Keeper[*identity]
	client     atomic.Pointer[client]
	replicas   []backends.Backend
	// resolved is the key ARN that the latest Wrap got back.
	resolved atomic.Pointer[keyRef]
	// alias is nil unless the key is an alias.
	alias *aliasHistory
}

// New checks cfg and returns its backend. It makes no call: region and
// credentials are found on first use, and sought again until they are there.
func New(cfg Config) (backends.Backend, error) {
	return newIn(time.Now, func(*http.Transport) {}, cfg)
}

// newIn takes the clock and the network, which tests replace.
func newIn(now func() time.Time, adjustTransport func(*http.Transport), cfg Config) (backends.Backend, error) {
	key, err := parseKey(cfg.Key)
	if err != nil {
		return nil, err
	}
	if !key.bare() && !isRegion(key.region) {
		return nil, fmt.Errorf("AWS key %q has no valid region; give the whole ARN", cfg.Key)
	}
	if err := cfg.check(key); err != nil {
		return nil, err
	}
	if err := checkSourcesForFIPS(context.Background()); err != nil {
		return nil, err
	}
	allowed, err := parseRoles(cfg.AllowedRoles)
	if err != nil {
		return nil, err
	}
	cfg.EncryptionContext = maps.Clone(cfg.EncryptionContext)
	if len(cfg.EncryptionContext) == 0 {
		cfg.EncryptionContext = nil
	}
	warning := transport.CleartextWarning(append(slices.Sorted(maps.Values(cfg.ReplicaEndpoints)), cfg.Endpoint)...)
	// Each region has its own credentials, so that it needs no other's STS.
	in := func(region string, to route) *backend {
		b := &backend{cfg: cfg, key: key, contextHash: cfg.contextHash(), warning: warning, region: region, route: to}
		if key.multiRegion() {
			b.key = key.in(region)
		}
		if key.alias() {
			b.alias = &aliasHistory{now: now}
		}
		source := identitySource{
			key: b.key.String(), region: region, assumeRole: cfg.AssumeRole, allowed: allowed,
			adjustTransport: adjustTransport,
		}
		b.identities = session.New(session.Source[*identity]{
			Origin:  "the source of credentials and region (by default the metadata service)",
			Acquire: source.acquire, Rejected: credentialsRejected,
		})
		return b
	}
	home := in(cfg.homeRegion(key), route{own: cfg.Endpoint})
	for _, region := range cfg.ReplicaRegions {
		home.replicas = append(home.replicas, in(region, route{
			own: cfg.ReplicaEndpoints[region], replica: true, homeRegion: home.region, homeEndpoint: cfg.Endpoint,
		}))
	}
	return home, nil
}

func (b *backend) Info() backends.Info {
	info := backends.Info{Type: "aws", Key: b.cfg.Key, Location: b.region, Warning: b.warning}
	if c := b.client.Load(); c != nil {
		info.Warning = cmp.Or(b.warning, c.warning)
	}
	info.Cleartext = info.Warning != ""
	if id, expires, ok := b.identities.Peek(); ok {
		info.Principal, info.CredentialSource, info.CredentialExpiry = id.principal, id.source, expires
	}
	return info
}

func (b *backend) Replicas() []backends.Backend { return b.replicas }

func (b *backend) Holds(key backends.Key) bool {
	_, ok := b.pin(key.Name)
	return ok
}

func (b *backend) Names(key string) bool {
	if b.alias == nil {
		_, ok := b.pin(key)
		return ok
	}
	present, former, _ := b.alias.targets()
	return present.is(key) || former.is(key)
}

// pin confines a bare id or alias to the place where KMS last found it. Until
// that is known the KeyId stays bare, which KMS confines in the same way.
func (b *backend) pin(name string) (string, bool) {
	key := b.key
	if found := b.resolved.Load(); found != nil && key.bare() {
		key.partition, key.region, key.account = found.partition, found.region, found.account
	}
	return key.pin(name)
}

func (b *backend) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	if len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		problem := fmt.Sprintf("AWS KMS encrypts 1 to %d bytes, not %d", backends.MaxPlaintext, len(plaintext))
		return backends.Wrapped{}, fail.BadRequest(problem, "")
	}
	used, blob, err := b.encrypt(ctx, b.key.String(), plaintext)
	if err != nil {
		return backends.Wrapped{}, b.excuseWrap(ctx, err)
	}
	b.resolved.Store(&used)
	if b.alias != nil {
		b.alias.note(target{key: used.String(), blob: bytes.Clone(blob)})
	}
	return backends.Wrapped{Key: backends.Key{Name: used.name(), Context: b.contextHash}, Ciphertext: blob}, nil
}

func (b *backend) encrypt(ctx context.Context, keyID string, plaintext []byte) (used keyRef, blob []byte, err error) {
	input := &kms.EncryptInput{KeyId: &keyID, Plaintext: plaintext, EncryptionContext: b.cfg.EncryptionContext}
	err = b.call(ctx, "kms:Encrypt", keyID, func(c *kms.Client, as func(*kms.Options)) error {
		out, err := c.Encrypt(ctx, input, as)
		if err != nil {
			return err
		}
		noteRequest(ctx, out.ResultMetadata)
		used, err = parseKey(aws.ToString(out.KeyId))
		if err != nil || used.bare() || len(out.CiphertextBlob) == 0 {
			return errMalformed
		}
		blob = out.CiphertextBlob
		return nil
	})
	return used, blob, err
}

func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	keyID, ok := b.pin(wrapped.Key.Name)
	if !ok {
		return backends.Unwrapped{}, fail.BadRequest("the data is under another key than "+b.cfg.Key,
			"add its key as a decryptOnly backend")
	}
	if wrapped.Key.Context != b.contextHash {
		return backends.Unwrapped{}, fail.BadRequest("the data was written under another encryption context",
			"add the key with its former context as a decryptOnly backend")
	}
	out, err := b.decrypt(ctx, &keyID, wrapped.Ciphertext)
	return out.Unwrapped, b.excuseUnwrap(ctx, keyID, err)
}

// CheckUnwrap prefers a round trip, since KMS promises of a dry run only that it checks rights.
func (b *backend) CheckUnwrap(ctx context.Context) error {
	key := b.key.String()
	used, blob, err := b.encrypt(ctx, key, []byte{0})
	if err == nil {
		_, err = b.decrypt(ctx, new(used.String()), blob)
		return err
	}
	if !backends.AsError(err).MayStillUnwrap() {
		return err
	}
	input := &kms.DecryptInput{
		KeyId: &key, EncryptionContext: b.cfg.EncryptionContext,
		DryRun: new(true), DryRunModifiers: []types.DryRunModifierType{types.DryRunModifierTypeIgnoreCiphertext},
	}
	return b.call(ctx, "kms:Decrypt", key, func(c *kms.Client, as func(*kms.Options)) error {
		_, err := c.Decrypt(ctx, input, as)
		if _, passed := errors.AsType[*types.DryRunOperationException](err); passed {
			return nil
		}
		return cmp.Or(err, errMalformed)
	})
}

func (*backend) DirectCiphertext(wrapped backends.Wrapped) []byte {
	return append([]byte("1"), wrapped.Ciphertext...)
}

// UnwrapLegacy reads the byte '1' followed by a KMS blob. Early KMS v1 data
// lacks that byte. No key is named, so data of an earlier key stays readable.
func (b *backend) UnwrapLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	plaintext, _, err := b.UnwrapAny(ctx, stored)
	return plaintext, err
}

func (b *backend) UnwrapAny(ctx context.Context, stored backends.Stored) (_ []byte, key string, _ error) {
	blob, prefixed := bytes.CutPrefix(stored.Ciphertext, []byte("1"))
	if !prefixed && !stored.V1 {
		return nil, "", fail.BadRequest("the ciphertext is in neither the envelope nor the direct format",
			"check that this socket belongs to the provider that wrote it")
	}
	out, err := b.decrypt(ctx, nil, blob)
	if err != nil {
		// The state is that of the blob's key, which may not be ours, so it
		// must not count against the breaker. The probe judges our key.
		if e := backends.AsError(err); e.Code == codeInvalidState && !fromExternalKeyStore(e) {
			e.Kind = backends.KeyUnusable
		}
	}
	return out.Plaintext, out.key, err
}

// decrypted is the result of kms:Decrypt, with the name of the key that KMS used.
type decrypted struct {
	backends.Unwrapped
	key string
}

func (b *backend) decrypt(ctx context.Context, keyID *string, blob []byte) (decrypted, error) {
	var result decrypted
	if len(blob) == 0 || len(blob) > maxBlob {
		problem := fmt.Sprintf("an AWS ciphertext has 1 to %d bytes, not %d", maxBlob, len(blob))
		return result, fail.BadRequest(problem, "")
	}
	input := &kms.DecryptInput{KeyId: keyID, CiphertextBlob: blob, EncryptionContext: b.cfg.EncryptionContext}
	key := cmp.Or(aws.ToString(keyID), "the ciphertext's key")
	err := b.call(ctx, "kms:Decrypt", key, func(c *kms.Client, as func(*kms.Options)) error {
		out, err := c.Decrypt(ctx, input, as)
		if err != nil {
			return err
		}
		noteRequest(ctx, out.ResultMetadata)
		used, err := parseKey(aws.ToString(out.KeyId))
		if err != nil || len(out.Plaintext) == 0 {
			return errMalformed
		}
		result.Plaintext, result.key = out.Plaintext, used.name()
		if material := aws.ToString(out.KeyMaterialId); material != "" {
			result.Version = digest.Short(material)
		}
		return nil
	})
	return result, err
}

// call runs one KMS operation as the current identity and sorts its error.
func (b *backend) call(ctx context.Context, action, key string, op func(*kms.Client, func(*kms.Options)) error) error {
	return b.identities.Do(ctx, func(id *identity) error {
		if b.client.Load() == nil {
			b.client.CompareAndSwap(nil, newClient(id.sdk, b.route, b.cfg.SourceARN))
		}
		err := op(b.client.Load().kms, func(o *kms.Options) {
			o.Credentials, o.Region = id.sdk.Credentials, id.sdk.Region
		})
		if err == nil {
			return nil
		}
		if reply, ok := errors.AsType[*awshttp.ResponseError](err); ok {
			transport.NoteRequestID(ctx, reply.RequestID)
		}
		return sortError(err, action, key, id)
	})
}

func (b *backend) Refresh(ctx context.Context) error { return b.identities.Refresh(ctx) }

func (b *backend) Close() error {
	b.identities.Close()
	if c := b.client.Load(); c != nil {
		c.transport.CloseIdleConnections()
	}
	var err error
	for _, replica := range b.replicas {
		err = errors.Join(err, replica.Close())
	}
	return err
}

func noteRequest(ctx context.Context, metadata middleware.Metadata) {
	id, _ := awsmiddleware.GetRequestIDMetadata(metadata)
	transport.NoteRequestID(ctx, id)
}
