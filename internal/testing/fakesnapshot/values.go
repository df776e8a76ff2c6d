package fakesnapshot

import (
	stdaes "crypto/aes"
	"crypto/rand"
	"encoding/binary"
	"path"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	kmsv2 "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"
	"k8s.io/apiserver/pkg/storage/value/encrypt/secretbox"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// Content is the one value of each Secret.
const Content = "top-secret-content"

// Cipher is how the API server encrypts an object under a data key.
type Cipher string

// The ciphers. Those that are providers too have the provider's name.
const (
	Seed      Cipher = "seed"
	GCM       Cipher = "aesgcm"
	CBC       Cipher = "aescbc"
	Secretbox Cipher = "secretbox"
)

// Provider returns what is stored for an object under a name.
type Provider func(name string, object []byte) []byte

// Plaintext is the identity provider.
func Plaintext(_ string, object []byte) []byte { return object }

// Secret puts a Secret of the default namespace through a provider.
func (s *Store) Secret(name string, p Provider) *Store {
	name = "secrets/default/" + name
	raw, err := (&corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{
			Name:            path.Base(name),
			Namespace:       "default",
			UID:             "old-uid",
			OwnerReferences: []metav1.OwnerReference{{Name: "owner"}},
		},
		Data: map[string][]byte{"value": []byte(Content)},
	}).Marshal()
	testbed.Must(s.t, err)
	return s.Put(name, p(name, Protobuf(s.t, "v1", "Secret", raw)))
}

// Protobuf frames a serialised object as the API server does.
func Protobuf(t testing.TB, apiVersion, kind string, raw []byte) []byte {
	framed, err := (&runtime.Unknown{
		TypeMeta: runtime.TypeMeta{APIVersion: apiVersion, Kind: kind},
		Raw:      raw,
	}).Marshal()
	testbed.Must(t, err)
	return append([]byte("k8s\x00"), framed...)
}

func encrypter(t testing.TB, cipher Cipher, key []byte) Provider {
	block, err := stdaes.NewCipher(key)
	testbed.Must(t, err)
	transformer := aes.NewCBCTransformer(block)
	switch cipher {
	case Seed:
		transformer, err = aes.NewHKDFExtendedNonceGCMTransformer(key)
	case GCM:
		transformer, err = aes.NewGCMTransformer(block)
	case Secretbox:
		transformer = secretbox.NewSecretboxTransformer([32]byte(key))
	}
	testbed.Must(t, err)
	return func(name string, object []byte) []byte {
		data, err := transformer.TransformToStorage(t.Context(), object, value.DefaultContext("/registry/"+name))
		testbed.Must(t, err)
		return data
	}
}

// Static is the aescbc, aesgcm or secretbox provider.
func Static(t testing.TB, cipher Cipher, keyName string, key []byte) Provider {
	encrypt := encrypter(t, cipher, key)
	return func(name string, object []byte) []byte {
		return append([]byte("k8s:enc:"+string(cipher)+":v1:"+keyName+":"), encrypt(name, object)...)
	}
}

// Plugin answers Encrypt. Its answer's V1 chooses the stored format.
type Plugin func(dataKey []byte) backends.Stored

// KMS is a KMS provider that writes under one data key.
func KMS(t testing.TB, providerName string, cipher Cipher, plugin Plugin) Provider {
	key := make([]byte, 32)
	rand.Read(key)
	wrapped, encrypt := plugin(key), encrypter(t, cipher, key)
	return func(name string, object []byte) []byte {
		data := encrypt(name, object)
		if wrapped.V1 {
			//nolint:gosec // The API server refuses more.
			size := binary.BigEndian.AppendUint16(nil, uint16(len(wrapped.Ciphertext)))
			return slices.Concat([]byte("k8s:enc:kms:v1:"+providerName+":"), size, wrapped.Ciphertext, data)
		}
		message := &kmsv2.EncryptedObject{
			EncryptedData:      data,
			KeyID:              wrapped.KeyID,
			EncryptedDEKSource: wrapped.Ciphertext,
			Annotations:        wrapped.Annotations,
		}
		if cipher == Seed {
			message.EncryptedDEKSourceType = kmsv2.EncryptedDEKSourceType_HKDF_SHA256_XNONCE_AES_GCM_SEED
		}
		body, err := proto.Marshal(message)
		testbed.Must(t, err)
		return append([]byte("k8s:enc:kms:v2:"+providerName+":"), body...)
	}
}

// Envelope is a gateway that writes under one KEK, with a slot of each backend.
func Envelope(t testing.TB, v1 bool, writers ...backends.Backend) Plugin {
	return DatedEnvelope(t, time.Now(), v1, writers...)
}

// DatedEnvelope is Envelope under a KEK that was made at some time.
func DatedEnvelope(t testing.TB, created time.Time, v1 bool, writers ...backends.Backend) Plugin {
	kek := envelope.NewKEK()
	kek.Created = created
	var slots []envelope.Slot
	for _, b := range writers {
		wrapped, err := b.Wrap(t.Context(), kek.Payload(b.Info().Type))
		testbed.Must(t, err)
		slots = append(slots, envelope.Slot{Type: b.Info().Type, Wrapped: wrapped})
	}
	key, err := kek.Bind(envelope.KeyID(0, 0, slots), slots)
	testbed.Must(t, err)
	return func(dataKey []byte) backends.Stored {
		return backends.Stored{
			V1: v1, Ciphertext: key.Seal(dataKey, v1), KeyID: key.Header.KeyID,
			Annotations: map[string][]byte{envelope.Annotation: key.Header.Bytes()},
		}
	}
}

// Direct is a plugin that writes aws-encryption-provider's format.
func Direct(t testing.TB, v1 bool, b backends.Backend) Plugin {
	return func(dataKey []byte) backends.Stored {
		wrapped, err := b.Wrap(t.Context(), dataKey)
		testbed.Must(t, err)
		return backends.Stored{V1: v1, Ciphertext: append([]byte("1"), wrapped.Ciphertext...), KeyID: b.Info().Key}
	}
}
