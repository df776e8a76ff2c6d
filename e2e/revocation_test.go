//go:build e2e && slow

package e2e_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// revocationWatch is well beyond a probe's interval and the API server's 3 minutes of writing.
const revocationWatch = 5 * time.Minute

// revocation is a node with two AWS keys and default timings. Its API server has its default caches, and
// stores Secrets through KMS v2 and ConfigMaps through KMS v1.
type revocation struct {
	t    *testing.T
	aws  *fakeaws.Server
	keys []fakeaws.Key
	ring testbed.Keyring
	node *testbed.Node
	etcd *etcd
	api  *apiServer
}

// It prints the figures of docs/security.md#revocation.
func TestSlowRevocation(t *testing.T) {
	// The API servers start one at a time.
	var starting sync.Mutex
	trial := func(policy string, revoked int, serves bool) func(*testing.T) {
		return func(t *testing.T) {
			r := prepareRevocation(t, policy)
			locked(&starting, r.api.start)
			tries := r.tries()
			r.revoke(r.keys[:revoked])
			report(t, "after the revocation", watch(tries, revocationWatch))
			testbed.Must(t, wantEqual("whether the gateway runs", r.node.Running(), policy != "exit"))
			testbed.Must(t, wantEqual("whether Secrets are written", tries["v2 write"]() == nil, serves))
			testbed.Must(t, wantEqual("whether ConfigMaps are written", tries["v1 write"]() == nil, serves))

			locked(&starting, func() { r.restart(serves) })
			after := watch(tries, 15*time.Second)
			report(t, "after a restart of both", after)
			for _, read := range []string{"v1 read", "v2 read", "v1 read, watch cache", "v2 read, watch cache"} {
				testbed.Must(t, wantEqual("whether there is a "+read, after[read].successes > 0, serves))
			}
		}
	}
	testbed.Together(t, map[string]func(*testing.T){
		"exit":                trial("exit", 1, false),
		"wait":                trial("wait", 1, false),
		"failover":            trial("failover", 1, true),
		"failover, both keys": trial("failover", 2, false),
	})
}

func locked(mu *sync.Mutex, do func()) {
	mu.Lock()
	defer mu.Unlock()
	do()
}

