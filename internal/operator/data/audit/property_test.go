package audit_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/aes"
	"k8s.io/apiserver/pkg/storage/value/encrypt/envelope"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

const content = `{"apiVersion":"v1"}`

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// randomNames returns names that often begin with each other, or are equal.
func randomNames(r *rand.Rand) []string {
	names := []string{pick(r, "k", "aescbc", "key-2026-01-02T03", ":", "a/b", "ключ")}
	for range 3 {
		tail := pick(r, "", ":", ":1", ":04:05Z", "1", ":v1:k", "/1", ":K", ":0123456789abcde", ": é")
		names = append(names, pick(r, names...)+tail)
	}
	return names
}

func encryptionFile(t *testing.T, entries []apiv1.ResourceConfiguration) string {
	text, err := json.Marshal(apiv1.EncryptionConfiguration{
		TypeMeta:  metav1.TypeMeta{APIVersion: "apiserver.config.k8s.io/v1", Kind: "EncryptionConfiguration"},
		Resources: entries,
	})
	testbed.Must(t, err)
	return testbed.WriteFile(t, "encryption.json", text)
}

type staticKey struct {
	cipher fake.Cipher
	name   string
	secret []byte
}

// staticEntry is an entry of resources. A key with no cipher stands for identity.
type staticEntry struct {
	resources []string
	keys      []staticKey
}

func staticFile(t *testing.T, entries []staticEntry, without string) string {
	var all []apiv1.ResourceConfiguration
	for _, entry := range entries {
		r := apiv1.ResourceConfiguration{Resources: entry.resources}
		for _, key := range entry.keys {
			if key.name == without {
				key.name = "unrelated"
			}
			keys := []apiv1.Key{{Name: key.name, Secret: base64.StdEncoding.EncodeToString(key.secret)}}
			r.Providers = append(r.Providers, map[fake.Cipher]apiv1.ProviderConfiguration{
				fake.CBC:       {AESCBC: &apiv1.AESConfiguration{Keys: keys}},
				fake.GCM:       {AESGCM: &apiv1.AESConfiguration{Keys: keys}},
				fake.Secretbox: {Secretbox: &apiv1.SecretboxConfiguration{Keys: keys}},
				"":             {Identity: &apiv1.IdentityConfiguration{}},
			}[key.cipher])
		}
		all = append(all, r)
	}
	return encryptionFile(t, all)
}

type storedObject struct {
	resource, path string
	value          []byte
}

