//go:build e2e

package e2e_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/types"
	stored "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"
	"k8s.io/client-go/tools/clientcmd"
	kmsv2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// onNode starts a rewrap that finds its inputs by itself.
func (r *rewrapRig) onNode(t *testing.T, args ...string) *testbed.Process {
	t.Helper()
	return testbed.Start(t, testbed.Binary(t, "kms-gatewayctl"),
		append([]string{"rewrap", "--output=json", "--rate=1000"}, args...), onNodeOf(t, r.api))
}

// values returns what etcd holds below a folder of /registry.
func (r *rewrapRig) values(t *testing.T, folder string) map[string]string {
	t.Helper()
	get := testbed.Start(t, tool(t, "etcdctl"),
		[]string{"--endpoints=" + r.etcd.url(), "get", "--prefix", "--write-out=json", "/registry/" + folder}, nil)
	get.WantExit(0)
	var reply struct{ KVs []struct{ Key, Value []byte } }
	testbed.Must(t, json.Unmarshal([]byte(get.Stdout()), &reply))
	values := map[string]string{}
	for _, kv := range reply.KVs {
		values[string(kv.Key)] = string(kv.Value)
	}
	if len(values) == 0 {
		t.Fatalf("etcd has nothing in %s", folder)
	}
	return values
}

// wantStored demands that each value below a folder has some text.
func (r *rewrapRig) wantStored(t *testing.T, folder, text string) {
	t.Helper()
	for key, value := range r.values(t, folder) {
		if !strings.Contains(value, text) {
			t.Errorf("%s holds %.40q, want %s", key, value, text)
		}
	}
}

// watchValues returns a check that nothing below a folder has been written since.
func (r *rewrapRig) watchValues(t *testing.T, folder string) (wantUnwritten func()) {
	t.Helper()
	before := r.values(t, folder)
	return func() {
		t.Helper()
		if !maps.Equal(before, r.values(t, folder)) {
			t.Fatalf("a run that refused has written to %s", folder)
		}
	}
}

// listAndPatchOnly returns the flag for a user with no other right.
func (r *rewrapRig) listAndPatchOnly(t *testing.T) string {
	t.Helper()
	const rbac = "/apis/rbac.authorization.k8s.io/v1/"
	testbed.Must(t, errors.Join(
		r.post(t, rbac+"clusterroles", `{metadata: {name: least},
  rules: [{apiGroups: [""], resources: [secrets, configmaps], verbs: [list, patch]}]}`),
		r.post(t, rbac+"clusterrolebindings", `{metadata: {name: least},
  roleRef: {kind: ClusterRole, name: least}, subjects: [{kind: User, name: least}]}`)))
	path := r.api.kubeconfig()
	config, err := clientcmd.LoadFromFile(path)
	testbed.Must(t, err)
	config.AuthInfos["e2e"].Impersonate = "least"
	testbed.Must(t, clientcmd.WriteToFile(*config, path))
	return "--kubeconfig=" + path
}

