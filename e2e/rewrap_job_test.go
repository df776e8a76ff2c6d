//go:build e2e

package e2e_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// rewrapJob stands in for a kubelet: it has a Job's mounts below a temporary folder.
type rewrapJob struct {
	args []string
	// account calls the API server as the Job does.
	account *coreclient.CoreV1Client
}

// applyRewrapJob generates the objects, and creates each after a strict dry run.
func applyRewrapJob(t *testing.T, r agentRig, flags ...string) rewrapJob {
	t.Helper()
	dir := t.TempDir()
	command := []string{"manifests", "rewrap-job", "--image", sampleImage, "--server", r.api.config.Host, "--out", dir}
	runCtl(t, nil, 0, append(command, flags...)...)
	files, err := filepath.Glob(filepath.Join(dir, "*.yaml"))
	testbed.Must(t, err)
	var data []byte
	var roles []rbacv1.Role
	for _, f := range files {
		data, err = os.ReadFile(f)
		testbed.Must(t, err)
		var o rbacv1.Role
		testbed.Must(t, yaml.Unmarshal(data, &o))
		if len(o.Rules) > 0 {
			roles = append(roles, o)
		}
		collection := collectionOf(o.TypeMeta, o.Namespace)
		testbed.Must(t, r.api.dryRun(collection, data))
		testbed.Must(t, r.post(t, collection, string(data)))
	}
	var job batchv1.Job
	testbed.Must(t, yaml.UnmarshalStrict(data, &job))
	spec := job.Spec.Template.Spec
	pod, err := yaml.Marshal(corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: spec})
	testbed.Must(t, err)
	testbed.Eventually(t, "the pod is admitted", func() error {
		return r.api.dryRun("/api/v1/namespaces/"+job.Namespace+"/pods", pod)
	})

	token, err := r.api.core.ServiceAccounts(job.Namespace).CreateToken(t.Context(), spec.ServiceAccountName,
		&authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	testbed.Must(t, err)
	const accountDir = "/var/run/secrets/kubernetes.io/serviceaccount"
	c := spec.Containers[0]
	mounts := map[string]map[string]string{
		accountDir: {"token": token.Status.Token, "ca.crt": string(r.api.config.CAData)},
	}
	for _, mount := range c.VolumeMounts {
		mounts[mount.MountPath] = nil
		v := spec.Volumes[slices.IndexFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		if v.ConfigMap != nil {
			configMap, err := r.api.core.ConfigMaps(job.Namespace).Get(t.Context(), v.ConfigMap.Name,
				metav1.GetOptions{})
			testbed.Must(t, err)
			mounts[mount.MountPath] = configMap.Data
		}
	}
	var pairs []string
	for path := range mounts {
		pairs = append(pairs, path, dir+path)
	}
	moved := strings.NewReplacer(pairs...).Replace
	for path, content := range mounts {
		testbed.Must(t, os.MkdirAll(dir+path, 0o700))
		for name, text := range content {
			testbed.Must(t, os.WriteFile(filepath.Join(dir, path, name), []byte(moved(text)), 0o600))
		}
	}
	if !slices.Equal(c.Command, []string{"/kms-gatewayctl"}) {
		t.Fatalf("the Job runs %q", c.Command)
	}
	w := installedWorkload{namespace: job.Namespace, account: spec.ServiceAccountName, roles: roles}
	for _, right := range w.rights() {
		r.awaitRight(t, w, right, true)
	}
	var j rewrapJob
	for _, arg := range c.Args {
		j.args = append(j.args, moved(arg))
	}
	config := rest.CopyConfig(r.api.config)
	config.BearerToken = token.Status.Token
	j.account, err = coreclient.NewForConfig(config)
	testbed.Must(t, err)
	return j
}

// start runs the Job's command with no KUBERNETES_SERVICE_HOST.
func (j rewrapJob) start(t *testing.T, more ...string) *testbed.Process {
	return testbed.Start(t, testbed.Binary(t, "kms-gatewayctl"),
		slices.Concat(j.args, []string{"--output=json"}, more), nil)
}

func TestRewrapJobHasTheLeastRights(t *testing.T) {
	t.Parallel()
	log := filepath.Join(t.TempDir(), "audit.log")
	policy := testbed.WriteFile(t, "policy.yaml",
		[]byte("apiVersion: audit.k8s.io/v1\nkind: Policy\n"+
			"rules: [{level: Request, userGroups: ['system:serviceaccounts']}]"))
	r := startAgentRig(t, "secrets, deployments.apps", "--audit-log-path="+log, "--audit-policy-file="+policy)
	r.addRestrictedNamespace(t)
	agent, _ := r.install(t, "--namespace=reports", "--config", r.node.ConfigFile())
	r.fill(t, "shop", 3)
	r.fill(t, "other", 2)
	_, err := r.api.core.Namespaces().Patch(t.Context(), "shop", types.MergePatchType,
		[]byte(`{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"restricted"}}}`), metav1.PatchOptions{})
	testbed.Must(t, err)

	limited := applyRewrapJob(t, r, "--namespace=shop", "--force", "--reports-namespace=reports")
	const secrets = "--resource=secrets"
	wantRewrap(t, limited.start(t, secrets), 1, rewrap.Count{}, "no agent reports")
	agent.start(t)
	runCtl(t, nil, 0, "cluster", "wait", "--for=converged", "--config", r.node.ConfigFile(),
		"--kubeconfig", r.api.kubeconfig(), "--namespace=reports", fmt.Sprint("--timeout=", testbed.Patience))
	wantRewrap(t, limited.start(t, secrets), 0, rewrap.Count{Written: 3})
	// It was not told of all that is encrypted, and does not pass over the rest.
	wantRewrap(t, limited.start(t), 1, rewrap.Count{Written: 3}, "list and patch on deployments.apps")
	wantRewrap(t, limited.start(t, "--namespace=other"), 1, rewrap.Count{}, "forbidden", "list and patch on secrets")
	wantRewrap(t, limited.start(t, "--namespace="), 1, rewrap.Count{}, "forbidden")

	wide := applyRewrapJob(t, r, "--encryption-config", r.encryptionFile(), "--reports-namespace=reports")
	wantRewrap(t, wide.start(t), 0, rewrap.Count{Unchanged: 6}) // One is the rewrapper's Deployment.
	wantRewrap(t, wide.start(t, "--force"), 0, rewrap.Count{Written: 6})

	seen := map[string]bool{}
	testbed.Eventually(t, "the audit log names both Jobs", func() error {
		text, err := os.ReadFile(log)
		testbed.Must(t, err)
		for line := range bytes.Lines(text) {
			var e auditv1.Event
			if json.Unmarshal(line, &e) == nil && e.ObjectRef != nil && e.ObjectRef.Resource == "secrets" &&
				strings.HasPrefix(e.UserAgent, "kms-gatewayctl-rewrap/") {
				seen[e.User.Username+" "+e.Verb] = true
			}
		}
		if bytes.Contains(text, []byte("cGxhaW50ZXh0LW9m")) {
			t.Fatal("a request held a Secret's value")
		}
		const cluster = "system:serviceaccount:kube-system:kms-gateway-rewrap"
		const shop = "system:serviceaccount:shop:kms-gateway-rewrap"
		got := slices.Sorted(maps.Keys(seen))
		if !slices.Equal(got, []string{cluster + " list", cluster + " patch", shop + " list", shop + " patch"}) {
			return fmt.Errorf("it has %q", got)
		}
		return nil
	})

	for _, j := range []rewrapJob{limited, wide} {
		for _, call := range []string{
			"GET secrets/s0", "PUT secrets/s0", "DELETE secrets/s0", "DELETE secrets", "POST secrets", "GET configmaps",
			"PATCH configmaps/c", "POST pods",
		} {
			method, path, _ := strings.Cut(call, " ")
			err := j.account.RESTClient().Verb(method).AbsPath("/api/v1/namespaces/shop", path).Do(t.Context()).Error()
			if !apierrors.IsForbidden(err) {
				t.Errorf("%s: got %v, want a refusal", call, err)
			}
		}
	}

	// A run without patch stops at its first object.
	testbed.Must(t, r.api.core.RESTClient().Patch(types.JSONPatchType).
		AbsPath("/apis/rbac.authorization.k8s.io/v1/namespaces/shop/roles/kms-gateway-rewrap").
		Body([]byte(`[{"op":"replace","path":"/rules/0/verbs","value":["list"]}]`)).Do(t.Context()).Error())
	testbed.Eventually(t, "patch is withdrawn", func() error {
		_, err := limited.account.Secrets("shop").Patch(t.Context(), "s0", types.MergePatchType, []byte("{}"),
			metav1.PatchOptions{})
		if !apierrors.IsForbidden(err) {
			return errors.Join(errors.New("it is not refused"), err)
		}
		return nil
	})
	wantRewrap(t, limited.start(t, secrets, "--workers=1", "--page-size=1"), 1, rewrap.Count{Failed: 1},
		"list and patch on secrets")
}