// unreadable names the objects that kube-apiserver's own code cannot read with a file.
func unreadable(t *testing.T, file string, objects []storedObject) (names []string) {
	loaded, err := encryptionconfig.LoadEncryptionConfig(t.Context(), file, false, "test")
	testbed.Must(t, err)
	for _, o := range objects {
		transformers, key := encryptionconfig.StaticTransformers(loaded.Transformers), "/registry/"+o.path
		got, _, err := transformers.TransformerForResource(schema.ParseGroupResource(o.resource)).
			TransformFromStorage(t.Context(), o.value, value.DefaultContext(key))
		if err != nil || string(got) != content {
			_, name := stored.DefaultPrefix.Name(key)
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func lostIn(t *testing.T, snapshot string, keys *unlock.Keys, without ...string) (names []string) {
	r, err := audit.Run(t.Context(), audit.Options{Keys: keys, Without: without, MaxNames: 1000}, open(t, snapshot))
	testbed.Must(t, err)
	for _, p := range r.Sources[0].LostObjects {
		names = append(names, p.Object)
	}
	return names
}

func randomStaticCluster(t *testing.T, r *rand.Rand, names []string) (entries []staticEntry, objects []storedObject) {
	keys := []staticKey{{}}
	for range 5 {
		secret := bytes.Repeat([]byte{pick[byte](r, 1, 2, 3)}, 32)
		keys = append(keys, staticKey{pick(r, fake.CBC, fake.CBC, fake.GCM, fake.Secretbox), pick(r, names...), secret})
	}
	// The API server refuses a name after a wildcard that covers it.
	for _, resources := range [][]string{
		{"secrets"}, {"secrets", "deployments.apps"}, {"deployments", "events", "widgets.example.com"},
		{"*.apps", "*.example.com"}, {"*."}, {"*.*"},
	} {
		if r.IntN(2) == 0 || len(entries) == 0 && resources[0] == "*.*" {
			listed := []staticKey{pick(r, keys...), pick(r, keys...), pick(r, keys...)}
			entries = append(entries, staticEntry{resources, listed})
		}
	}
	for resource, folder := range map[string]string{
		"secrets": "secrets", "events": "events", "deployments.apps": "deployments",
		"ingresses.networking.k8s.io": "ingress", "widgets.example.com": "example.com/widgets",
	} {
		for i, key := range keys {
			o := storedObject{resource, fmt.Sprint(folder, "/default/", i), []byte(content)}
			if key.cipher != "" {
				o.value = fake.Static(t, key.cipher, key.name, key.secret)(o.path, o.value)
			}
			objects = append(objects, o)
		}
	}
	return entries, objects
}

func TestWhatIsCalledSafeStillOpensInTheAPIServer(t *testing.T) {
	t.Parallel()
	needed, spared := 0, 0
	for seed := range uint64(60) {
		r := rand.New(rand.NewPCG(seed, 1))
		names, store := randomNames(r), fake.New(t)
		entries, objects := randomStaticCluster(t, r, names)
		for _, o := range objects {
			store.Put(o.path, o.value)
		}
		snapshot, file := store.Save(), staticFile(t, entries, "no key")
		keys, err := unlock.Load(unlock.Files{EncryptionConfig: file})
		testbed.Must(t, err)
		before := unreadable(t, file, objects)
		if got := lostIn(t, snapshot, keys); !slices.Equal(got, before) {
			t.Fatalf("seed %d: audit cannot read %q, the API server %q", seed, got, before)
		}
		for _, name := range names {
			withFile, byNames := lostIn(t, snapshot, keys, name), lostIn(t, snapshot, keysOf(), name)
			spared += len(objects) - len(withFile)
			for _, object := range unreadable(t, staticFile(t, entries, name), objects) {
				if slices.Contains(before, object) {
					continue
				}
				needed++
				if !slices.Contains(withFile, object) || !slices.Contains(byNames, object) {
					t.Fatalf("seed %d: %s needs %q; lost are %q, and with no file %q",
						seed, object, name, withFile, byNames)
				}
			}
		}
	}
	if needed < 100 || spared < 100 {
		t.Errorf("only %d objects needed a key and %d were spared", needed, spared)
	}
}

// v1Plugin is a KMS v1 plugin that opens only what it wrapped.
type v1Plugin struct {
	wrap    fake.Plugin
	wrapped map[string][]byte
}

func (p v1Plugin) Encrypt(key []byte) ([]byte, error) {
	ciphertext := p.wrap(key).Ciphertext
	p.wrapped[string(ciphertext)] = key
	return ciphertext, nil
}

func (p v1Plugin) Decrypt(ciphertext []byte) ([]byte, error) {
	if key := p.wrapped[string(ciphertext)]; key != nil {
		return key, nil
	}
	return nil, fmt.Errorf("%d foreign bytes", len(ciphertext))
}

// Only KMS v1 allows colons in a provider's name.
func TestKMSProviderNamesAreMatchedAsTheAPIServerDoes(t *testing.T) {
	t.Parallel()
	b := newBackend("a")
	plugin := v1Plugin{fake.Envelope(t, true, b), map[string][]byte{}}
	provider := func(name string) value.PrefixTransformer {
		return value.PrefixTransformer{
			Prefix:      []byte("k8s:enc:kms:v1:" + name + ":"),
			Transformer: envelope.NewEnvelopeTransformer(plugin, 0, aes.NewGCMTransformer),
		}
	}
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(seed, 2))
		names, store := randomNames(r), fake.New(t)
		listed := pick(r, names...)
		var want []string
		for i, name := range names {
			path := fmt.Sprint("secrets/default/", i)
			key := value.DefaultContext("/registry/" + path)
			raw, err := value.NewPrefixTransformers(nil, provider(name)).
				TransformToStorage(t.Context(), []byte(content), key)
			testbed.Must(t, err)
			store.Put(path, raw)
			got, _, _ := value.NewPrefixTransformers(nil, provider(listed)).TransformFromStorage(t.Context(), raw, key)
			if string(got) != content {
				want = append(want, path)
			}
		}
		keys, err := unlock.Served(
			[]gateway.Keyring{{Listen: "/a.sock", Backends: []policy.Member{{Name: "a", Backend: b}}}},
			encryptionFile(t, []apiv1.ResourceConfiguration{{
				Resources: []string{"secrets"},
				Providers: []apiv1.ProviderConfiguration{
					{KMS: &apiv1.KMSConfiguration{Name: listed, Endpoint: "unix:///a.sock"}},
				},
			}}))
		testbed.Must(t, err)
		if got := lostIn(t, store.Save(), keys); !slices.Equal(got, want) {
			t.Fatalf("seed %d: with %q of %q audit cannot read %q, the API server %q", seed, listed, names, got, want)
		}
	}
}
