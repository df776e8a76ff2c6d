//go:build e2e

package e2e_test

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// apiServer is a kube-apiserver that keeps its address across restarts.
// Several may share one etcd.
type apiServer struct {
	*testbed.Process
	t    *testing.T
	args []string
	// host, if set, is the host name that it sees, and so decides its identity Lease.
	host string
	// config reaches the server as an administrator.
	config *rest.Config
	core   *coreclient.CoreV1Client
}

// startAPIServer waits until the server is ready, which takes a healthy plugin.
func startAPIServer(t *testing.T, store *etcd, encryptionConfig string, flags ...string) *apiServer {
	t.Helper()
	a := prepareAPIServer(t, append([]string{
		"--etcd-servers=" + store.url(),
		"--encryption-provider-config=" + encryptionConfig, "--feature-gates=KMSv1=true",
		// Every read of a Secret comes from etcd, and so is decrypted.
		"--watch-cache-sizes=secrets#0",
	}, flags...))
	a.t = t
	a.start()
	return a
}

// prepareAPIServer makes a server's address, keys, arguments and client, and starts nothing.
func prepareAPIServer(t testing.TB, flags []string) *apiServer {
	t.Helper()
	address, token := testbed.FreeAddress(t), rand.Text()
	host, port, err := net.SplitHostPort(address)
	testbed.Must(t, err)
	certPEM, keyPEM, err := cert.GenerateSelfSignedCertKey(host, nil, nil)
	testbed.Must(t, err)
	signingPEM, err := keyutil.MakeEllipticPrivateKeyPEM()
	testbed.Must(t, err)
	signingKey := testbed.WriteFile(t, "sa.key", signingPEM)

	a := &apiServer{args: []string{
		"--bind-address=" + host, "--advertise-address=" + host, "--secure-port=" + port,
		"--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24",
		"--tls-cert-file=" + testbed.WriteFile(t, "tls.crt", certPEM),
		"--tls-private-key-file=" + testbed.WriteFile(t, "tls.key", keyPEM),
		"--token-auth-file=" + testbed.WriteFile(t, "tokens.csv", []byte(token+",admin,admin,system:masters\n")),
		"--service-account-issuer=https://" + address,
		"--service-account-key-file=" + signingKey, "--service-account-signing-key-file=" + signingKey,
	}}
	a.args = append(a.args, flags...)
	a.config = &rest.Config{
		Host: "https://" + address, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: certPEM},
		QPS: -1, Timeout: testbed.Patience, Proxy: func(*http.Request) (*url.URL, error) { return nil, nil },
	}
	a.core, err = coreclient.NewForConfig(a.config)
	testbed.Must(t, err)
	return a
}

// launch starts the server, and does not wait for it.
func (a *apiServer) launch() {
	a.t.Helper()
	// "make e2e" runs the tests named TestGate… again with an older release.
	program := cmp.Or(os.Getenv("E2E_APISERVER"), "kube-apiserver")
	// The tools find its process by this name.
	link := filepath.Join(a.t.TempDir(), "kube-apiserver")
	testbed.Must(a.t, os.Symlink(tool(a.t, program), link))
	command := append([]string{link}, a.args...)
	if a.host != "" {
		command = append([]string{
			"unshare", "--user", "--map-root-user", "--uts", "sh", "-c", `hostname "$0" && exec "$@"`, a.host,
		}, command...)
	}
	a.Process = testbed.Start(a.t, command[0], command[1:], nil)
}

func (a *apiServer) start() {
	a.t.Helper()
	a.launch()
	a.Await("is ready", a.ready)
	a.Await("has its default namespace", func() error {
		_, err := a.core.Namespaces().Get(a.t.Context(), metav1.NamespaceDefault, metav1.GetOptions{})
		return err
	})
}

// restart empties every cache of the server.
func (a *apiServer) restart() {
	a.t.Helper()
	a.Kill()
	a.start()
}

func (a *apiServer) ready() error {
	body, err := a.core.RESTClient().Get().AbsPath("/readyz").DoRaw(a.t.Context())
	if err != nil {
		return fmt.Errorf("%w: %s", err, body)
	}
	return nil
}

// kubeconfig writes a file with which a client reaches the server as an administrator.
func (a *apiServer) kubeconfig() string {
	a.t.Helper()
	text, err := clientcmd.Write(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{
			"e2e": {Server: a.config.Host, CertificateAuthorityData: a.config.CAData},
		},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"e2e": {Token: a.config.BearerToken}},
		Contexts:       map[string]*clientcmdapi.Context{"e2e": {Cluster: "e2e", AuthInfo: "e2e"}},
		CurrentContext: "e2e",
	})
	testbed.Must(a.t, err)
	return testbed.WriteFile(a.t, "kubeconfig", text)
}

// secretValue is what createSecret stores under a name.
func secretValue(name string) string { return "plaintext-of-" + name }

// secretKey is where etcd holds a Secret of createSecret.
func secretKey(name string) string { return "/registry/secrets/default/" + name }

func (a *apiServer) createSecret(name string) error {
	_, err := a.core.Secrets(metav1.NamespaceDefault).Create(a.t.Context(), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: name}, StringData: map[string]string{"value": secretValue(name)},
	}, metav1.CreateOptions{})
	return err
}

// readSecrets checks that each Secret holds what createSecret stored.
func (a *apiServer) readSecrets(names ...string) error {
	for _, name := range names {
		secret, err := a.core.Secrets(metav1.NamespaceDefault).Get(a.t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("read Secret %s: %w", name, err)
		}
		if got := string(secret.Data["value"]); got != secretValue(name) {
			return fmt.Errorf("the Secret %s holds %q", name, got)
		}
	}
	return nil
}
