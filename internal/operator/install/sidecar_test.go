package install_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestSidecarIsNotRoot(t *testing.T) {
	t.Parallel()
	sidecar := func(settings string) map[string][]byte {
		config := file(t, "{version: 1, keyrings: [{listen: /run/kms/s, "+settings+
			"backends: [{name: a, local: {keyFile: /absent/keys/a}}]}]}")
		return generate(t, "sidecar", plan.Options{ConfigFile: config, Namespace: "a"})
	}
	files := sidecar("")
	mentions(t, files["sidecar-patch.yaml"], `"runAsGroup":0,"runAsNonRoot":true,"runAsUser":65532`, `"mode":288`)
	mentions(t, files["configmap.yaml"], `socketMode: \"0666\"`)

	files = sidecar(`socketGroup: "7", socketMode: "0660", `)
	mentions(t, files["configmap.yaml"], `socketMode: \"0660\"`)
	if strings.Contains(string(files["sidecar-patch.yaml"]), "runAsUser") {
		t.Error("outside group 0, a user other than root cannot read the Secret")
	}
}

func withAgent(t *testing.T) plan.Options {
	return plan.Options{
		Key: key, Namespace: "a", Kube2IAMRole: "kms", Image: "image:1", EncryptionConfigFile: plaintext(t),
		Agent: true, KubeconfigSecret: "admin/value", EncryptionVolume: "files/kms/$(a).yaml",
	}
}

func plaintext(t *testing.T) string {
	return encryption(t, "{resources: [secrets], providers: [{identity: {}}]}")
}

func TestSidecarWithAgent(t *testing.T) {
	t.Parallel()
	o := withAgent(t)
	o.Rewrap, o.Settle = true, "5s"
	files := generate(t, "sidecar", o)
	mentions(t, files["sidecar-patch.yaml"], `"agent","--in-pod"`, `"--socket=/var/run/kmsplugin/socket.sock"`,
		`"--encryption-config=/etc/kms-gateway-encryption/kms/$$(a).yaml"`,
		`{"mountPath":"/etc/kms-gateway-encryption","name":"files","readOnly":true}`,
		`{"mountPath":"/var/run/kmsplugin","name":"kms-gateway-socket-0","readOnly":true}`,
		`{"items":[{"key":"value","path":"kubeconfig"}],"secretName":"admin"}`)
	mentions(t, files["rewrapper.yaml"], `"--watch"`, `"--settle=5s"`, `"secretName":"admin"`, `"namespace":"a"`)

	var configMap corev1.ConfigMap
	testbed.Must(t, yaml.Unmarshal(files["configmap.yaml"], &configMap))
	if configMap.Data["config.yaml"] != string(files["config.yaml"]) {
		t.Error("cluster wait would be given another config than the pods run")
	}
}

func TestSidecarAgentRefusals(t *testing.T) {
	t.Parallel()
	for cure, edit := range map[string]func(*plan.Options){
		"add --agent":   func(o *plan.Options) { o.Agent = false },
		"SECRET/KEY":    func(o *plan.Options) { o.KubeconfigSecret = "admin" },
		"VOLUME/FILE":   func(o *plan.Options) { o.EncryptionVolume = "files/../x" },
		"give --socket": func(o *plan.Options) { o.Socket = "/run/other/s" },
		"add --rewrap":  func(o *plan.Options) { o.Settle = "1m" },
		"a duration":    func(o *plan.Options) { o.Rewrap, o.Settle = true, "soon" },
	} {
		o := withAgent(t)
		edit(&o)
		_, err := install.Generate("sidecar", o)
		testbed.Must(t, testbed.Mentions(fmt.Sprint(err), cure))
	}
}
