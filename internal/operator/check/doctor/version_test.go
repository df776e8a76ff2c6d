package doctor

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// only keeps the findings of the given checks.
func only(all []verdict.Finding, checks ...string) []verdict.Finding {
	return slices.DeleteFunc(all, func(f verdict.Finding) bool { return !slices.Contains(checks, f.Check) })
}

func TestFlagsThatAnOldServerLacks(t *testing.T) {
	t.Parallel()
	const gate, reload = "--feature-gates=KMSv1=", "--encryption-provider-config-automatic-reload"
	for _, c := range []struct{ tag, flag, faults, word string }{
		{"v1.27.9", gate + "true", "fail api-version", "1.27 would not start"},
		{"v1.27.9", gate + "false", "fail api-version", "no KMSv1 feature gate"},
		{"v1.28.0", gate + "true", "", ""},
		{"latest", gate + "true", "", ""},
		{"v1.25.9", reload, "fail encryption-flag", "1.25 would not start"},
		{"v1.25.9", reload + "=true", "fail encryption-flag", reload},
		{"v1.25.9", reload + "=false", "fail encryption-flag", reload},
		{"v1.26.0", reload, "", ""},
	} {
		pod := strings.NewReplacer("v1.34.3", c.tag, "--secure-port=6443", c.flag).Replace(server)
		all := examine(t, Options{APIServerManifest: testbed.WriteFile(t, "pod.yaml", []byte(pod))})
		wantFaults(t, only(all, "api-version", "encryption-flag"), c.faults, c.word)
	}
}

func kopsSpec(t *testing.T, version string, images ...string) string {
	t.Helper()
	spec := fmt.Appendf(nil, "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nmetadata: {name: a.example}\n"+
		"spec: {kubernetesVersion: %s}\n", version)
	for _, image := range images {
		spec = fmt.Appendf(spec, "---\nkind: InstanceGroup\nspec: {role: Master, image: %s}\n", image)
	}
	return testbed.WriteFile(t, "cluster.yaml", spec)
}

func TestKopsSocketMustSuitTheImage(t *testing.T) {
	t.Parallel()
	const cos, flatcar = "cos-cloud/cos-stable-1", "a/flatcar"
	const usual = "/srv/kubernetes/kube-apiserver/kmsplugin/s"
	for _, c := range []struct{ images, socket, faults, word string }{
		{cos, "/etc" + usual, "", "kOps mounts it"},
		{cos, usual, "fail socket-mounted", "move it to /etc" + usual},
		{flatcar, usual, "", "kOps mounts it"},
		{flatcar, "/etc" + usual, "fail socket-mounted", "move it to " + usual},
		{cos + " " + flatcar, usual, "fail socket-mounted", "only part of the control plane"},
	} {
		file := testbed.WriteFile(t, "encryption.yaml", []byte(strings.Replace(encryption, "/kms/s", c.socket, 1)))
		all := examine(t, Options{Cluster: kopsSpec(t, "1.34.3", strings.Fields(c.images)...), EncryptionConfig: file})
		wantFaults(t, only(all, "socket-mounted"), c.faults, c.word)
	}
}

func TestKopsProbesAnOldServerAtHealthz(t *testing.T) {
	t.Parallel()
	wantFaults(t, only(examine(t, Options{Cluster: kopsSpec(t, "1.30.9")}), "liveness"),
		"warn liveness", "restarts the API server")
	wantFaults(t, only(examine(t, Options{Cluster: kopsSpec(t, "1.31.0")}), "liveness"), "")
}
