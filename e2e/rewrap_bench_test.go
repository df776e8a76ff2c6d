//go:build e2e

package e2e_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// BenchmarkRewrapSize gives the speed of rewrap with one worker and with the default, and its peak
// memory over large Secrets.
func BenchmarkRewrapSize(b *testing.B) {
	const small, large = 2000, 100
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(b, err)
	b.Cleanup(aws.Close)
	key := testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}
	node := testbed.StartNode(b, aws.Env(), testbed.Ring(testbed.Backend{Name: "aws", AWS: key}))
	e := &etcd{dir: b.TempDir(), client: testbed.FreeAddress(b), peer: testbed.FreeAddress(b)}
	e.run(b, filepath.Join(os.Getenv("E2E_BIN"), "etcd"))
	providers, err := os.ReadFile(testbed.EncryptionConfig(b, "v2", node.Socket))
	testbed.Must(b, err)
	encryption := testbed.WriteFile(b, "encryption.yaml", append(providers, "      - identity: {}\n"...))
	api := prepareAPIServer(b, []string{"--etcd-servers=" + e.url(), "--encryption-provider-config=" + encryption})
	testbed.Start(b, filepath.Join(os.Getenv("E2E_BIN"), "kube-apiserver"), api.args, nil)
	testbed.Eventually(b, "the API server is ready", func() error {
		return api.core.RESTClient().Get().AbsPath("/readyz").Do(b.Context()).Error()
	})
	kubeconfig := testbed.WriteFile(b, "kubeconfig", fmt.Appendf(nil, "{current-context: c, "+
		"contexts: [{name: c, context: {cluster: c, user: c}}], users: [{name: c, user: {token: %q}}], "+
		"clusters: [{name: c, cluster: {server: %q, certificate-authority: %q}}]}",
		api.config.BearerToken, api.config.Host, testbed.WriteFile(b, "ca.crt", api.config.CAData)))
	run := func(objects int, flags ...string) (perSecond, peakMiB float64) {
		began := time.Now()
		p := testbed.Start(b, testbed.Binary(b, "kms-gatewayctl"), append([]string{
			"rewrap", "--output=json", "--rate=1e5", "--kubeconfig=" + kubeconfig, "--encryption-config=" + encryption,
		}, flags...), nil)
		for p.Running() {
			peakMiB = max(peakMiB, p.MemoryMiB("VmHWM"))
			time.Sleep(50 * time.Millisecond)
		}
		p.WantExit(0)
		testbed.Must(b, testbed.Mentions(p.Stdout(), fmt.Sprintf(`"written": %d,`, objects)))
		return float64(objects) / time.Since(began).Seconds(), peakMiB
	}

	for b.Loop() {
		fillEtcd(b, e.url(), small, unsealed)
		one, _ := run(small, "-n=default", "--workers=1")
		fillEtcd(b, e.url(), small, unsealed)
		many, _ := run(small, "-n=default")
		b.ReportMetric(one, "one-worker/s")
		b.ReportMetric(many, "default/s")
		b.ReportMetric(many/one, "times")

		for i := range large {
			_, err := api.core.Secrets(metav1.NamespacePublic).Create(b.Context(), &corev1.Secret{
				ObjectMeta: metav1.ObjectMeta{Name: "s" + strconv.Itoa(i)},
				Data:       map[string][]byte{"value": make([]byte, 800_000)},
			}, metav1.CreateOptions{})
			testbed.Must(b, err)
		}
		_, peak := run(large, "-n=kube-public", "--force")
		b.ReportMetric(peak, "peak-MiB")
		testbed.Must(b, api.core.Secrets(metav1.NamespacePublic).DeleteCollection(b.Context(),
			metav1.DeleteOptions{}, metav1.ListOptions{}))
	}
}
