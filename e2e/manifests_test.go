//go:build e2e

package e2e_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	sampleKey   = "arn:aws:kms:us-west-2:111122223333:key/1234abcd"
	sampleImage = "registry.example/kms-gateway:1"
	// awkwardConfig has paths that mean something to YAML, systemd and the kubelet.
	awkwardConfig = `version: 1
stateDir: '/var/lib/a "b" \ %z $(C) ${D}'
keyCacheDir: /run/kms-gateway
keyrings:
  - listen: '/run/a "b" \ %z $(C) ${D}/kms.sock'
    socketGroup: "0"
    backends:
      - {name: aws, aws: {key: "` + sampleKey + `"}}
      - {name: vault, vault: {address: "https://vault.example", key: k8s,
          tokenFile: /etc/kms-gateway/token, caFile: /etc/vault-ca.pem}}
`
)

// generate returns a target's files by name.
func generate(t *testing.T, target string, o plan.Options) map[string][]byte {
	t.Helper()
	out, err := install.Generate(target, o)
	testbed.Must(t, err)
	files := map[string][]byte{}
	for _, f := range out.Files {
		files[f.Name] = f.Data
	}
	return files
}

// dryRun has the server check an object strictly, and store nothing.
func (a *apiServer) dryRun(collection string, object []byte) error {
	return a.core.RESTClient().Post().AbsPath(collection).Param("dryRun", "All").Param("fieldValidation", "Strict").
		SetHeader("Content-Type", "application/yaml").Body(object).Do(a.t.Context()).Error()
}

// podNode stands in for a kubelet: it runs a pod's command line, with each of
// its host paths moved below a temporary folder.
type podNode struct {
	t    *testing.T
	root string
	pod  corev1.Pod
}

// startPod runs a generated pod. files maps a host path to its content. The
// health port is the test's own, and env leads the SDK to a stand-in.
func startPod(t *testing.T, manifest []byte, files map[string][]byte, env []string) *podNode {
	t.Helper()
	n := &podNode{t: t, root: filepath.Dir(testbed.SocketPath(t))}
	testbed.Must(t, yaml.UnmarshalStrict(manifest, &n.pod))
	c := n.pod.Spec.Containers[0]
	for _, v := range n.pod.Spec.Volumes {
		testbed.Must(t, os.MkdirAll(n.root+v.HostPath.Path, 0o700))
	}
	for name, data := range files { // Fails for a file that no volume holds.
		testbed.Must(t, os.WriteFile(n.root+name, n.moved(data), 0o600))
	}
	if len(c.Command) != 1 || c.Command[0] != "/kms-gateway" {
		t.Fatalf("the pod runs %q", c.Command)
	}
	var args []string
	for _, arg := range c.Args {
		args = append(args, string(n.moved([]byte(strings.ReplaceAll(arg, "$$", "$")))))
	}
	gateway := testbed.StartHealthy(t, testbed.Options{NoListen: true, Args: args, Env: env})
	testbed.Must(t, gateway.Answers(c.LivenessProbe.HTTPGet.Path, 200))
	return n
}

func (n *podNode) moved(text []byte) []byte {
	var pairs []string
	for _, m := range n.pod.Spec.Containers[0].VolumeMounts {
		pairs = append(pairs, m.MountPath, n.root+m.MountPath)
	}
	return []byte(strings.NewReplacer(pairs...).Replace(string(text)))
}

// encryptionConfig writes a generated EncryptionConfiguration for startAPIServer.
func (n *podNode) encryptionConfig(data []byte) string {
	return testbed.WriteFile(n.t, "encryption.yaml", n.moved(data))
}