func TestGateRewrapKeepsDataUnderTheGateway(t *testing.T) {
	t.Parallel()
	const static = "{aescbc: {keys: [{name: k, secret: c2VjcmV0IGlzIHNlY3VyZSwgb3IgaXMgaXQ/Pz8/Pz8=}]}},"
	r := prepareRewrapRig(t)
	r.node.Restart(r.ring)
	r.encryption = testbed.WriteFile(t, "encryption.yaml", nil)
	putFirst := func(secrets, configMaps string) {
		testbed.Must(t, os.WriteFile(r.encryption, fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- {resources: [secrets], providers: [%[2]s {kms: {apiVersion: v2, name: first, endpoint: %[1]q}}]}
- {resources: [configmaps], providers: [%[3]s {kms: {apiVersion: v2, name: second, endpoint: %[1]q}}]}`,
			"unix://"+r.socket, secrets, configMaps), 0o600))
	}
	putFirst("", "")
	r.api = startAPIServer(t, r.etcd, r.encryption, "--authorization-mode=RBAC")
	r.fill(t, "shop", 10)
	testbed.Must(t, r.post(t, "/api/v1/namespaces/shop/configmaps", "{metadata: {name: c}}"))
	least := r.listAndPatchOnly(t)

	t.Log("A new key moves all that the file encrypts")
	keyID := r.rotate(t)
	wantRewrap(t, r.onNode(t, least, "-n=shop"), 0, rewrap.Count{Written: 11}, "kms v2 second")
	r.wantStored(t, "secrets/shop/", keyID)
	r.wantStored(t, "configmaps/shop/", keyID)
	wantRewrap(t, r.onNode(t, "--resource=services"), 1, rewrap.Count{}, "does not cover services")

	secretsUnwritten, configMapsUnwritten := r.watchValues(t, "secrets/shop/"), r.watchValues(t, "configmaps/shop/")
	refuses := func(flag string, words ...string) {
		t.Helper()
		for _, more := range []string{least, "--force"} {
			wantRewrap(t, r.onNode(t, "--wait=0s", flag, more), 1, rewrap.Count{}, append(words, "not started")...)
		}
		secretsUnwritten()
		configMapsUnwritten()
	}

	t.Log("A file that the API server has not read proves nothing")
	putFirst("{identity: {}},", static)
	refuses("--allow-plaintext", "unknown", "restart kube-apiserver")

	t.Log("Another provider is first")
	r.api.restart()
	refuses("--resource=secrets", "secrets through identity", "--allow-plaintext")
	refuses("--allow-other-provider", "secrets through identity")
	refuses("--resource=configmaps", "configmaps through aescbc", "--allow-other-provider")
	refuses("--allow-plaintext", "configmaps through aescbc")

	t.Log("The way back stays open")
	wantRewrap(t, r.onNode(t, "-n=shop", "--allow-plaintext", "--allow-other-provider"), 0, rewrap.Count{Written: 11})
	r.wantStored(t, "secrets/shop/", secretValue("shop"))
	r.wantStored(t, "configmaps/shop/", "k8s:enc:aescbc:")
}

func TestGateRewrapAfterAnAliasHasMoved(t *testing.T) {
	t.Parallel()
	r := prepareRewrapRig(t)
	fresh := r.aws.CreateKey(fakeaws.KeySpec{})
	alias := testbed.Backend{Name: "alias", AWS: testbed.AWSBackend{Key: r.aws.SetAlias("alias/k8s", r.standby)}}
	r.node.Restart(testbed.Keyring{Format: "direct", Backends: []testbed.Backend{alias, r.ring.Backends[1].ReadOnly()}})
	r.serve(t, "v2", "secrets")
	r.fill(t, "shop", 3)
	wantUnwritten := r.watchValues(t, "secrets/shop/")

	r.aws.SetAlias("alias/k8s", fresh)
	for _, flag := range []string{"--force=false", "--force"} {
		wantRewrap(t, r.onNode(t, flag), 1, rewrap.Count{}, "has moved", "restart kube-apiserver")
	}
	wantUnwritten()
	r.api.restart()
	wantRewrap(t, r.onNode(t), 0, rewrap.Count{Written: 3})

	r.aws.SetKeyState(r.standby, fakeaws.Disabled)
	r.node.Restart(testbed.Keyring{Format: "direct", Backends: []testbed.Backend{alias}})
	r.node.Await("is healthy", r.node.Healthy)
	for _, value := range r.values(t, "secrets/shop/") {
		var o stored.EncryptedObject
		testbed.Must(t, proto.Unmarshal(bytes.TrimPrefix([]byte(value), testbed.StoredPrefix("v2")), &o))
		_, err := r.node.Decrypt(t.Context(), &kmsv2.EncryptResponse{
			Ciphertext: o.GetEncryptedDEKSource(), KeyId: o.GetKeyID(), Annotations: o.GetAnnotations(),
		})
		testbed.Must(t, err)
	}
}

func TestGateRewrapOfEverything(t *testing.T) {
	t.Parallel()
	const definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	r := startRewrapRig(t, "v2", "'*.*'")
	r.fill(t, "shop", 3)
	// The aggregated API has no Service, so it is down and nothing is dialled.
	testbed.Must(t, r.post(t, "/apis/apiregistration.k8s.io/v1/apiservices", `{metadata: {name: v1.down.example.com},
  spec: {group: down.example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1,
    service: {namespace: shop, name: absent}}}`))
	for _, kind := range []string{"Widget", "Hidden", "Doomed"} {
		plural := strings.ToLower(kind) + "s"
		testbed.Must(t, r.post(t, definitions, fmt.Sprintf(`{metadata: {name: %[1]s.example.com},
  spec: {group: example.com, scope: Cluster, names: {plural: %[1]s, kind: %s},
    versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}`, plural, kind)))
		testbed.Eventually(t, plural+" are served", func() error {
			return r.post(t, "/apis/example.com/v1/"+plural,
				"{apiVersion: example.com/v1, kind: "+kind+", metadata: {name: a, finalizers: [example.com/keep]}}")
		})
	}
	patch := func(path, operation string) {
		testbed.Must(t, r.api.core.RESTClient().Patch(types.JSONPatchType).AbsPath(path).
			Body([]byte("["+operation+"]")).Do(t.Context()).Error())
	}
	serveHidden := func(served bool) {
		patch(definitions+"/hiddens.example.com",
			fmt.Sprintf(`{"op":"replace","path":"/spec/versions/0/served","value":%t}`, served))
	}

	t.Run("from a laptop", func(t *testing.T) { wantLaptopToNeedEverySlot(t, r) })

	t.Run("names that are not stored", func(t *testing.T) {
		for _, name := range []string{"secret", "gadgets.example.com", "bindings"} {
			wantRewrap(t, r.onNode(t, "--resource="+name), 1, rewrap.Count{}, "plural name")
		}
		wantRewrap(t, r.onNode(t, "--resource=nodes", "-n=shop"), 1, rewrap.Count{}, "in no namespace")
	})

	// A definition that is being deleted no longer offers the verb patch.
	serveHidden(false)
	testbed.Must(t,
		r.api.core.RESTClient().Delete().AbsPath(definitions, "doomeds.example.com").Do(t.Context()).Error())
	fresh := testbed.Backend{Name: "fresh", AWS: testbed.AWSBackend{Key: r.aws.CreateKey(fakeaws.KeySpec{}).ARN}}
	old := r.ring.Backends
	testbed.Must(t, r.node.Reload(r.node.Config(testbed.Ring(fresh, old[0].ReadOnly(), old[1].ReadOnly()))))
	keyID := r.node.AwaitSlots(1)
	audit := func(status int, words ...string) {
		t.Helper()
		run := runCtl(t, onNodeOf(t, r.api), status, "audit", "--without-key=primary", "--without-key=standby")
		testbed.Must(t, testbed.Mentions(run.Output(), words...))
	}

	finishRewrap(t, r.onNode(t), 1, `"unknown"`, "hiddens.example.com cannot be listed",
		"doomeds.example.com are stored, and cannot be patched")
	r.wantStored(t, "example.com/widgets/", keyID)
	audit(1, "hiddens.example.com", "doomeds.example.com")

	serveHidden(true)
	patch("/apis/example.com/v1/doomeds/a", `{"op":"remove","path":"/metadata/finalizers"}`)
	testbed.Eventually(t, "the definitions have settled", func() error {
		list := r.content(t, definitions)
		_, err := r.api.core.RESTClient().Get().AbsPath("/apis/example.com/v1/hiddens").DoRaw(t.Context())
		if strings.Contains(list, "doomeds") {
			return errors.New("doomeds are still there")
		}
		return err
	})
	finishRewrap(t, r.onNode(t), 0)
	for key, value := range r.values(t, "") {
		neverEncrypted := strings.Contains(key, "/ranges/") || strings.Contains(key, "/masterleases/")
		if !neverEncrypted && !strings.Contains(value, keyID) {
			t.Errorf("%s is not under the new key", key)
		}
	}
	audit(0)
}

// wantLaptopToNeedEverySlot runs rewrap where only an agent's reports can tell where objects land.
func wantLaptopToNeedEverySlot(t *testing.T, r *rewrapRig) {
	kubeconfig := "--kubeconfig=" + r.api.kubeconfig()
	start := func(args ...string) *testbed.Process {
		return testbed.Start(t, testbed.Binary(t, "kms-gatewayctl"), append(args, kubeconfig), nil)
	}
	fromLaptop := func(flags ...string) *testbed.Process {
		return start(append([]string{"rewrap", "--output=json", "--resource=secrets", "--force"}, flags...)...)
	}
	awaitReport := func(text string) {
		testbed.Eventually(t, "the agent reports "+text, func() error {
			return testbed.Mentions(
				r.content(t, "/apis/coordination.k8s.io/v1/namespaces/"+cluster.DefaultNamespace+"/leases"), text)
		})
	}
	wantUnwritten := r.watchValues(t, "secrets/shop/")
	wantRewrap(t, fromLaptop(), 1, rewrap.Count{}, `"unknown"`, "install the agents")

	r.fill(t, cluster.DefaultNamespace, 0)
	r.aws.SetKeyState(r.standby, fakeaws.Disabled)
	r.node.AwaitSlots(1)
	agent := start("agent", "--socket="+r.socket, "--encryption-config="+r.encryption, "--interval=1s")
	awaitReport("degraded")
	wantRewrap(t, fromLaptop(), 1, rewrap.Count{}, "1 of 2 slots")
	wantUnwritten()

	r.aws.SetKeyState(r.standby, fakeaws.Enabled)
	keyID := r.node.AwaitSlots(2)
	awaitReport("serving")
	wantRewrap(t, fromLaptop(), 0, rewrap.Count{Written: 3})
	r.wantStored(t, "secrets/shop/", keyID)

	// Its last report is still fresh, and would hide whatever happens to the keys from now on.
	agent.Kill()
	wantUnwritten = r.watchValues(t, "secrets/shop/")
	wantRewrap(t, fromLaptop("--wait=0s"), 1, rewrap.Count{}, `"unknown"`, "stale")
	wantUnwritten()
}
