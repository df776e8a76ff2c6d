package reseal

import (
	"context"
	"crypto/cipher"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	"k8s.io/apiserver/pkg/storage/value/encrypt/envelope"
	"k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2"
	kmsservice "k8s.io/kms/pkg/service"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
)

// caller stands where an API server names itself, its provider and its request.
const caller = "kms-gatewayctl"

// Form is how a value is stored, apart from its keys. A value keeps it, so that
// the API server that read the old one reads the new, whatever its release.
type Form struct {
	// API is KMSv1 or KMSv2.
	API stored.Provider
	// Name is the provider's.
	Name string
	// Older means AES-CBC under KMS v1, and a data key in place of a seed under v2.
	Older bool
}

// ring is one keyring behind each of the API server's transformers.
type ring struct {
	Keyring
	gcm, cbc value.Transformer
	v2       v2Service
	// Each of these costs an Encrypt, which is made on first use.
	seed, dataKey func() (v2Key, error)
}

func newRing(ctx context.Context, conn *grpc.ClientConn, k Keyring) *ring {
	v1 := v1Service{ctx, kmsclient.New(conn, true)}
	v2 := v2Service{kmsclient.New(conn, false), unlock.NewMemo[string, []byte]()}
	newCBC := func(block cipher.Block) (value.Transformer, error) { return aes.NewCBCTransformer(block), nil }
	return &ring{
		Keyring: k,
		gcm:     envelope.NewEnvelopeTransformer(v1, 0, aes.NewGCMTransformer),
		cbc:     envelope.NewEnvelopeTransformer(v1, 0, newCBC),
		v2:      v2,
		seed:    sync.OnceValues(func() (v2Key, error) { return newV2Key(ctx, v2, true) }),
		dataKey: sync.OnceValues(func() (v2Key, error) { return newV2Key(ctx, v2, false) }),
	}
}

// v2Key is what KMS v2 values are written under.
type v2Key struct {
	state kmsv2.State
	// seed is nil for a data key.
	seed []byte
}

func newV2Key(ctx context.Context, service v2Service, useSeed bool) (key v2Key, err error) {
	const outlastsAnyRun = 365 * 24 * time.Hour
	transformer, object, cacheKey, err := kmsv2.GenerateTransformer(ctx, caller, service, useSeed)
	if err != nil {
		return key, err
	}
	key.state = kmsv2.State{
		Transformer:                           transformer,
		EncryptedObjectKeyID:                  object.GetKeyID(),
		EncryptedObjectEncryptedDEKSource:     object.GetEncryptedDEKSource(),
		EncryptedObjectAnnotations:            object.GetAnnotations(),
		EncryptedObjectEncryptedDEKSourceType: object.GetEncryptedDEKSourceType(),
		ExpirationTimestamp:                   time.Now().Add(outlastsAnyRun),
		CacheKey:                              cacheKey,
	}
	if useSeed {
		key.seed, err = service.Decrypt(ctx, caller, &kmsservice.DecryptRequest{
			Ciphertext: object.GetEncryptedDEKSource(), KeyID: object.GetKeyID(), Annotations: object.GetAnnotations(),
		})
	}
	return key, err
}

// newV2Transformer is made for each value, since a seed's transformer keeps every key that it derives for minutes.
func newV2Transformer(service v2Service, state kmsv2.State) value.Transformer {
	return kmsv2.NewEnvelopeTransformer(service, caller, func() (kmsv2.State, error) { return state, nil }, caller)
}

func (r *ring) writer(f Form) (value.Transformer, error) {
	if f.API == stored.KMSv1 {
		return r.reader(f), nil
	}
	get := r.seed
	if f.Older {
		get = r.dataKey
	}
	key, err := get()
	if err == nil && key.seed != nil {
		key.state.Transformer, err = aes.NewHKDFExtendedNonceGCMTransformer(key.seed)
	}
	return newV2Transformer(r.v2, key.state), err
}

func (r *ring) reader(f Form) value.Transformer {
	switch {
	case f.API == stored.KMSv2:
		return newV2Transformer(r.v2, kmsv2.State{})
	case f.Older:
		return r.cbc
	}
	return r.gcm
}

// Seal returns what an API server would store for an object under an etcd key.
func (g *Gateway) Seal(ctx context.Context, f Form, etcdKey string, object []byte) ([]byte, error) {
	i, err := g.routes.keyring(f)
	if err != nil {
		return nil, err
	}
	writer, err := g.rings[i].writer(f)
	if err != nil {
		return nil, err
	}
	return prefixed(f, writer).TransformToStorage(ctx, object, value.DefaultContext(etcdKey))
}

// Open undoes Seal. It refuses a value that lacks a slot of its keyring.
func (g *Gateway) Open(ctx context.Context, f Form, etcdKey string, raw []byte) ([]byte, error) {
	i, err := g.routes.keyring(f)
	if err != nil {
		return nil, err
	}
	v, err := stored.Parse(raw)
	if err != nil {
		return nil, err
	}
	r := g.rings[i]
	if v.Header != nil && len(v.Header.Slots) < r.Slots {
		return nil, fmt.Errorf("it has %d of %d slots, since a backend failed meanwhile", len(v.Header.Slots), r.Slots)
	}
	object, _, err := prefixed(f, r.reader(f)).TransformFromStorage(ctx, raw, value.DefaultContext(etcdKey))
	return object, err
}

func prefixed(f Form, t value.Transformer) value.Transformer {
	prefix := []byte(f.API.Marker() + f.Name + ":")
	return value.NewPrefixTransformers(nil, value.PrefixTransformer{Prefix: prefix, Transformer: t})
}
