//go:build e2e

package e2e_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// workloadBench is one node with an agent, whose Secrets are all yet to be rewrapped.
type workloadBench struct {
	node  *testbed.Node
	agent *testbed.Process
	// agentCalls counts its requests. kubeconfig is for everyone else.
	agentCalls atomic.Int64
	kubeconfig string
}

func startWorkloadBench(b *testing.B, secrets int) *workloadBench {
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(b, err)
	b.Cleanup(aws.Close)
	key := testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}
	w := &workloadBench{node: testbed.StartNode(b, aws.Env(), testbed.Ring(testbed.Backend{Name: "aws", AWS: key}))}
	e := &etcd{dir: b.TempDir(), client: testbed.FreeAddress(b), peer: testbed.FreeAddress(b)}
	e.run(b, filepath.Join(os.Getenv("E2E_BIN"), "etcd"))
	fillEtcd(b, e.url(), secrets, unsealed)
	providers, err := os.ReadFile(testbed.EncryptionConfig(b, "v2", w.node.Socket))
	testbed.Must(b, err)
	encryption := testbed.WriteFile(b, "encryption.yaml", append(providers, "      - identity: {}\n"...))
	api := prepareAPIServer(b, []string{"--etcd-servers=" + e.url(), "--encryption-provider-config=" + encryption})
	testbed.Start(b, filepath.Join(os.Getenv("E2E_BIN"), "kube-apiserver"), api.args, nil)
	testbed.Eventually(b, "the namespace is made", func() error {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: cluster.DefaultNamespace}}
		_, err := api.core.Namespaces().Create(b.Context(), namespace, metav1.CreateOptions{})
		return err
	})
	w.kubeconfig = countedKubeconfig(b, api.config, new(atomic.Int64))
	w.agent = testbed.Start(b, testbed.Binary(b, "kms-gatewayctl"), []string{
		"agent", "--socket=" + w.node.Socket, "--kubeconfig=" + countedKubeconfig(b, api.config, &w.agentCalls),
		"--encryption-config=" + encryption,
	}, nil)
	w.await(b, "converged")
	return w
}

func countedKubeconfig(b *testing.B, config *rest.Config, calls *atomic.Int64) string {
	target, err := url.Parse(config.Host)
	testbed.Must(b, err)
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.Transport, err = rest.TransportFor(config)
	testbed.Must(b, err)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		calls.Add(1)
		testbed.Buffered(forward).ServeHTTP(w, req)
	}))
	b.Cleanup(server.Close)
	return testbed.WriteFile(b, "kubeconfig", fmt.Appendf(nil, "{current-context: c, "+
		"contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", server.URL))
}

func (w *workloadBench) await(b *testing.B, goal string) (output string) {
	wait := testbed.Start(b, testbed.Binary(b, "kms-gatewayctl"), []string{
		"cluster", "wait", "--for=" + goal, "--config=" + w.node.ConfigFile(), "--kubeconfig=" + w.kubeconfig,
	}, nil)
	for wait.Running() {
		time.Sleep(time.Second)
	}
	wait.WantExit(0)
	return wait.Stdout()
}

// BenchmarkIdleAgent watches an agent for two minutes, once its first eager minute is over.
func BenchmarkIdleAgent(b *testing.B) {
	w := startWorkloadBench(b, 0)
	time.Sleep(70 * time.Second)
	for b.Loop() {
		before := w.agentCalls.Load()
		time.Sleep(2 * time.Minute)
		b.ReportMetric(float64(w.agentCalls.Load()-before)/2, "calls/min")
		b.ReportMetric(w.agent.MemoryMiB("RssAnon"), "own-MiB")
		b.ReportMetric(w.agent.MemoryMiB("VmRSS"), "resident-MiB")
	}
}

// BenchmarkRewrapMemory gives the most memory of its own that "rewrap --watch" holds during one run.
func BenchmarkRewrapMemory(b *testing.B) {
	for _, secrets := range []int{2000, 50000} {
		b.Run(fmt.Sprint(secrets), func(b *testing.B) {
			for b.Loop() {
				w := startWorkloadBench(b, secrets)
				rewrapper := testbed.Start(b, testbed.Binary(b, "kms-gatewayctl"), []string{
					"rewrap", "--watch", "--settle=0", "--rate=5000", "--allow-mutation",
					"--kubeconfig=" + w.kubeconfig,
				}, nil)
				peak := 0.0
				for rewrapper.Running() && !strings.Contains(rewrapper.Stdout(), "RewrapComplete") {
					if strings.Contains(rewrapper.Stdout(), "RewrapFailed") {
						b.Fatal("the run failed")
					}
					peak = max(peak, rewrapper.MemoryMiB("RssAnon"))
					time.Sleep(100 * time.Millisecond)
				}
				testbed.Must(b, testbed.Mentions(w.await(b, "rewrapped"), fmt.Sprintf("%d objects", secrets)))
				b.ReportMetric(peak, "own-MiB")
			}
		})
	}
}
