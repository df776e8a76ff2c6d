//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// wantDiagnosis runs doctor, and demands that exactly the given check fails, or none for "".
func wantDiagnosis(t *testing.T, env, args []string, check string, words ...string) {
	t.Helper()
	p := runCtl(t, env, min(len(check), 1),
		append([]string{"doctor", "--output=json", "--timeout=" + testbed.Patience.String()}, args...)...)
	var report struct{ Findings []verdict.Finding }
	testbed.Must(t, json.Unmarshal([]byte(p.Stdout()), &report))
	var failed []string
	for _, f := range report.Findings {
		if f.Result == verdict.Fail {
			failed = append(failed, f.Check)
		}
	}
	if strings.Join(failed, " ") != check {
		t.Fatalf("want %q to fail, got:\n%s", check, p.Stdout())
	}
	testbed.Must(t, testbed.Mentions(p.Stdout(), words...))
}

// manifestOf writes the pod that would run this server's command line with dirs mounted.
func manifestOf(t *testing.T, api *apiServer, dirs ...string) string {
	t.Helper()
	c := corev1.Container{Name: "kube-apiserver", Command: append([]string{"kube-apiserver"}, api.args...)}
	pod := corev1.Pod{Spec: corev1.PodSpec{HostNetwork: true}}
	for i, dir := range dirs {
		name := fmt.Sprint("dir-", i)
		c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: dir})
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			Name:         name,
			VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dir}},
		})
	}
	pod.Spec.Containers = []corev1.Container{c}
	data, err := json.Marshal(pod)
	testbed.Must(t, err)
	return testbed.WriteFile(t, "kube-apiserver.json", data)
}

func TestDoctorFromInitToARunningCluster(t *testing.T) {
	t.Parallel()
	s, dir, socket, health := startServices(t), t.TempDir(), testbed.SocketPath(t), testbed.FreeAddress(t)
	env, token := s.aws.Env(), s.standby.Vault.TokenFile
	state := t.TempDir() + "/state"
	configWith := func(vaultSettings string) string {
		out := filepath.Join(t.TempDir(), "config.yaml")
		runCtl(t, env, 0, "init", "--out", out, "--listen", socket, "--health-port", health, "--key", s.primary.AWS.Key,
			"--vault-key", vaultKey+",address="+s.vault.TLSURL+vaultSettings,
			"--new-escrow-key", t.TempDir()+"/escrow.key", "--state-dir", state)
		return "--config=" + out
	}
	config := configWith(",caFile=" + s.vault.CAFile + ",tokenFile=" + token)
	runCtl(
		t,
		env,
		0,
		"manifests",
		"static-pod",
		config,
		"--encryption-config=none",
		"--image",
		sampleImage,
		"--out",
		dir,
	)
	runPodAsThisUser(t, dir+"/kms-gateway.yaml")
	readFirst, encryption := dir+"/encryption-config-1-read.yaml", dir+"/encryption-config-2-write.yaml"
	files := func(encryption string, more ...string) []string {
		return slices.Concat([]string{
			"--config", dir + "/config.yaml", "--gateway-manifest", dir + "/kms-gateway.yaml",
			"--encryption-config", encryption,
		}, more)
	}
	wantDiagnosis(t, env, files(encryption), "", "assumed-role/node/", "the token in "+token,
		"the token ends at", "vault key k8s encrypts and opens", "is free", "mounts "+state+" writable")
	wantDiagnosis(t, env, files(readFirst), "provider-order")
	wantDiagnosis(t, env, files(readFirst, "--read-first"), "")

	// What doctor passed does start.
	gateway := testbed.StartHealthy(t, testbed.Options{
		NoListen: true,
		Health:   health,
		Env:      env,
		Args:     []string{"--config=" + dir + "/config.yaml"},
	})
	api := startAPIServer(t, startEtcd(t), encryption)
	testbed.Must(t, api.createSecret("doctor"))
	testbed.Must(t, api.readSecrets("doctor"))
	manifest := "--apiserver-manifest=" + manifestOf(t, api, dir, filepath.Dir(socket))
	wantDiagnosis(t, env, files(encryption, manifest), "", "running gateway itself", "may connect")
	wantDiagnosis(t, env, files(encryption, "--apiserver-manifest", manifestOf(t, api, dir)), "socket-mounted")

	// What doctor fails does not: the same server, with no apiVersion and the default feature gates.
	api.Kill()
	text, err := os.ReadFile(encryption)
	testbed.Must(t, err)
	testbed.Must(t, os.WriteFile(encryption, []byte(strings.Replace(string(text), "apiVersion: v2", "", 1)), 0o600))
	api.args = slices.DeleteFunc(api.args, func(arg string) bool { return strings.HasPrefix(arg, "--feature-gates") })
	wantDiagnosis(t, env, files(encryption, "--apiserver-manifest", manifestOf(t, api, dir, filepath.Dir(socket))),
		"api-version")
	refused := testbed.Start(t, tool(t, "kube-apiserver"), api.args, nil)
	refused.WantExit(1)
	testbed.Must(t, testbed.Mentions(refused.Output(), "KMSv1"))

	// Nor does it with a fault of validation, or one that it finds only later.
	for words, edit := range map[string][2]string{
		"should be a positive value": {"timeout: 3s", "timeout: 0s"},
		"is masked by earlier rule": {
			"\nresources:\n", "\nresources:\n- {resources: ['*.apps'], providers: [{identity: {}}]}\n" +
				"- {resources: [deployments.apps], providers: [{identity: {}}]}\n",
		},
	} {
		testbed.Must(t, os.WriteFile(encryption, []byte(strings.Replace(string(text), edit[0], edit[1], 1)), 0o600))
		wantDiagnosis(t, env, []string{"--encryption-config", encryption}, "encryption-config", words)
		refused := testbed.Start(t, tool(t, "kube-apiserver"), api.args, nil)
		refused.WantExit(1)
		testbed.Must(t, testbed.Mentions(refused.Output(), words))
	}
	gateway.Stop()

	trusting := ",caFile=" + s.vault.CAFile
	wantDiagnosis(t, env, []string{configWith(",tokenFile=" + token)}, "tls", "set caFile")
	wantDiagnosis(t, env, []string{configWith(trusting + ",tokenFile=" + dir + "/absent")}, "credentials",
		"no such file")
	wantDiagnosis(t, env,
		[]string{configWith(trusting + ",tokenFile=" + testbed.WriteFile(t, "token", []byte("unknown")))},
		"credentials", "live token")
	wantDiagnosis(t, env, []string{configWith(trusting + ",appRole.roleId=a,appRole.secretIdFile=" + token)},
		"credentials", "refused the login")
	s.vault.Deny(vaultKey)
	wantDiagnosis(t, env, []string{config}, "permission", "transit/hmac/k8s")
	s.vault.Allow(vaultKey)
	s.vault.DeleteKey(vaultKey)
	wantDiagnosis(t, env, []string{config}, "key-state", "does not exist")
	s.vault.Seal()
	wantDiagnosis(t, env, []string{config}, "service", "unseal")
}
