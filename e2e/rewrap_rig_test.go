//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	stored "k8s.io/apiserver/pkg/storage/value/encrypt/envelope/kmsv2/v2"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// rewrapRig is one control plane whose keyring has two AWS keys.
type rewrapRig struct {
	aws     *fakeaws.Server
	standby fakeaws.Key
	ring    testbed.Keyring
	socket  string
	node    *testbed.Node
	etcd    *etcd
	api     *apiServer
	// encryption is the path of the API server's EncryptionConfiguration.
	encryption string
}

func startRewrapRig(t *testing.T, version, resources string, flags ...string) *rewrapRig {
	t.Helper()
	r := prepareRewrapRig(t)
	r.node.Restart(r.ring)
	r.node.AwaitSlots(2)
	r.serve(t, version, resources, flags...)
	return r
}

// prepareRewrapRig starts neither the gateway nor the API server.
func prepareRewrapRig(t *testing.T) *rewrapRig {
	t.Helper()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	r := &rewrapRig{
		aws:     aws,
		standby: aws.CreateKey(fakeaws.KeySpec{}),
		socket:  testbed.SocketPath(t),
		etcd:    startEtcd(t),
	}
	r.ring = testbed.Keyring{ProbeInterval: "500ms", Backends: []testbed.Backend{
		{Name: "primary", AWS: testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}},
		{Name: "standby", AWS: testbed.AWSBackend{Key: r.standby.ARN}},
	}}
	r.node = testbed.NewNode(t, r.socket, aws.Env())
	return r
}

func (r *rewrapRig) serve(t *testing.T, version, resources string, flags ...string) {
	t.Helper()
	config, err := os.ReadFile(testbed.EncryptionConfig(t, version, r.socket))
	testbed.Must(t, err)
	config = []byte(strings.Replace(string(config), "[secrets]", "["+resources+"]", 1))
	r.encryption = testbed.WriteFile(t, "encryption.yaml", config)
	r.api = startAPIServer(t, r.etcd, r.encryption, flags...)
}

// rotate gives the gateway a new key_id, and returns it.
func (r *rewrapRig) rotate(t *testing.T) string {
	t.Helper()
	old := r.node.AwaitSlots(2)
	r.ring.Generation++
	testbed.Must(t, r.node.Reload(r.node.Config(r.ring)))
	r.node.Await("has a new key_id", r.node.KeyID(isNot(old)))
	return r.node.AwaitSlots(2)
}

// post creates an object from YAML.
func (r *rewrapRig) post(t *testing.T, collection, object string) error {
	return r.api.core.RESTClient().Post().AbsPath(collection).SetHeader("Content-Type", "application/yaml").
		Body([]byte(object)).Do(t.Context()).Error()
}

// fill makes a namespace with the Secrets s0, s1 and so on.
func (r *rewrapRig) fill(t *testing.T, namespace string, secrets int) {
	t.Helper()
	testbed.Must(t, r.post(t, "/api/v1/namespaces", "{metadata: {name: "+namespace+"}}"))
	for i := range secrets {
		testbed.Must(t, r.post(t, "/api/v1/namespaces/"+namespace+"/secrets",
			fmt.Sprintf("{metadata: {name: s%d}, immutable: %t, stringData: {value: %s}}",
				i, i%2 == 1, secretValue(namespace))))
	}
}

// content returns all that the API shows of a collection, bar resourceVersions.
func (r *rewrapRig) content(t *testing.T, collection string) string {
	t.Helper()
	body, err := r.api.core.RESTClient().Get().AbsPath(collection).
		SetHeader("Accept", "application/json").DoRaw(t.Context())
	testbed.Must(t, err)
	var list unstructured.UnstructuredList
	testbed.Must(t, list.UnmarshalJSON(body))
	for i := range list.Items {
		list.Items[i].SetResourceVersion("")
	}
	body, err = json.Marshal(list.Items)
	testbed.Must(t, err)
	return string(body)
}

// wantKeyID checks the key_id under which etcd holds Secrets.
func (r *rewrapRig) wantKeyID(t *testing.T, keyID, namespace string, secrets ...int) {
	t.Helper()
	for _, i := range secrets {
		var object stored.EncryptedObject
		raw := r.etcd.get(fmt.Sprintf("/registry/secrets/%s/s%d", namespace, i))
		testbed.Must(t, proto.Unmarshal(raw[len(testbed.StoredPrefix("v2")):], &object))
		if object.GetKeyID() != keyID {
			t.Errorf("%s/s%d is under %s, want %s", namespace, i, object.GetKeyID(), keyID)
		}
	}
}

