//go:build e2e

package e2e_test

import (
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestRewrapUnderKMSv2(t *testing.T) {
	t.Parallel()
	r := startRewrapRig(t, "v2", "secrets")
	for _, namespace := range []string{"plain", "raced", "resumed", "mutated", "slots", "rekeyed"} {
		r.fill(t, namespace, 6)
	}
	old := r.node.AwaitSlots(2)
	oldMetrics, err := r.api.core.RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "*/*").DoRaw(t.Context())
	testbed.Must(t, err)
	keyID, p := r.rotate(t), r.proxy(t)

	t.Run("waits for the API server, and keeps content", func(t *testing.T) {
		const secrets = "/api/v1/namespaces/plain/secrets"
		before := r.content(t, secrets)
		p.start(t, 0, "-n=plain", "--page-size=4").finish(0, rewrap.Count{Written: 6})
		r.wantKeyID(t, keyID, "plain", 0, 1, 2, 3, 4, 5)
		r.wantKeyID(t, old, "raced", 0)
		wantSameContent(t, before, r.content(t, secrets))
		p.start(t, 0, "-n=plain").finish(0, rewrap.Count{Unchanged: 6})
		// A crash between two forced writes leaves a mark, which even a plain run takes off.
		p.start(t, 2, "-n=plain", "--force").crash()
		testbed.Must(t, testbed.Mentions(r.content(t, secrets), "kms-gatewayctl-rewrap-mark"))
		p.start(t, 0, "-n=plain").finish(0, rewrap.Count{Written: 1, Unchanged: 5})
		wantSameContent(t, before, r.content(t, secrets))
		table := runCtl(t, onNodeOf(t, r.api), 0, "rewrap", "-n=plain").Stdout()
		testbed.Must(t, testbed.Mentions(table, "WRITTEN  UNCHANGED", "secrets   0        6", "audit --without-key"))
	})

	t.Run("refuses what the API server lacks", func(t *testing.T) {
		p.metrics.Store(&oldMetrics)
		p.start(t, 0, "--wait=1s", "-n=raced").finish(1, rewrap.Count{}, "has not taken key_id "+keyID)
		p.metrics.Store(nil)
		other := testbed.StartNode(t, r.aws.Env(), r.ring)
		p.start(t, 0, "--socket="+other.Socket, "-n=raced").finish(1, rewrap.Count{}, "not through the gateway")
	})

	t.Run("conflicts and deletions", func(t *testing.T) {
		secrets := r.api.core.Secrets("raced")
		run := p.start(t, 1, "-n=raced")
		_, err := secrets.Patch(t.Context(), "s0", types.MergePatchType, []byte(`{"stringData":{"value":"newer"}}`),
			metav1.PatchOptions{})
		testbed.Must(t, errors.Join(err, secrets.Delete(t.Context(), "s1", metav1.DeleteOptions{}),
			secrets.Delete(t.Context(), "s2", metav1.DeleteOptions{})))
		testbed.Must(t, r.post(t, "/api/v1/namespaces/raced/secrets",
			"{metadata: {name: s2}, stringData: {other: reborn}}"))
		before := r.content(t, "/api/v1/namespaces/raced/secrets")
		run.finish(0, rewrap.Count{Written: 3, Unchanged: 2, Deleted: 1})
		wantSameContent(t, before, r.content(t, "/api/v1/namespaces/raced/secrets"))
		r.wantKeyID(t, keyID, "raced", 0, 2, 3, 4, 5)
	})

	t.Run("resumes, with an expired token", func(t *testing.T) {
		state := filepath.Join(t.TempDir(), "state.json")
		args := []string{"-n=resumed", "--page-size=2", "--state=" + state}
		p.start(t, 4, args...).crash()
		r.wantKeyID(t, old, "resumed", 3, 4, 5)
		latest, err := r.api.core.Secrets("resumed").List(t.Context(), metav1.ListOptions{})
		testbed.Must(t, err)
		testbed.Start(t, tool(t, "etcdctl"),
			[]string{"--endpoints=" + r.etcd.url(), "compact", latest.ResourceVersion}, nil).WantExit(0)
		// The first page is not visited again. s2 was written before the crash.
		p.start(t, 0, args...).finish(0, rewrap.Count{Written: 3, Unchanged: 1}, "Resumed", "compacted")
		r.wantKeyID(t, keyID, "resumed", 0, 1, 2, 3, 4, 5)
		if _, err := os.Stat(state); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the state file outlived its run: %v", err)
		}
	})

	t.Run("a webhook that mutates", func(t *testing.T) {
		const secrets = "/api/v1/namespaces/mutated/secrets"
		before := r.content(t, secrets)
		startRelabelingWebhook(t, r, "mutated", "s2")
		args := []string{"-n=mutated", "--page-size=2", "--state=" + filepath.Join(t.TempDir(), "state.json")}
		p.start(t, 0, args...).finish(1, rewrap.Count{Written: 5, Failed: 1}, "secrets/mutated/s2",
			"would change its metadata")
		wantSameContent(t, before, r.content(t, secrets))
		// The saved place stayed before the failure.
		p.start(t, 0, append(args, "--allow-mutation")...).finish(0, rewrap.Count{Written: 1, Unchanged: 3})
		r.wantKeyID(t, keyID, "mutated", 2)
	})

	t.Run("a webhook that is down", func(t *testing.T) {
		const secrets = 30
		r.fill(t, "hooked", secrets)
		addWebhook(t, r, "hooked", "https://"+testbed.FreeAddress(t), nil)
		testbed.Eventually(t, "the webhook is called", func() error {
			_, err := r.tryPatch(t, "hooked", "s0")
			return testbed.Mentions(fmt.Sprint(err), "failed calling webhook")
		})
		run := p.start(t, 0, "-n=hooked", "--workers=5")
		if got := finishRewrap(t, run.Process, 1, "5 failures in a row"); got.Failed > secrets/3 || got.Written > 0 {
			t.Errorf("it went on to %+v", got)
		}
		testbed.Must(t, testbed.Mentions(run.Stderr(), "Failed: secrets/hooked/s", "hooked.example.com"))
	})

	t.Run("a gateway short of slots", func(t *testing.T) {
		run := p.start(t, 2, "-n=slots")
		r.aws.SetKeyState(r.standby, fakeaws.Disabled)
		r.node.AwaitSlots(1)
		run.finish(1, rewrap.Count{Written: 2}, "stopped", "1 of 2 slots")
		p.start(t, 0, "-n=slots", "--force").finish(1, rewrap.Count{}, "not started", "1 of 2 slots")
		r.wantKeyID(t, old, "slots", 2, 3, 4, 5)
	})
	r.aws.SetKeyState(r.standby, fakeaws.Enabled)
	r.node.AwaitSlots(2)

	t.Run("an interrupt, then a new key", func(t *testing.T) {
		run := p.start(t, 1, "-n=rekeyed", "--rate=0.01")
		run.Signal(syscall.SIGTERM)
		run.finish(1, rewrap.Count{Written: 1}, "interrupted")
		run = p.start(t, 2, "-n=rekeyed")
		r.rotate(t)
		run.finish(1, rewrap.Count{Written: 1, Unchanged: 1}, "stopped", "key")
	})
}