func prepareRevocation(t *testing.T, policy string) *revocation {
	t.Helper()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	r := &revocation{t: t, aws: aws, etcd: startEtcd(t), ring: testbed.Keyring{StateDir: t.TempDir()}}
	for _, region := range []string{fakeaws.Region, spareRegion} {
		key := aws.CreateKey(fakeaws.KeySpec{Region: region})
		r.keys = append(r.keys, key)
		r.ring.Backends = append(r.ring.Backends, testbed.Backend{Name: region, AWS: testbed.AWSBackend{Key: key.ARN}})
	}
	r.ring.Backends[0].OnAccessDenied = policy
	r.node = testbed.StartNode(t, aws.Env(), r.ring)
	r.node.AwaitSlots(2)
	encryption := testbed.WriteFile(t, "encryption.yaml", fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - {resources: [secrets], providers: [{kms: {apiVersion: v2, name: two, endpoint: %[1]q}}]}
  - {resources: [configmaps], providers: [{kms: {apiVersion: v1, name: one, endpoint: %[1]q}}]}
`, "unix://"+r.node.Socket))
	r.api = prepareAPIServer(t, []string{
		"--etcd-servers=" + r.etcd.url(), "--encryption-provider-config=" + encryption, "--feature-gates=KMSv1=true",
	})
	r.api.t = t
	return r
}

// tries returns what is tried each second, once all of it works.
func (r *revocation) tries() map[string]func() error {
	const name = "before"
	ctx, sealed := r.t.Context(), r.node.Seal()
	secrets, configMaps := r.api.core.Secrets(metav1.NamespaceDefault), r.api.core.ConfigMaps(metav1.NamespaceDefault)
	createConfigMap := func(name string) error {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}
		return errorOf(configMaps.Create(ctx, object, metav1.CreateOptions{}))
	}
	fresh := func() string { return strings.ToLower(rand.Text()) }
	cached := metav1.GetOptions{ResourceVersion: "0"}
	tries := map[string]func() error{
		"gateway runs":    func() error { return wantEqual("it", r.node.Running(), true) },
		"gateway decrypt": func() error { return r.node.Opens(sealed) },
		// A kubelet asks as often, which makes the API server call Status.
		"readyz":               r.api.ready,
		"v1 write":             func() error { return createConfigMap(fresh()) },
		"v2 write":             func() error { return r.api.createSecret(fresh()) },
		"v1 read":              func() error { return errorOf(configMaps.Get(ctx, name, metav1.GetOptions{})) },
		"v2 read":              func() error { return r.api.readSecrets(name) },
		"v1 read, watch cache": func() error { return errorOf(configMaps.Get(ctx, name, cached)) },
		"v2 read, watch cache": func() error { return errorOf(secrets.Get(ctx, name, cached)) },
		"v1 write, both slots": func() error {
			return r.withBothSlots(createConfigMap, "/registry/configmaps/default/", fresh())
		},
		"v2 write, both slots": func() error { return r.withBothSlots(r.api.createSecret, secretKey(""), fresh()) },
	}
	testbed.Must(r.t, errors.Join(r.api.createSecret(name), createConfigMap(name)))
	for what, try := range tries {
		r.api.Await("passes "+what, try)
	}
	return tries
}

func errorOf[T any](_ T, err error) error { return err }

// withBothSlots checks that a new object is one that the revoked key could open.
func (r *revocation) withBothSlots(create func(string) error, prefix, name string) error {
	if err := create(name); err != nil {
		return err
	}
	return wantEqual("whether it has both slots", bytes.Contains(r.etcd.get(prefix+name), []byte("slots2-")), true)
}

// revoke acts just after a probe, so that the gateway learns of it late.
func (r *revocation) revoke(keys []fakeaws.Key) {
	decrypts := func() int { return r.aws.Calls(fakeaws.Decrypt, fakeaws.Region) }
	before := decrypts()
	r.node.Await("probes", func() error { return wantEqual("it", decrypts() > before, true) })
	time.Sleep(200 * time.Millisecond)
	for _, key := range keys {
		r.aws.DenyOnKey(key, fakeaws.Encrypt, fakeaws.Decrypt)
	}
}

// restart waits until the API server is ready if it can be, and otherwise until it answers.
func (r *revocation) restart(serves bool) {
	r.api.Kill()
	r.node.Restart(r.ring)
	r.api.launch()
	r.api.Await("answers", func() error {
		if serves {
			return r.api.ready()
		}
		return errorOf(r.api.core.Namespaces().Get(r.t.Context(), metav1.NamespaceDefault, metav1.GetOptions{}))
	})
}

// outcome is what became of one kind of try.
type outcome struct {
	successes, failures int
	// last is when the last success ended.
	last time.Duration
}

func watch(tries map[string]func() error, period time.Duration) map[string]*outcome {
	began, outcomes := time.Now(), map[string]*outcome{}
	var wg sync.WaitGroup
	for what, try := range tries {
		o := &outcome{}
		outcomes[what] = o
		wg.Go(func() {
			for time.Since(began) < period {
				if try() != nil {
					o.failures++
				} else {
					o.successes++
					o.last = time.Since(began).Round(time.Second)
				}
				time.Sleep(time.Second)
			}
		})
	}
	wg.Wait()
	return outcomes
}

func report(t *testing.T, title string, outcomes map[string]*outcome) {
	t.Helper()
	lines := []string{t.Name() + ", " + title}
	for _, what := range slices.Sorted(maps.Keys(outcomes)) {
		o := outcomes[what]
		lines = append(lines,
			fmt.Sprintf("%-22s %3d failed, %3d passed, the last at %s", what, o.failures, o.successes, o.last))
	}
	t.Log(strings.Join(lines, "\n"))
}
