//go:build e2e

package e2e_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/repair"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// damage flips the last bit of a Secret's ciphertext, or of its wrapped data key, and returns the new value.
func (e *etcd) damage(name string, dataKey bool) []byte {
	e.t.Helper()
	raw := e.get(secretKey(name))
	v, err := stored.Parse(raw)
	testbed.Must(e.t, err)
	part := v.Data
	if dataKey {
		part = v.Wrapped.Ciphertext
	}
	raw[bytes.Index(raw, part)+len(part)-1] ^= 1
	e.put(secretKey(name), raw)
	return raw
}

// underUnknownKey returns an intact value for a Secret, under a key that no gateway has.
func underUnknownKey(t *testing.T, name string) []byte {
	t.Helper()
	key, err := local.New(local.Config{KeyFile: testbed.WriteFile(t, "key", []byte(strings.Repeat("B", 42)+"A="))})
	testbed.Must(t, err)
	return fake.KMS(t, "gateway", fake.Seed, fake.Envelope(t, false, key))("secrets/default/"+name, []byte("{}"))
}

func TestRepairPutsBackOnlyWhatIsDamaged(t *testing.T) {
	t.Parallel()
	s, store := startServices(t), startEtcd(t)
	node := testbed.StartNode(t, s.aws.Env(), testbed.Ring(s.primary))
	node.AwaitSlots(1)
	encryption := testbed.WriteFile(t, "encryption.yaml", []byte(`apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - {resources: [secrets], providers: [kms: {apiVersion: v2, name: gateway, endpoint: "unix://`+node.Socket+`"}]}
`))
	// The watch cache is on, as in a real cluster, and must recover with no restart.
	api := prepareAPIServer(t, []string{"--etcd-servers=" + store.url(), "--encryption-provider-config=" + encryption})
	api.t = t
	api.start()
	names := []string{"body", "data-key", "keyless", "edited", "twice", "raced"}
	for _, name := range names {
		testbed.Must(t, api.createSecret(name))
	}
	whole := store.get(secretKey("twice"))
	store.damage("twice", false)
	backup := store.snapshot()
	testbed.Must(t, api.createSecret("newer"))
	testbed.Must(t, api.core.RESTClient().Delete().AbsPath(secretsPath, "edited").Do(t.Context()).Error())
	testbed.Must(t, api.createSecret("edited"))
	store.put(secretKey("keyless"), underUnknownKey(t, "keyless"))
	damaged := store.damage("body", false)
	store.damage("data-key", true)
	store.damage("newer", false)
	list := func() error {
		_, err := api.core.Secrets(metav1.NamespaceDefault).List(t.Context(), metav1.ListOptions{})
		return err
	}
	if api.readSecrets("body") == nil || list() == nil {
		t.Fatal("the damage does not fail a get and a list")
	}

	var saved string
	// run demands that exactly the Secrets in changed are written, and that the report says each of texts.
	run := func(exit int, flags, changed []string, texts ...string) {
		t.Helper()
		before := map[string][]byte{}
		for _, name := range append(names, "newer") {
			before[name] = store.get(secretKey(name))
		}
		saved = filepath.Join(t.TempDir(), "old.jsonl")
		out := runCtl(t, nil, exit, append([]string{
			"recover", "--repair", "--snapshot", backup, "--endpoints", store.url(), "--save", saved,
			"--encryption-config", encryption, "--socket", node.Socket, "--etcd-prefix", "/registry",
		}, flags...)...).Output()
		for name, value := range before {
			if bytes.Equal(value, store.get(secretKey(name))) == slices.Contains(changed, name) {
				t.Errorf("%q: %s should change only if it is in %q:\n%s", flags, name, changed, out)
			}
		}
		for _, text := range texts {
			if !strings.Contains(out, text) || strings.Contains(out, secretValue("")) {
				t.Errorf("%q: want %q, and no Secret's value:\n%s", flags, text, out)
			}
		}
	}
	nameKeyless := "--object=secrets/default/keyless"
	run(1, []string{"--dry-run"}, nil, "body: damaged, would be replaced", "keyless: unreadable, left")
	run(1, []string{"--socket", node.Socket + ".absent", nameKeyless}, nil, "Verdict: unknown", "keyless: untried")
	run(78, []string{"--save", backup}, nil, "--save")
	run(78, []string{"--object=secrets/default/typo"}, nil, "etcd has no")
	run(1, []string{"--object=secrets/default/edited"}, []string{"body", "data-key"},
		"Verdict: no", "the backup lacks it", "does not open either", "may only lack a key", "edited: opens, left")
	lines, err := os.ReadFile(saved)
	testbed.Must(t, err)
	var first struct{ Value []byte }
	testbed.Must(t, json.NewDecoder(bytes.NewReader(lines)).Decode(&first))
	if !bytes.Equal(first.Value, damaged) {
		t.Errorf("the old value was not saved: %s", lines)
	}

	store.damage("newer", false) // A second flip mends it.
	store.put(secretKey("twice"), whole)
	run(0, []string{nameKeyless}, []string{"keyless"}, "Verdict: yes")
	api.Await("lists Secrets again", list)
	testbed.Must(t, api.readSecrets(names...))
	run(0, nil, nil, "0 were replaced")
	wantRepairToLoseARace(t, store, backup, node.Socket)
}

