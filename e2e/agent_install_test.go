//go:build e2e

package e2e_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// agentRig is a control plane with RBAC, whose server also answers to the name "kubernetes".
type agentRig struct {
	*rewrapRig
	ca string
}

func startAgentRig(t *testing.T, resources string, flags ...string) agentRig {
	t.Helper()
	certPEM, keyPEM, err := cert.GenerateSelfSignedCertKey("kubernetes", nil, nil)
	testbed.Must(t, err)
	pair := testbed.WriteFile(t, "sni.crt", certPEM) + "," + testbed.WriteFile(t, "sni.key", keyPEM)
	flags = append(flags, "--authorization-mode=RBAC", "--tls-sni-cert-key="+pair+":kubernetes")
	r := startRewrapRig(t, "v2", resources, flags...)
	return agentRig{r, string(r.api.config.CAData) + string(certPEM)}
}

// encryptionFile returns the path of the server's EncryptionConfiguration.
func (r agentRig) encryptionFile() string {
	const flag = "--encryption-provider-config="
	i := slices.IndexFunc(r.api.args, func(arg string) bool { return strings.HasPrefix(arg, flag) })
	return strings.TrimPrefix(r.api.args[i], flag)
}

// installedWorkload stands in for a kubelet: it has a pod's mounts below a temporary folder.
type installedWorkload struct {
	namespace, account, token string
	args                      []string
	// roles are Roles and ClusterRoles, which have the same fields.
	roles []rbacv1.Role
}

func (w installedWorkload) start(t *testing.T) *testbed.Process {
	return testbed.Start(t, testbed.Binary(t, "kms-gatewayctl"), w.args, nil)
}

func collectionOf(kind metav1.TypeMeta, namespace string) string {
	collection := "/apis/" + kind.APIVersion
	if kind.APIVersion == "v1" {
		collection = "/api/v1"
	}
	if namespace != "" {
		collection += "/namespaces/" + namespace
	}
	return collection + "/" + strings.ToLower(kind.Kind) + "s"
}

// install creates each object of "manifests agent --rewrap", after a strict dry run.
func (r agentRig) install(t *testing.T, flags ...string) (agent, rewrapper installedWorkload) {
	t.Helper()
	dir, server := t.TempDir(), r.api.config.Host
	runCtl(t, nil, 0, append([]string{
		"manifests", "agent", "--rewrap", "--image", sampleImage, "--server", server, "--node-server", server,
		"--node-encryption-config", r.encryptionFile(), "--settle=0s", "--out", dir,
	}, flags...)...)
	files, err := filepath.Glob(filepath.Join(dir, "*.yaml"))
	testbed.Must(t, err)
	var roles []rbacv1.Role
	for i, f := range files {
		data, err := os.ReadFile(f)
		testbed.Must(t, err)
		var object rbacv1.Role
		testbed.Must(t, yaml.Unmarshal(data, &object))
		if i == 0 {
			testbed.Must(t, r.post(t, "/api/v1/namespaces", "{metadata: {name: "+object.Namespace+
				", labels: {pod-security.kubernetes.io/enforce: privileged}}}"))
		}
		collection := collectionOf(object.TypeMeta, object.Namespace)
		testbed.Must(t, r.api.dryRun(collection, data))
		testbed.Must(t, r.post(t, collection, string(data)))
		switch object.Kind {
		case "Role", "ClusterRole":
			roles = append(roles, object)
		case "DaemonSet":
			agent = r.prepare(t, data, object.Namespace, "--interval=1s")
			agent.roles, roles = roles, nil
		case "Deployment":
			rewrapper = r.prepare(t, data, "restricted", "--interval=1s", "--metrics-address=127.0.0.1:0")
			rewrapper.roles = roles
		}
	}
	for _, w := range []installedWorkload{agent, rewrapper} {
		for _, right := range w.rights() {
			r.awaitRight(t, w, right, true)
		}
	}
	return agent, rewrapper
}

