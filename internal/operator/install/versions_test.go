package install_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

func TestKubeadmFollowsTheVersion(t *testing.T) {
	t.Parallel()
	const v1 = `{kms: {name: old, endpoint: "unix:///run/kms/s"}}`
	for _, c := range []struct{ version, kms, format, server, providers, want string }{
		{want: "v1beta4|automatic-reload\n|!KMSv1|!crictl|!outage|--etcd-upgrade=false"},
		{version: "v1.31.0", providers: v1, want: "v1beta4|value: KMSv1=true"},
		{version: "v1.30.9", want: `v1beta3|automatic-reload: "true"`},
		{version: "v1.29.0", providers: v1, want: "feature-gates: KMSv1=true|!outage"},
		{version: "v1.28.2", providers: v1, want: "!feature-gates:|restarts the API server"},
		{version: "v1.26.0", want: "give --kms-version v1"},
		{version: "v1.26.0", kms: "v1", want: `automatic-reload: "true"|!feature-gates:`},
		{version: "v1.25.9", kms: "v1", want: "!automatic-reload|crictl stop"},
		{version: "v1.21.1", kms: "v1", want: "v1beta2"},
		{version: "v1.30.1", format: "v1beta4", want: "does not read"},
		{format: "v1beta3", want: "states no version"},
		{providers: v1 + "," + v1, want: "share a name|!automatic-reload"},
		{
			version: "v1.32.0", format: "v1beta3", providers: v1,
			server: `extraArgs: {v: "2", feature-gates: "KMSv1=false,A=true"}`,
			want:   `v1beta3|v: "2"|feature-gates: A=true,KMSv1=true`,
		},
		{
			version: "v1.30.1", format: "v1beta3",
			server: `extraArgs: {encryption-provider-config-automatic-reload: "false"}`,
			want:   `reload: "false"|crictl stop`,
		},
		{
			version: "v1.30.1", format: "v1beta3", providers: v1,
			server: "extraArgs: {encryption-provider-config: /e}, " +
				"extraVolumes: [{name: e, hostPath: /e, mountPath: /e}]",
			want: "without its directory|crictl stop",
		},
	} {
		o := plan.Options{Key: key, Image: "image:1", KubernetesVersion: c.version, KMSVersion: c.kms}
		if c.format != "" {
			o.ClusterFile = file(t, fmt.Sprintf(
				"{apiVersion: kubeadm.k8s.io/%s, kind: ClusterConfiguration, apiServer: {%s}}", c.format, c.server))
		}
		if c.providers != "" {
			o.EncryptionConfigFile = encryption(t, "{resources: [secrets], providers: ["+c.providers+"]}")
		}
		if c.providers != "" && !strings.Contains(c.server, "provider-config:") {
			o.NodeEncryptionConfig = "/etc/kubernetes/encryption/config.yaml"
		}
		out, err := install.Generate("kubeadm", o)
		got := fmt.Sprint(err, out.Notes)
		for _, f := range out.Files {
			if f.Name == "kubeadm.yaml" {
				got += string(f.Data)
			}
		}
		wantWords(t, got, c.want)
	}
}
