//go:build e2e

package e2e_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	heirloomCRD = `apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: heirlooms.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: heirlooms, kind: Heirloom}
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
`
	crdsPath      = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	heirloomsPath = "/apis/example.com/v1/namespaces/default/heirlooms"
	secretsPath   = "/api/v1/namespaces/default/secrets"
)

// createManifest does what "kubectl create" does, once the collection is served.
func (a *apiServer) createManifest(collection string, manifest []byte) {
	a.t.Helper()
	a.Await("serves "+collection, func() error {
		return a.core.RESTClient().Get().AbsPath(collection).Do(a.t.Context()).Error()
	})
	testbed.Must(a.t, a.core.RESTClient().Post().AbsPath(collection).Param("fieldValidation", "Strict").
		SetHeader("Content-Type", "application/yaml").Body(manifest).Do(a.t.Context()).Error())
}

// uids returns the UID and resourceVersion of each Secret.
func (a *apiServer) uids() map[string]identifiers {
	a.t.Helper()
	list, err := a.core.Secrets(metav1.NamespaceDefault).List(a.t.Context(), metav1.ListOptions{})
	testbed.Must(a.t, err)
	all := map[string]identifiers{}
	for _, secret := range list.Items {
		all[secret.Name] = identifiers{string(secret.UID), secret.ResourceVersion}
	}
	return all
}

type identifiers struct{ uid, resourceVersion string }

func (a *apiServer) createOwned(name, owner, ownerUID string) {
	a.t.Helper()
	a.createManifest(secretsPath, fmt.Appendf(nil, "apiVersion: v1\nkind: Secret\n"+
		"metadata: {name: %s, ownerReferences: [{apiVersion: v1, kind: Secret, name: %s, uid: %q}]}",
		name, owner, ownerUID))
}

// collectGarbage runs the garbage collector until it has deleted a Secret that has no owner.
func (a *apiServer) collectGarbage(orphan string) {
	a.t.Helper()
	manager := testbed.Start(a.t, tool(a.t, "kube-controller-manager"), []string{
		"--kubeconfig=" + a.kubeconfig(), "--controllers=garbage-collector-controller",
		"--leader-elect=false", "--secure-port=0",
	}, nil)
	awaitGone := func() {
		manager.Await("deletes "+orphan, func() error {
			if _, there := a.uids()[orphan]; there {
				return errors.New("it is still there")
			}
			return nil
		})
	}
	awaitGone()
	// A second one queues behind all that the collector found at its start.
	a.createOwned(orphan, "nobody", "00000000-0000-4000-8000-000000000001")
	awaitGone()
	manager.Kill()
}

func restoreEtcd(t *testing.T, snapshot string) *etcd {
	t.Helper()
	e := &etcd{
		t: t, dir: filepath.Join(t.TempDir(), "restored"), client: testbed.FreeAddress(t), peer: testbed.FreeAddress(t),
	}
	testbed.Start(t, tool(t, "etcdutl"), []string{
		"snapshot", "restore", snapshot, "--data-dir=" + e.dir, "--bump-revision=1000000000", "--mark-compacted",
		"--initial-cluster=default=http://" + e.peer, "--initial-advertise-peer-urls=http://" + e.peer,
	}, nil).WantExit(0)
	e.start()
	return e
}

func TestEscrowIsReplacedByOneEditAndARewrap(t *testing.T) {
	t.Parallel()
	r := prepareRewrapRig(t)
	newEscrow := func() (backend testbed.Backend, keyFile string) {
		identity, err := age.GenerateX25519Identity()
		testbed.Must(t, err)
		backend = testbed.Backend{Name: "safe", Escrow: testbed.EscrowBackend{Recipient: identity.Recipient().String()}}
		return backend, testbed.WriteFile(t, "escrow.key", []byte(identity.String()))
	}
	drill := func(status int, snapshot, keyFile string) {
		t.Helper()
		runCtl(t, nil, status, "recover", "--snapshot", snapshot, "--escrow-identity", keyFile)
	}
	old, oldKey := newEscrow()
	r.ring.Backends[1] = old
	r.node.Restart(r.ring)
	keyID := r.node.AwaitSlots(2)
	r.serve(t, "v2", "secrets")
	r.fill(t, "kept", 3)
	backup := r.etcd.snapshot()

	fresh, freshKey := newEscrow()
	r.ring.Backends[1] = fresh
	testbed.Must(t, r.node.Reload(r.node.Config(r.ring)))
	r.node.Await("has a new key_id", r.node.KeyID(isNot(keyID)))
	drill(1, r.etcd.snapshot(), freshKey)

	runCtl(t, onNodeOf(t, r.api), 0, "rewrap")
	rewrapped := r.etcd.snapshot()
	drill(0, rewrapped, freshKey)
	drill(1, rewrapped, oldKey)
	drill(0, backup, oldKey)
}

