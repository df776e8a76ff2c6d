//go:build e2e

package e2e_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/otherwriter"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	readyLimit = 3 * time.Minute
	kmsLatency = 5 * time.Millisecond
)

// BenchmarkAPIServerReady times kube-apiserver from its start to a passing
// /readyz, over Secrets stored under KMS v1, with 5 ms of latency to KMS.
func BenchmarkAPIServerReady(b *testing.B) {
	targets := []string{"none", "envelope", "direct"}
	if os.Getenv("PEER") != "" {
		targets = append(targets, "peer")
	}
	for _, secrets := range []int{2000, 20000} {
		for _, target := range targets {
			b.Run(fmt.Sprintf("%d/%s", secrets, target), func(b *testing.B) {
				aws, err := fakeaws.New(fakeaws.Options{TLS: true})
				testbed.Must(b, err)
				b.Cleanup(aws.Close)
				args := storeSecrets(b, aws, target, secrets)
				aws.SetLatency(kmsLatency)
				before := aws.Calls(fakeaws.Decrypt, fakeaws.AnyRegion)
				var total time.Duration
				for b.Loop() {
					total += timeToReady(b, args, secrets)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(total.Seconds()/float64(b.N), "s-to-ready")
				b.ReportMetric(float64(aws.Calls(fakeaws.Decrypt, fakeaws.AnyRegion)-before)/float64(b.N),
					"kms-decrypts")
			})
		}
	}
}

// BenchmarkAPIServerReadyUnderManyKEKs does the same for KMS v2 data of a cluster
// that has seen 3,000 KEKs. Its ratios are to no encryption, and are medians of
// five rounds. Each round restarts the gateway with no state directory, and with
// one that has had a minute.
func BenchmarkAPIServerReadyUnderManyKEKs(b *testing.B) {
	const keks, rounds = 3000, 5
	aws, err := fakeaws.New(fakeaws.Options{TLS: true})
	testbed.Must(b, err)
	b.Cleanup(aws.Close)
	key, socket := aws.CreateKey(fakeaws.KeySpec{}), testbed.SocketPath(b)
	start := func(directories string) *testbed.Gateway {
		config := fmt.Appendf(nil, "version: 1\n%s\nkeyrings: [{listen: %q, backends: [{name: a, aws: {key: %q}}]}]\n",
			directories, socket, key.ARN)
		return testbed.StartHealthy(b, testbed.Options{
			Socket: socket, Env: aws.Env(), NoListen: true,
			Args: []string{"--config=" + testbed.WriteFile(b, "config.yaml", config)},
		})
	}
	withState := fmt.Sprintf("stateDir: %q", testbed.TmpfsDir(b))

	gateway := start(withState)
	plain := []string{filledEtcd(b, keks, unsealed)}
	encrypted := []string{
		filledEtcd(b, keks, sealV2(underNewKEKs(b, aws, key, socket))),
		"--encryption-provider-config=" + testbed.EncryptionConfig(b, "v2", socket),
	}
	aws.SetLatency(kmsLatency)
	timeToReady(b, encrypted, keks) // This shows the gateway each header.
	gateway.Stop()

	var baseline, forgetful, remembering []float64
	for b.Loop() {
		for range rounds {
			none := timeToReady(b, plain, keks).Seconds()
			baseline = append(baseline, none)

			gateway = start("stateDir: ''")
			forgetful = append(forgetful, timeToReady(b, encrypted, keks).Seconds()/none)
			gateway.Stop()

			gateway = start(withState)
			time.Sleep(time.Minute)
			remembering = append(remembering, timeToReady(b, encrypted, keks).Seconds()/none)
			gateway.Stop()
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(baseline), "s-unencrypted")
	b.ReportMetric(median(forgetful), "x-without-stateDir")
	b.ReportMetric(median(remembering), "x-with-stateDir")
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// underNewKEKs encrypts as the gateway at socket does, each time under another KEK.
func underNewKEKs(b *testing.B, aws *fakeaws.Server, key fakeaws.Key, socket string) encrypter {
	conn, err := kmsclient.Dial(socket)
	testbed.Must(b, err)
	defer conn.Close()
	sample, err := kmsclient.New(conn, false).Encrypt(b.Context(), randomKey())
	testbed.Must(b, err)
	others, err := otherwriter.New(aws, key, sample, false)
	testbed.Must(b, err)
	return others.Encrypt
}

// filledEtcd starts an etcd that holds Secrets, and returns the API server's flag for it.
func filledEtcd(b *testing.B, secrets int, seal sealer) string {
	e := &etcd{dir: b.TempDir(), client: testbed.FreeAddress(b), peer: testbed.FreeAddress(b)}
	e.run(b, filepath.Join(os.Getenv("E2E_BIN"), "etcd"))
	fillEtcd(b, e.url(), secrets, seal)
	return "--etcd-servers=" + e.url()
}

// storeSecrets leaves a filled etcd and a plugin with nothing cached, and
// returns the API server's flags for them.
func storeSecrets(b *testing.B, aws *fakeaws.Server, target string, secrets int) []string {
	if target == "none" {
		return []string{filledEtcd(b, secrets, unsealed)}
	}

	key, socket := aws.CreateKey(fakeaws.KeySpec{}).ARN, testbed.SocketPath(b)
	opts := testbed.Options{Socket: socket, Env: aws.Env(), Args: []string{
		"--key=" + key, "--region=" + fakeaws.Region, "--kms-endpoint=" + aws.URL(fakeaws.KMS),
	}}
	switch target {
	case "peer":
		opts.Peer = os.Getenv("PEER")
	case "envelope":
		opts.NoListen, opts.Args = true, []string{"--config=" + testbed.WriteFile(b, "config.yaml",
			fmt.Appendf(nil,
				"version: 1\nstateDir: ''\nkeyrings: [{listen: %q, backends: [{name: primary, aws: {key: %q}}]}]\n",
				socket, key))}
	}
	writer := testbed.StartHealthy(b, opts)
	conn, err := kmsclient.Dial(socket, grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	testbed.Must(b, err)
	defer conn.Close()
	servers := filledEtcd(b, secrets, sealV1(kmsclient.New(conn, true).Encrypt))
	writer.Kill()
	testbed.Must(b, os.Remove(socket))
	testbed.StartHealthy(b, opts)
	return []string{
		servers, "--feature-gates=KMSv1=true",
		"--encryption-provider-config=" + testbed.EncryptionConfig(b, "v1", socket),
	}
}

// timeToReady leaves the watch cache on, unlike startAPIServer, and checks
// every Secret in it once the clock has stopped.
func timeToReady(b *testing.B, args []string, secrets int) time.Duration {
	a := prepareAPIServer(b, args)
	server := testbed.Start(b, filepath.Join(os.Getenv("E2E_BIN"), "kube-apiserver"), a.args, nil)
	defer server.Kill()
	started := time.Now()
	for {
		body, err := a.core.RESTClient().Get().AbsPath("/readyz").DoRaw(b.Context())
		if err == nil {
			break
		}
		if !server.Running() || time.Since(started) > readyLimit {
			b.Fatalf("not ready after %v: %v: %s", time.Since(started), err, body)
		}
		time.Sleep(100 * time.Millisecond)
	}
	took := time.Since(started)

	list, err := a.core.Secrets(metav1.NamespaceDefault).List(b.Context(), metav1.ListOptions{ResourceVersion: "0"})
	testbed.Must(b, err)
	if len(list.Items) != secrets {
		b.Fatalf("the API server has %d Secrets, want %d", len(list.Items), secrets)
	}
	for _, secret := range list.Items {
		if got := string(secret.Data["value"]); got != secretValue(secret.Name) {
			b.Fatalf("the Secret %s holds %q", secret.Name, got)
		}
	}
	return took
}