func TestGeneratedPodTakesOverAClusterAndObjectsPassDryRun(t *testing.T) {
	t.Parallel()
	aws, store := startMoto(t), startEtcd(t)
	present := testbed.WriteFile(t, "present.yaml",
		[]byte(`apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [
  {resources: [secrets],
   providers: [{aescbc: {keys: [{name: old, secret: MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=}]}}]},
  {resources: [configmaps],
   providers: [{secretbox: {keys: [{name: old, secret: MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=}]}}]}]`))
	files := generate(t, "static-pod", plan.Options{
		Key:                  aws.createKey(),
		Image:                sampleImage,
		EncryptionConfigFile: present,
	})
	node := startPod(t, files["kms-gateway.yaml"],
		map[string][]byte{"/etc/kms-gateway/config.yaml": files["config.yaml"]}, aws.env())

	// Midway through a roll, one server is at each step.
	reader := startAPIServer(t, store, node.encryptionConfig(files["encryption-config-1-read.yaml"]))
	api := startAPIServer(t, store, node.encryptionConfig(files["encryption-config-2-write.yaml"]))
	testbed.Must(t, reader.createSecret("old"))
	testbed.Must(t, api.createSecret("new"))
	for name, prefix := range map[string]string{"old": "k8s:enc:aescbc:v1:old:", "new": "k8s:enc:kms:v2:kms-gateway:"} {
		if !bytes.HasPrefix(store.get(secretKey(name)), []byte(prefix)) {
			t.Errorf("the Secret %s is not stored under %s", name, prefix)
		}
	}
	testbed.Must(t, reader.readSecrets("old", "new"))
	testbed.Must(t, api.readSecrets("old", "new"))
	reader.Kill()
	dryRunAll(t, api)
}

// kopsAssets returns the fileAssets of a generated spec by their paths.
func kopsAssets(t *testing.T, spec []byte) map[string][]byte {
	t.Helper()
	var cluster struct {
		Spec struct {
			FileAssets []struct{ Path, Content string }
		}
	}
	testbed.Must(t, yaml.Unmarshal(spec, &cluster))
	assets := map[string][]byte{}
	for _, asset := range cluster.Spec.FileAssets {
		assets[asset.Path] = []byte(asset.Content)
	}
	return assets
}

func TestKopsPodStoresASecret(t *testing.T) {
	t.Parallel()
	const config = "/etc/kms-gateway/config.yaml"
	aws, store := startMoto(t), startEtcd(t)
	files := generate(t, "kops", plan.Options{Key: aws.createKey(), Image: sampleImage})
	assets := kopsAssets(t, files["cluster-fragment.yaml"])
	pod := assets["/etc/kubernetes/manifests/kms-gateway.yaml"]
	node := startPod(t, pod, map[string][]byte{config: assets[config]}, aws.env())
	api := startAPIServer(t, store, node.encryptionConfig(files["encryption-config-2-write.yaml"]))
	testbed.Must(t, api.createSecret("kops"))
	testbed.Must(t, api.readSecrets("kops"))
	if !bytes.HasPrefix(store.get(secretKey("kops")), []byte("k8s:enc:kms:v2:kms-gateway:")) {
		t.Error("the Secret is not stored through the gateway")
	}
	api.wantPodAccepted(pod)
}

// wantPodAccepted puts a pod of kube-system through a strict dry run.
func (a *apiServer) wantPodAccepted(pod []byte) {
	const core = "/api/v1/namespaces/kube-system/"
	// Admission wants the account that a controller would have made.
	_, err := a.core.ServiceAccounts("kube-system").Create(a.t.Context(),
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		testbed.Must(a.t, err)
	}
	testbed.Eventually(a.t, "the pod passes", func() error { return a.dryRun(core+"pods", pod) })
	if a.dryRun(core+"pods", append(pod, "surplus: 1\n"...)) == nil {
		a.t.Error("the dry run is not strict")
	}
}

