//go:build e2e

package e2e_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// widgetCRD stores a version that keeps unknown fields, and prefers one that would prune them.
const widgetCRD = `{metadata: {name: widgets.example.com}, spec: {group: example.com, scope: Namespaced,
  names: {plural: widgets, kind: Widget}, versions: [
  {name: v1, served: true, storage: false, schema: {openAPIV3Schema: {type: object}}},
  {name: v1beta1, served: true, storage: true,
   schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`

func TestRewrapUnderKMSv1(t *testing.T) {
	t.Parallel()
	const (
		secrets     = "/api/v1/namespaces/a/secrets"
		widgets     = "/apis/example.com/v1beta1/namespaces/a/widgets"
		deployments = "/apis/apps/v1/namespaces/a/deployments"
	)
	r := startRewrapRig(t, "v1", "secrets, widgets.example.com, deployments.apps, services")
	r.fill(t, "a", 5)
	client, p := r.api.core.Secrets("a"), r.proxy(t)
	edit := func(name, manager, patch string) {
		_, err := client.Patch(t.Context(), name, types.MergePatchType, []byte(patch),
			metav1.PatchOptions{FieldManager: manager})
		testbed.Must(t, err)
	}
	// s0 has as many managers as the server keeps, s2 has none, s3 has no room for an annotation,
	// and s4 is being deleted.
	for i := range 9 {
		edit("s0", fmt.Sprint("m", i), fmt.Sprintf(`{"metadata":{"labels":{"l%d":"v"}}}`, i))
	}
	edit("s2", "m", `{"metadata":{"managedFields":[{}]}}`)
	edit("s3", "m", `{"metadata":{"annotations":{"a":"`+strings.Repeat("x", 256<<10-1)+`"}}}`)
	edit("s4", "m", `{"metadata":{"finalizers":["example.com/keep"]}}`)
	testbed.Must(t, errors.Join(client.Delete(t.Context(), "s4", metav1.DeleteOptions{}),
		r.post(t, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", widgetCRD),
		r.post(t, deployments,
			"{metadata: {name: d}, spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, "+
				"spec: {containers: [{name: c, image: i}]}}}}")))
	testbed.Eventually(t, "widgets are served", func() error {
		return r.post(t, widgets,
			"{apiVersion: example.com/v1beta1, kind: Widget, metadata: {name: w}, "+
				"spec: {big: 9007199254740993, half: 0.5, none: null, empty: {}, list: [null, {a: null}]}}")
	})
	all := func() string { return r.content(t, secrets) + r.content(t, widgets) + r.content(t, deployments) }
	before := all()

	retired := r.ring.Backends
	fresh := testbed.Backend{Name: "fresh", AWS: testbed.AWSBackend{Key: r.aws.CreateKey(fakeaws.KeySpec{}).ARN}}
	testbed.Must(t, r.node.Reload(r.node.Config(testbed.Ring(fresh, retired[0].ReadOnly(), retired[1].ReadOnly()))))
	r.node.AwaitSlots(1)

	// A crash between the two writes leaves a mark, which the next run takes off.
	p.start(t, 2, "--resource=secrets").crash()
	testbed.Must(t, testbed.Mentions(all(), "kms-gatewayctl-rewrap-mark"))

	// The API server finds nothing stale, so the run forces each write with no flag.
	p.start(t, 0).finish(0, rewrap.Count{Written: 8}) // One is the Service kubernetes.
	wantSameContent(t, before, all())

	// The API server has no key cache here, so these reads need the new key alone.
	r.node.Restart(testbed.Ring(fresh))
	r.node.AwaitSlots(1)
	testbed.Eventually(t, "the API server reaches the gateway", r.api.ready)
	wantSameContent(t, before, all())
	for _, key := range []string{"/registry/example.com/widgets/a/w", "/registry/deployments/a/d"} {
		raw := r.etcd.get(key)[len(testbed.StoredPrefix("v1")):]
		_, err := r.node.DecryptV1(t.Context(), raw[2:2+binary.BigEndian.Uint16(raw)])
		testbed.Must(t, err)
	}

	// Another writer comes between the two writes, and keeps its change.
	run := p.start(t, 2, "--resource=secrets")
	edit("s0", "m0", `{"metadata":{"labels":{"l0":"between"}}}`)
	run.finish(0, rewrap.Count{Written: 5})
	if after := all(); !strings.Contains(after, `"l0":"between"`) || strings.Contains(after, rewrap.Program) {
		t.Errorf("the change is lost, or a mark is left: %.2000s", after)
	}

	// An object whose key is gone fails its resource, and the next goes on.
	r.node.Restart(testbed.Ring(retired...))
	r.node.AwaitSlots(2)
	testbed.Eventually(t, "the API server reaches the gateway", func() error {
		return r.post(t, "/api/v1/namespaces/default/secrets", "{metadata: {name: z}}")
	})
	testbed.Must(t, r.post(t, "/api/v1/namespaces/a/services", "{metadata: {name: z}, spec: {clusterIP: None}}"))
	p.start(t, 0, "--resource=secrets,services", "-n=a").finish(1, rewrap.Count{Written: 1}, "list secrets",
		"cannot be decrypted")
}