// rewrapRun is a rewrap that reaches the API server through a proxy.
type rewrapRun struct {
	*testbed.Process
	t *testing.T
	// paused gets a value when the run sends the write that it was to pause at. Closing resume lets that through.
	paused, resume chan struct{}
	drop           bool
}

// rewrapProxy keeps one address over several runs, as resuming needs.
type rewrapProxy struct {
	rig        *rewrapRig
	kubeconfig string
	mu         sync.Mutex
	run        *rewrapRun
	writesLeft int
	// metrics, if set, is served in place of the API server's.
	metrics atomic.Pointer[[]byte]
}

func (r *rewrapRig) proxy(t *testing.T) *rewrapProxy {
	t.Helper()
	target, err := url.Parse(r.api.config.Host)
	testbed.Must(t, err)
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.Transport, err = rest.TransportFor(r.api.config)
	testbed.Must(t, err)
	p := &rewrapProxy{rig: r}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if metrics := p.metrics.Load(); metrics != nil && req.URL.Path == "/metrics" {
			w.Header().Set("Content-Type", "text/plain")
			_, _ = w.Write(*metrics)
			return
		}
		if run := p.pausing(req); run != nil {
			close(run.paused)
			select {
			case <-run.resume:
			case <-t.Context().Done():
				return
			}
			if run.drop {
				return
			}
		}
		testbed.Buffered(forward).ServeHTTP(w, req)
	}))
	t.Cleanup(server.Close)
	p.kubeconfig = testbed.WriteFile(t, "kubeconfig", fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], "+
			"clusters: [{name: c, cluster: {server: %q}}]}",
		server.URL))
	return p
}

func (p *rewrapProxy) pausing(req *http.Request) *rewrapRun {
	p.mu.Lock()
	defer p.mu.Unlock()
	if req.Method == http.MethodPatch && !req.URL.Query().Has("dryRun") {
		p.writesLeft--
		if p.writesLeft == 0 {
			return p.run
		}
	}
	return nil
}

// start returns once the run is about to make its write number pauseAt, from 1. With 0 it never pauses.
func (p *rewrapProxy) start(t *testing.T, pauseAt int, args ...string) *rewrapRun {
	t.Helper()
	run := &rewrapRun{t: t, paused: make(chan struct{}), resume: make(chan struct{})}
	p.mu.Lock()
	p.run, p.writesLeft = run, pauseAt
	p.mu.Unlock()
	run.Process = testbed.Start(t, testbed.Binary(t, "kms-gatewayctl"),
		append([]string{
			"rewrap", "--output=json", "--kubeconfig=" + p.kubeconfig, "--encryption-config=" + p.rig.encryption,
			"--workers=1",
		}, args...), nil)
	if pauseAt > 0 {
		run.Await("reaches its write", func() error {
			select {
			case <-run.paused:
				return nil
			default:
				return fmt.Errorf("write %d is not sent", pauseAt)
			}
		})
	}
	return run
}

// crash kills a paused run, whose write never arrives.
func (r *rewrapRun) crash() {
	r.Kill()
	r.drop = true
	close(r.resume)
}

// finish lets the run go on, and checks its status, its counts over all resources, and words in its output.
func (r *rewrapRun) finish(status int, want rewrap.Count, words ...string) {
	r.t.Helper()
	close(r.resume)
	wantRewrap(r.t, r.Process, status, want, words...)
}

func wantRewrap(t *testing.T, p *testbed.Process, status int, want rewrap.Count, words ...string) {
	t.Helper()
	if got := finishRewrap(t, p, status, words...); got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

// finishRewrap checks a run's status and words in its output, and returns its counts over all resources.
func finishRewrap(t *testing.T, p *testbed.Process, status int, words ...string) rewrap.Count {
	t.Helper()
	p.WantExit(status)
	var report rewrap.Report
	testbed.Must(t, json.Unmarshal([]byte(p.Stdout()), &report))
	var got rewrap.Count
	for _, c := range report.Resources {
		got = rewrap.Count{
			Written:   got.Written + c.Written,
			Unchanged: got.Unchanged + c.Unchanged,
			Deleted:   got.Deleted + c.Deleted,
			Failed:    got.Failed + c.Failed,
		}
	}
	if report.Done != (status == 0) {
		t.Fatalf("done is %t", report.Done)
	}
	testbed.Must(t, testbed.Mentions(p.Output(), words...))
	// The second is the first in base64.
	if strings.Contains(p.Output(), secretValue("")) || strings.Contains(p.Output(), "cGxhaW50ZXh0LW9m") {
		t.Error("a Secret's value was printed")
	}
	return got
}

func wantSameContent(t *testing.T, before, after string) {
	t.Helper()
	if before != after {
		t.Errorf("the objects changed from\n%s\nto\n%s", before, after)
	}
}