// startRelabelingWebhook adds a label to one Secret whenever that is updated.
func startRelabelingWebhook(t *testing.T, r *rewrapRig, namespace, name string) {
	t.Helper()
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(req.Body).Decode(&review); err != nil {
			t.Error(err)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		if review.Request.Name == name {
			review.Response.PatchType = new(admissionv1.PatchTypeJSONPatch)
			review.Response.Patch = []byte(`[{"op":"add","path":"/metadata/labels","value":{"seen":"yes"}}]`)
		}
		_ = json.NewEncoder(w).Encode(review)
	}))
	t.Cleanup(server.Close)
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	addWebhook(t, r, namespace, server.URL, ca)
	testbed.Eventually(t, "the webhook is called", func() error {
		secret, err := r.tryPatch(t, namespace, name)
		if err == nil && len(secret.Labels) == 0 {
			err = errors.New("no label is added")
		}
		return err
	})
}

// addWebhook has the API server call a URL for each update of a Secret in a namespace.
func addWebhook(t *testing.T, r *rewrapRig, namespace, url string, ca []byte) {
	t.Helper()
	testbed.Must(t, r.post(t, "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
		fmt.Sprintf(`{metadata: {name: %[1]s}, webhooks: [{
  name: %[1]s.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: %q, caBundle: %q},
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}},
  rules: [{apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [UPDATE]}]}]}`,
			namespace, url, base64.StdEncoding.EncodeToString(ca))))
}

func (r *rewrapRig) tryPatch(t *testing.T, namespace, name string) (*corev1.Secret, error) {
	return r.api.core.Secrets(namespace).Patch(t.Context(), name, types.MergePatchType, []byte("{}"),
		metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}})
}