// prepare checks that a namespace admits the workload's pod, and lays out the files that the pod would see.
func (r agentRig) prepare(t *testing.T, manifest []byte, admittedTo string, flags ...string) installedWorkload {
	t.Helper()
	var workload appsv1.Deployment
	testbed.Must(t, yaml.Unmarshal(manifest, &workload))
	spec := workload.Spec.Template.Spec
	c := spec.Containers[0]
	if !slices.Equal(c.Command, []string{"/kms-gatewayctl"}) {
		t.Fatalf("%s runs %q", workload.Name, c.Command)
	}
	pod, err := yaml.Marshal(corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: spec})
	testbed.Must(t, err)
	testbed.Eventually(t, "the pod is admitted", func() error {
		return r.api.dryRun("/api/v1/namespaces/"+admittedTo+"/pods", pod)
	})
	token, err := r.api.core.ServiceAccounts(workload.Namespace).CreateToken(t.Context(), spec.ServiceAccountName,
		&authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	testbed.Must(t, err)

	const accountDir = "/var/run/secrets/kubernetes.io/serviceaccount"
	mounts := map[string]map[string]string{accountDir: {"token": token.Status.Token, "ca.crt": r.ca}}
	root := t.TempDir()
	moves := []string{accountDir, root + accountDir}
	for _, mount := range c.VolumeMounts {
		v := spec.Volumes[slices.IndexFunc(spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		if v.HostPath != nil {
			moves = append(moves, mount.MountPath, v.HostPath.Path)
			continue
		}
		configMap, err := r.api.core.ConfigMaps(workload.Namespace).Get(t.Context(), v.ConfigMap.Name,
			metav1.GetOptions{})
		testbed.Must(t, err)
		mounts[mount.MountPath] = configMap.Data
		moves = append(moves, mount.MountPath, root+mount.MountPath)
	}
	// A path that no volume holds leads nowhere.
	moved := strings.NewReplacer(append(moves, filepath.Dir(r.socket), root+"/unmounted")...).Replace
	for path, content := range mounts {
		testbed.Must(t, os.MkdirAll(root+path, 0o700))
		for name, text := range content {
			testbed.Must(t, os.WriteFile(filepath.Join(root, path, name), []byte(moved(text)), 0o600))
		}
	}
	w := installedWorkload{namespace: workload.Namespace, account: spec.ServiceAccountName, token: token.Status.Token}
	for _, arg := range slices.Concat(c.Args, flags) {
		w.args = append(w.args, moved(arg))
	}
	return w
}

// addRestrictedNamespace makes a place to try the rewrapper's pod against the restricted standard.
func (r agentRig) addRestrictedNamespace(t *testing.T) {
	t.Helper()
	testbed.Must(t, r.post(t, "/api/v1/namespaces",
		"{metadata: {name: restricted, labels: {pod-security.kubernetes.io/enforce: restricted}}}"))
	testbed.Must(t, r.post(t, "/api/v1/namespaces/restricted/serviceaccounts",
		"{metadata: {name: kms-gateway-rewrapper}}"))
}

// wantRewrapped runs both workloads until "cluster wait" is content, and returns what that printed.
func (r agentRig) wantRewrapped(t *testing.T, agent, rewrapper installedWorkload) string {
	t.Helper()
	running := []*testbed.Process{agent.start(t), rewrapper.start(t)}
	wait := runCtl(t, nil, 0, "cluster", "wait", "--for=rewrapped", "--config", r.node.ConfigFile(),
		"--kubeconfig", r.api.kubeconfig(), "--namespace", agent.namespace, fmt.Sprint("--timeout=", testbed.Patience))
	for _, p := range running {
		p.Stop()
		if strings.Contains(strings.ToLower(p.Output()), "forbidden") {
			t.Errorf("a right is missing: %s", p.Output())
		}
	}
	return wait.Output()
}

func TestWorkloadsRewrapEverythingUnderAWildcard(t *testing.T) {
	t.Parallel()
	r := startAgentRig(t, "'*.*'")
	r.addRestrictedNamespace(t)
	r.fill(t, "shop", 1)
	keyID := r.rotate(t)
	agent, rewrapper := r.install(t, "--encryption-config", r.encryptionFile())
	// A forced write, as under KMS v1, needs the most rights.
	rewrapper.args = append(rewrapper.args, "--force", "--rate=1000")
	testbed.Must(t, testbed.Mentions(r.wantRewrapped(t, agent, rewrapper), "*.*"))
	r.wantKeyID(t, keyID, "shop", 0)
	for _, key := range []string{"clusterroles/cluster-admin", "leases/kms-gateway/rewrap-record", "namespaces/shop"} {
		testbed.Must(t, testbed.Mentions(string(r.etcd.get("/registry/"+key)), keyID))
	}

	agent.start(t)
	job := applyRewrapJob(t, r, "--encryption-config", r.encryptionFile(), "--force")
	job.start(t, "--rate=1000").WantExit(0)
}
