package audit_test

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"os"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Several AWS names can mean one key, and one backend can open another's data.
func TestWithoutKeySeesThroughAWSNames(t *testing.T) {
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	for _, entry := range aws.Env() {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	backend := func(key string, context map[string]string) backends.Backend {
		b, err := awskms.New(awskms.Config{Key: key, EncryptionContext: context})
		testbed.Must(t, err)
		t.Cleanup(func() { _ = b.Close() })
		return b
	}
	oldKey, newKey := aws.CreateKey(fakeaws.KeySpec{}), aws.CreateKey(fakeaws.KeySpec{Replicas: []string{"eu-west-1"}})
	aliasARN := aws.SetAlias("alias/k8s", oldKey)
	old, next, alias := backend(oldKey.ARN, nil), backend(newKey.ARN, nil), backend("alias/k8s", nil)
	direct := func(v1 bool, b backends.Backend) fake.Provider {
		return fake.KMS(t, "aep", fake.GCM, fake.Direct(t, v1, b))
	}
	store := fake.New(t).Secret("alias", direct(false, alias)).Secret("old", envelopeOf(t, alias)).
		Secret("new", envelopeOf(t, next)).
		Secret("v1-old", direct(true, old)).Secret("v1-new", direct(true, next)).
		Secret("v2-old", direct(false, old)).Secret("v2-new", direct(false, next))
	aws.SetAlias("alias/k8s", newKey)

	wantLost(t, run(t, store, options(oldKey.ID)), "alias", "old", "v1-new", "v1-old", "v2-old")
	wantLost(t, run(t, store, options(newKey.In("eu-west-1").ARN)), "alias", "new", "v1-new", "v1-old", "v2-new")
	for _, stays := range []backends.Backend{next, alias} {
		for _, spelling := range []string{oldKey.ARN, oldKey.ID, "b1"} {
			wantLost(t, run(t, store, options(spelling, stays, old)), "alias", "old", "v1-old", "v2-old")
		}
	}
	wantLost(t, run(t, store, options(oldKey.ARN, alias)), "alias", "old", "v1-old", "v2-old")
	wantLost(t, run(t, store, options(newKey.ARN, alias, old)), "new", "v1-new", "v2-new")

	// An alias that has come to point at the key still writes with it.
	store = fake.New(t).Secret("a", envelopeOf(t, old, next))
	wantAnswer(t, run(t, store, writing(newKey.ARN, alias, old)), verdict.No, "backend b0 still writes")
	wantAnswer(t, run(t, store, writing(oldKey.ARN, alias)), verdict.Yes, "")

	// Only a replica saves a key from the loss of its region.
	home := old.Info().Location
	replicated, err := awskms.New(awskms.Config{Key: newKey.ARN, ReplicaRegions: []string{"eu-west-1"}})
	testbed.Must(t, err)
	t.Cleanup(func() { _ = replicated.Close() })
	store.Secret("v1", direct(true, next))
	wantAnswer(t, run(t, store, writing(home, old, next)), verdict.No, "2 objects would be lost")
	wantAnswer(t, run(t, store, writing(home, old, replicated)), verdict.Yes, "")
	wantAnswer(t, run(t, store, writing("eu-west-1", old, replicated)), verdict.Yes, "")
	wantAnswer(t, run(t, store, writing(home+" eu-west-1", replicated)), verdict.No, "outside that region")
	wantAnswer(t, run(t, store, writing("eu-west-9", replicated)), verdict.Unknown, "matches no")

	store = fake.New(t).Secret("a", envelopeOf(t, alias))
	if run(t, store, options(aliasARN)).OK {
		t.Error("an alias that no config resolves was found safe to delete")
	}
	wantLost(t, run(t, store, options("alias/k8s", alias, next)), "a")

	withContext := backend(oldKey.ARN, map[string]string{"cluster": "a"})
	store = fake.New(t).Secret("a", envelopeOf(t, withContext)).Secret("v1", direct(true, withContext))
	wantLost(t, run(t, store, options("b1", withContext, old)), "a", "v1")
	wantLost(t, run(t, store, options("b1", withContext, next)))
}

func TestWithoutKeyTellsNamesakesApart(t *testing.T) {
	t.Parallel()
	backend := func() backends.Backend {
		key := base64.StdEncoding.AppendEncode(nil, []byte(rand.Text() + rand.Text())[:32])
		b, err := local.New(local.Config{KeyFile: testbed.WriteFile(t, "key", key)})
		testbed.Must(t, err)
		return b
	}
	old, next := backend(), backend()
	store := fake.New(t).Secret("old", envelopeOf(t, old)).Secret("new", envelopeOf(t, next)).
		Secret("both", envelopeOf(t, old, next))
	wantLost(t, run(t, store, options("b0", old, next)), "old")
	wantLost(t, run(t, store, options(next.Info().Key, old, next)), "new")
	wantLost(t, run(t, store, options("b0", old, next, old)), "old")
	wantLost(t, run(t, store, options("local")), "both", "new", "old")
	for writer, want := range map[backends.Backend]verdict.Answer{next: verdict.Yes, old: verdict.No} {
		o := options("old")
		o.Keys = keysOf([]policy.Member{{Name: "old", Backend: old, DecryptOnly: true}, {Backend: writer}})
		wantAnswer(t, run(t, fake.New(t).Secret("plain", fake.Plaintext), o), want, "")
	}
	label := run(t, fake.New(t).Secret("old", envelopeOf(t, old)), options("")).Sources[0].Groups[0].Keys[0].Label
	wantLost(t, run(t, store, options(label)), "old")

	// A backend that cannot answer may hold any slot of its name.
	testbed.Must(t, os.Remove(old.Info().Key))
	wantLost(t, run(t, store, options("b0", old, next)), "both", "new", "old")
}

// fronting is a plugin whose key_id is keyID.
type fronting struct {
	backends.Backend
	keyID string
}

func (f fronting) Info() backends.Info { return backends.Info{Type: "plugin", Key: "old"} }

func (f fronting) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	wrapped, err := f.Backend.Wrap(ctx, plaintext)
	wrapped.Key.Version = f.keyID
	return wrapped, err
}

func TestWithoutKeySeesTheKeyBehindAPlugin(t *testing.T) {
	const arn, path = "arn:aws:kms:us-east-1:111122223333:key/1234", "projects/p/locations/l/keyRings/r/cryptoKeys/k"
	store := fake.New(t).
		Secret("aws", envelopeOf(t, fronting{newBackend("old"), arn})).
		Secret("gcp", envelopeOf(t, fronting{newBackend("old"), path + "/cryptoKeyVersions/1"}))
	wantLost(t, run(t, store, options(arn)), "aws")
	wantLost(t, run(t, store, options(path)), "gcp")
}