// This follows docs/recover.md#every-key-lost.
func TestHowToLoseEveryKeyAndRecoverFromEscrow(t *testing.T) {
	t.Parallel()
	s, store := startServices(t), startEtcd(t)
	env, lostKey := s.aws.Env(), s.aws.CreateKey(fakeaws.KeySpec{})
	s.primary.AWS.Key = lostKey.ARN
	identity, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	escrow := testbed.Backend{Name: "escrow", Escrow: testbed.EscrowBackend{Recipient: identity.Recipient().String()}}
	node := testbed.StartNode(t, env, testbed.Ring(s.primary, s.standby, escrow))
	node.AwaitSlots(3)
	encryption := testbed.WriteFile(t, "encryption.yaml", []byte(`apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - {resources: [secrets], providers: [kms: {apiVersion: v2, name: gateway, endpoint: "unix://`+node.Socket+`"}]}
  - {resources: [heirlooms.example.com], providers: [kms: {apiVersion: v1, name: older, endpoint: "unix://`+
		node.Socket+`"}]}
`))
	api := startAPIServer(t, store, encryption)
	names := []string{"first", "second", strings.Repeat("long", 63)}
	for _, name := range append([]string{"deleted"}, names...) {
		testbed.Must(t, api.createSecret(name))
	}
	testbed.Must(t, api.core.RESTClient().Delete().AbsPath(secretsPath, "deleted").Do(t.Context()).Error())
	api.createOwned("owned", "first", api.uids()["first"].uid)
	api.createOwned("orphan", "deleted", "00000000-0000-4000-8000-000000000000")
	before := api.uids()
	api.createManifest(crdsPath, []byte(heirloomCRD))
	api.createManifest(heirloomsPath, []byte("apiVersion: example.com/v1\nkind: Heirloom\nmetadata: {name: ring}\n"+
		"spec: {worth: 9007199254740993}"))
	api.createManifest("/api/v1/namespaces/default/configmaps",
		[]byte("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: plain}"))
	backup := store.snapshot()
	withConfig := []string{"--snapshot", backup, "--config", node.ConfigFile()}
	got := auditOf(t, env, 1, append(withConfig, "--without-key=primary")...) // It still writes.
	if got.Opened != 6 || got.ShortOfSlots != 0 || got.Lost != 0 {
		t.Errorf("the backup has %+v", got)
	}
	got = auditOf(t, env, 1, append(withConfig, "--without-key=primary", "--without-key=standby")...)
	if got.Lost != 6 {
		t.Errorf("without both keys: %+v", got)
	}

	api.Kill()
	node.Kill()
	store.Kill()
	s.aws.SetKeyState(lostKey, fakeaws.Deleted)
	// The standby still gets everything out, but a drill does not pass with a dead key.
	runCtl(t, env, 0, append([]string{"recover", "--out", filepath.Join(t.TempDir(), "out")}, withConfig...)...)
	if out := runCtl(t, env, 1, append([]string{"recover"}, withConfig...)...).Stdout(); !strings.Contains(out,
		"primary fails on 6 objects") {
		t.Errorf("the drill said:\n%s", out)
	}
	s.vault.DeleteKey(vaultKey)
	runCtl(t, env, 1, append([]string{"recover"}, withConfig...)...)

	// Make new keys, and write the backup under them.
	s.primary.AWS.Key = s.aws.CreateKey(fakeaws.KeySpec{}).ARN
	newRing := testbed.Ring(s.primary, escrow)
	withEscrow := []string{
		"recover", "--snapshot", backup, "--escrow-identity",
		testbed.WriteFile(t, "escrow.key", []byte(identity.String())),
	}
	renewed := filepath.Join(t.TempDir(), "new.db")
	p := runCtl(t, env, 0, append(withEscrow,
		"--to-snapshot", renewed, "--new-config", testbed.WriteFile(t, "new.yaml", node.Config(newRing)))...)
	written, err := os.ReadFile(renewed)
	testbed.Must(t, err)
	if strings.Contains(p.Output()+string(written), secretValue("")) {
		t.Error("a Secret's value was printed or written")
	}
	// Restore it, and start everything.
	store = restoreEtcd(t, renewed)
	node.Restart(newRing)
	if keyID := node.AwaitSlots(2); !strings.Contains(p.Stdout(), keyID) {
		t.Errorf("the gateway has key_id %s, and recover said:\n%s", keyID, p.Stdout())
	}
	api = startAPIServer(t, store, encryption)
	if after := api.uids(); !maps.Equal(after, before) {
		t.Errorf("the Secrets were %v, and are %v", before, after)
	}
	api.collectGarbage("orphan")
	delete(before, "orphan")
	if after := api.uids(); !maps.Equal(after, before) {
		t.Errorf("the garbage collector left %v of %v", after, before)
	}

	testbed.Must(t, api.readSecrets(names...))
	testbed.Must(t,
		api.core.RESTClient().Get().AbsPath("/api/v1/namespaces/default/configmaps/plain").Do(t.Context()).Error())
	ring, err := api.core.RESTClient().Get().AbsPath(heirloomsPath, "ring").DoRaw(t.Context())
	if !bytes.Contains(ring, []byte(`"worth":9007199254740993`)) {
		t.Errorf("the custom resource is %s, %v", ring, err)
	}
	if got := auditOf(t, env, 0, "--endpoints", store.url(), "--config", node.ConfigFile()); got.Opened != 5 {
		t.Errorf("the new cluster has %+v", got)
	}

	// One object goes back through the API.
	testbed.Must(t, api.core.RESTClient().Delete().AbsPath(secretsPath, "second").Do(t.Context()).Error())
	secret := runCtl(t, nil, 0, append(withEscrow, "--object=secrets/default/second")...).Stdout()
	api.createManifest(secretsPath, []byte(secret))
	testbed.Must(t, api.readSecrets("second"))

	// A CRD is stored in a version that no server takes.
	crd := runCtl(t, nil, 0,
		append(withEscrow, "--object=customresourcedefinitions.apiextensions.k8s.io/heirlooms.example.com")...).Stdout()
	api.createManifest(crdsPath, []byte(strings.ReplaceAll(crd, "example.com", "example.org")))
}
