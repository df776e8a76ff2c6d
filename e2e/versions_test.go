//go:build e2e

package e2e_test

import (
	"bytes"
	"os"
	"path"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// runPodAsThisUser changes a manifest, so that the pod could read the files of a test that is not root's.
func runPodAsThisUser(t *testing.T, manifest string) {
	t.Helper()
	text, err := os.ReadFile(manifest)
	testbed.Must(t, err)
	var pod corev1.Pod
	testbed.Must(t, yaml.UnmarshalStrict(text, &pod))
	pod.Spec.Containers[0].SecurityContext.RunAsUser = new(int64(os.Getuid()))
	text, err = yaml.Marshal(pod)
	testbed.Must(t, err)
	testbed.Must(t, os.WriteFile(manifest, text, 0o600))
}

func TestTheOldestAPIServerTakesTheGeneratedFiles(t *testing.T) {
	t.Parallel()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	key := testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}
	node := testbed.StartNode(t, aws.Env(), testbed.Ring(testbed.Backend{Name: "aws", AWS: key}))
	node.AwaitSlots(1)
	files := generate(t, "kubeadm", plan.Options{
		ConfigFile: node.ConfigFile(), Image: sampleImage, KubernetesVersion: "v1.17.2", KMSVersion: "v1",
	})
	var cluster struct {
		APIServer struct{ ExtraArgs map[string]string }
	}
	testbed.Must(t, yaml.Unmarshal(files["kubeadm.yaml"], &cluster))

	store := startEtcd(t)
	// At that age it also listens without TLS, unless told not to.
	flags := []string{"--etcd-servers=" + store.url(), "--insecure-port=0", "--api-audiences=api"}
	for name, value := range cluster.APIServer.ExtraArgs {
		if name == "encryption-provider-config" {
			value = testbed.WriteFile(t, path.Base(value), files["encryption-config-2-write.yaml"])
		}
		flags = append(flags, "--"+name+"="+value)
	}
	api := prepareAPIServer(t, flags)
	api.t, api.Process = t, testbed.Start(t, tool(t, "kube-apiserver-oldest"), api.args, nil)
	api.Await("stores a Secret", func() error { return api.createSecret("old") })
	testbed.Must(t, api.readSecrets("old"))
	if raw := store.get(secretKey("old")); !bytes.HasPrefix(raw, []byte("k8s:enc:kms:v1:kms-gateway:")) {
		t.Errorf("etcd holds %q", raw)
	}
}

func TestKubeadmBeforeV1beta4AcceptsItsConfig(t *testing.T) {
	t.Parallel()
	present := kubeadmFile(t, "v1beta3",
		"kubernetesVersion: v1.30.3\napiServer: {extraArgs: {feature-gates: APIListChunking=true}}")
	for _, version := range []string{"v1", "v2"} {
		o := plan.Options{Key: sampleKey, Image: sampleImage, ClusterFile: present, KMSVersion: version}
		file := testbed.WriteFile(t, "kubeadm.yaml", generate(t, "kubeadm", o)["kubeadm.yaml"])
		testbed.Start(t, tool(t, "kubeadm-v1beta3"), []string{"config", "validate", "--config", file}, nil).WantExit(0)
	}
}