func wantRepairToLoseARace(t *testing.T, store *etcd, backup, socket string) {
	quiet := func(int64, int64) {}
	var r repair.Repair
	var err error
	access := etcdread.Access{Endpoints: []string{store.url()}, Timeout: testbed.Patience}
	r.Etcd.Live, err = etcdread.Dial(access, quiet)
	testbed.Must(t, err)
	defer r.Etcd.Close()
	r.Backup, err = etcdread.OpenSnapshot(backup, quiet)
	testbed.Must(t, err)
	defer r.Backup.Close()
	r.Gateway, err = repair.Connect(socket, "")
	testbed.Must(t, err)
	defer r.Gateway.Close()

	key, newer := secretKey("raced"), []byte("{}")
	store.damage("raced", false)
	plan, err := r.Plan(t.Context())
	if err != nil || plan.Count(repair.Planned) != 1 {
		t.Fatalf("the plan is %+v, %v", plan, err)
	}
	old, err := r.Etcd.Get(t.Context(), key)
	testbed.Must(t, err)
	store.put(key, newer)
	testbed.Must(t, r.Apply(t.Context(), plan, filepath.Join(t.TempDir(), "old.jsonl")))
	done, err := r.Etcd.Replace(t.Context(), old, []byte("stale"))
	if done || err != nil || plan.Count(repair.Replaced) != 0 || !bytes.Equal(store.get(key), newer) {
		t.Errorf("a later write was overwritten: %t, %v, %+v", done, err, plan)
	}
}

func TestRecoveredObjectsWorkInANewCluster(t *testing.T) {
	t.Parallel()
	const (
		volumes  = "/api/v1/persistentvolumes"
		claims   = "/api/v1/namespaces/default/persistentvolumeclaims"
		accounts = "/api/v1/namespaces/default/serviceaccounts"
		jobs     = "/apis/batch/v1/namespaces/default/jobs"
		storage  = "accessModes: [ReadWriteOnce]"
	)
	objects := []struct{ collection, name, manifest, works string }{
		{accounts, "serviceaccounts/default/a", "{apiVersion: v1, kind: ServiceAccount, metadata: {name: a}}", "uid"},
		{secretsPath, "secrets/default/a", "{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token," +
			" metadata: {name: a, annotations: {kubernetes.io/service-account.name: a}}}", `"token":`},
		{volumes, "persistentvolumes/a", "{apiVersion: v1, kind: PersistentVolume, metadata: {name: a}, " +
			"spec: {capacity: {storage: 1Gi}, csi: {driver: d, volumeHandle: h}, " + storage + "}}", `"Bound"`},
		{claims, "persistentvolumeclaims/default/a", "{apiVersion: v1, kind: PersistentVolumeClaim, " +
			"metadata: {name: a}, spec: {resources: {requests: {storage: 1Gi}}, " + storage + "}}", `"Bound"`},
		{jobs, "jobs/default/a", "{apiVersion: batch/v1, kind: Job, metadata: {name: a}, " +
			"spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}", "controller-uid"},
	}
	// fill makes a cluster with controllers, sees each object work there, and returns a backup.
	fill := func(manifest func(i int) string) string {
		store := startEtcd(t)
		api := startAPIServer(t, store, "")
		keyFlag := api.args[slices.IndexFunc(api.args, func(a string) bool { return strings.Contains(a, "signing") })]
		manager := testbed.Start(t, tool(t, "kube-controller-manager"), []string{
			"--kubeconfig=" + api.kubeconfig(), "--leader-elect=false", "--secure-port=0",
			"--controllers=persistentvolume-binder-controller,serviceaccount-token-controller",
			"--pvclaimbinder-sync-period=1s", strings.Replace(keyFlag, "signing", "private", 1),
		}, nil)
		defer api.Kill()
		defer manager.Kill()
		for i, o := range objects {
			api.createManifest(o.collection, []byte(manifest(i)))
		}
		for _, o := range slices.Backward(objects) {
			manager.Await(o.name+" works", func() error {
				body, err := api.core.RESTClient().Get().AbsPath(o.collection, "a").DoRaw(t.Context())
				if err != nil || !bytes.Contains(body, []byte(o.works)) {
					return errors.Join(err, fmt.Errorf("it lacks %s", o.works))
				}
				return nil
			})
		}
		return store.snapshot()
	}
	backup := fill(func(i int) string { return objects[i].manifest })
	fill(func(i int) string {
		return runCtl(t, nil, 0, "recover", "--snapshot", backup, "--object", objects[i].name).Stdout()
	})
}
