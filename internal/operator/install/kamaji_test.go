package install_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const tenantControlPlane = `apiVersion: kamaji.clastix.io/v1alpha1
kind: TenantControlPlane
metadata: {name: shop, namespace: tenants}
spec:
  networkProfile: {port: 7443}
  controlPlane:
    deployment:
      serviceAccountName: default
      extraArgs: {apiServer: [--v=2]}
      additionalContainers: [{name: audit, image: audit, laterField: 1}]
      additionalVolumes: [{name: kms-gateway-notes, emptyDir: {}}]
      additionalVolumeMounts: {apiServer: [{name: kms-gateway-notes, mountPath: /notes}]}
`

func kamajiOptions(t *testing.T, object string) plan.Options {
	return plan.Options{
		Key: key, Image: "image:1", OIDCProvider: oidc, RoleARNs: []string{role}, Agent: true, Rewrap: true,
		ClusterFile: file(t, object), EncryptionConfigFile: plaintext(t),
	}
}

func TestKamajiKeepsTheObjectsOwnEntries(t *testing.T) {
	t.Parallel()
	files := generate(t, "kamaji", kamajiOptions(t, tenantControlPlane))
	for _, step := range []string{"-1-read.yaml", "-2-write.yaml"} {
		var secret corev1.Secret
		testbed.Must(t, yaml.Unmarshal(files["secret"+step], &secret))
		if !bytes.Equal(secret.Data["config.yaml"], files["encryption-config"+step]) {
			t.Errorf("secret%s holds another step", step)
		}
		mentions(t, files["patch"+step], `"secretName":"`+secret.Name+`"`,
			`["--v=2","--encryption-provider-config=/etc/kms-gateway-encryption/config.yaml"]`,
			`{"image":"audit","laterField":1,"name":"audit"}`, `{"emptyDir":{},"name":"kms-gateway-notes"}`,
			`"mountPath":"/notes"`, `"--node-server=https://127.0.0.1:7443"`, `"restartPolicy":"Always"`,
			`"secretName":"shop-admin-kubeconfig"`, `"configMap":{"name":"shop-kms-gateway"}`,
			`"serviceAccountName":"shop-kms-gateway"`)
	}
	for _, name := range []string{"configmap.yaml", "serviceaccount.yaml", "rewrapper.yaml"} {
		mentions(t, files[name], `"name":"shop-kms-gateway`, `"namespace":"tenants"`)
	}

	files = generate(t, "kamaji", kamajiOptions(t, strings.Replace(tenantControlPlane, "default", "own", 1)))
	mentions(t, files["trust-policy.json"], "system:serviceaccount:tenants:own")
	if files["serviceaccount.yaml"] != nil {
		t.Error("the tenant's own ServiceAccount would be adopted")
	}
}

func TestKamajiAgain(t *testing.T) {
	t.Parallel()
	first := generate(t, "kamaji", kamajiOptions(t, strings.Replace(tenantControlPlane, "7443", "6443", 1)))
	o := kamajiOptions(t, string(first["patch-2-write.yaml"]))
	_, err := install.Generate("kamaji", o)
	testbed.Must(t, testbed.Mentions(fmt.Sprint(err), "differs from the Secret shop-kms-gateway-"))

	o.Key, o.ConfigFile = "", file(t, string(first["config.yaml"]))
	o.EncryptionConfigFile = file(t, string(first["encryption-config-2-write.yaml"]))
	if again := generate(t, "kamaji", o)["patch.yaml"]; !bytes.Equal(again, first["patch-2-write.yaml"]) {
		t.Errorf("a second run changes the object to:\n%s", again)
	}
}

func TestKamajiRefusals(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ from, to, want string }{
		{"TenantControlPlane", "List", "is not a TenantControlPlane"},
		{"name: shop", "name: ''", "metadata.name"},
		{"name: shop", "name: shop, ownerReferences: [{controller: true}]", "would undo a patch"},
		{"/notes", "/var/run/kmsplugin/", "remove that mount"},
		{"--v=2", "--encryption-provider-config, /a", "with ="},
		{"--v=2", "--encryption-provider-config=/a", "give that file's content"},
	} {
		o := kamajiOptions(t, strings.Replace(tenantControlPlane, c.from, c.to, 1))
		o.EncryptionConfigFile = ""
		_, err := install.Generate("kamaji", o)
		testbed.Must(t, testbed.Mentions(fmt.Sprint(err), c.want))
	}
}