func dryRunAll(t *testing.T, api *apiServer) {
	const core = "/api/v1/namespaces/kube-system/"
	config := testbed.WriteFile(t, "config.yaml", []byte(awkwardConfig))
	for _, o := range []plan.Options{
		{Key: sampleKey},
		{ConfigFile: config, OTLPEndpoint: "http://127.0.0.1:4318/$(A)", MetricsAddress: ":9999"},
	} {
		o.Image = sampleImage
		for _, target := range []string{"static-pod", "kubeadm"} {
			api.wantPodAccepted(generate(t, target, o)["kms-gateway.yaml"])
		}
		irsa, kube2iam := o, o
		irsa.OIDCProvider = "arn:aws:iam::111122223333:oidc-provider/issuer.example"
		irsa.RoleARNs = []string{"arn:aws:iam::111122223333:role/kms"}
		kube2iam.Kube2IAMRole = "kms"
		for _, o := range []plan.Options{irsa, kube2iam} {
			o.Namespace = "kube-system"
			files := generate(t, "sidecar", o)
			testbed.Must(t, api.dryRun(core+"serviceaccounts", files["serviceaccount.yaml"]))
			testbed.Must(t, api.dryRun(core+"configmaps", files["configmap.yaml"]))
			patch, err := yaml.YAMLToJSON(files["sidecar-patch.yaml"])
			testbed.Must(t, err)
			hosted := []byte(`{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "hosted"},
"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}},
"spec": {"containers": [{"name": "kube-apiserver", "image": "kube-apiserver"}]}}}}`)
			patched, err := strategicpatch.StrategicMergePatch(hosted, patch, appsv1.Deployment{})
			testbed.Must(t, err)
			testbed.Must(t, api.dryRun("/apis/apps/v1/namespaces/kube-system/deployments", patched))
		}
	}
}

// kubeadmFile writes the config of a cluster that has no gateway yet. The settings go into its ClusterConfiguration.
func kubeadmFile(t *testing.T, version, settings string) string {
	t.Helper()
	// With an address and a socket given, kubeadm looks for neither on this machine.
	return testbed.WriteFile(t, "present.yaml", []byte(`---
apiVersion: kubeadm.k8s.io/`+version+`
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {name: node, criSocket: "unix://`+testbed.SocketPath(t)+`"}
---
apiVersion: kubeadm.k8s.io/`+version+`
kind: ClusterConfiguration
`+settings+"\n"))
}

func TestKubeadmAcceptsItsConfig(t *testing.T) {
	t.Parallel()
	present := kubeadmFile(t, "v1beta4",
		"apiServer: {certSANs: [api.example], extraArgs: [{name: feature-gates, value: APIListChunking=true}]}")
	config := testbed.WriteFile(t, "config.yaml", []byte(awkwardConfig))
	for _, o := range []plan.Options{{Key: sampleKey}, {ConfigFile: config, KMSVersion: "v1"}} {
		o.Image, o.KubernetesVersion, o.ClusterFile = sampleImage, "v1.34.3", present
		file := testbed.WriteFile(t, "kubeadm.yaml", generate(t, "kubeadm", o)["kubeadm.yaml"])
		testbed.Start(t, tool(t, "kubeadm"), []string{"config", "validate", "--config", file}, nil).WantExit(0)
	}
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	t.Parallel()
	config := testbed.WriteFile(t, "config.yaml", []byte(awkwardConfig))
	unit := generate(t, "systemd", plan.Options{
		ConfigFile:   config,
		OTLPEndpoint: `http://127.0.0.1:4318/?a="%z"\`,
	})["kms-gateway.service"]
	// The check wants the program to exist.
	unit = bytes.Replace(unit, []byte("/usr/bin/kms-gateway"), []byte(testbed.Binary(t, "kms-gateway")), 1)
	verify := testbed.Start(t, tool(t, "systemd-analyze"),
		[]string{"verify", testbed.WriteFile(t, "kms-gateway.service", unit)}, nil)
	verify.WantExit(0)
	if strings.Contains(verify.Output(), "kms-gateway") { // A setting that is ignored is only a warning.
		t.Error(verify.Output())
	}
}
