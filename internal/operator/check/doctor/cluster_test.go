package doctor

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// Sound files, in which DIR is the socket's directory on the host.
const (
	encryption = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- {resources: [events], providers: [{identity: {}}]}
- {resources: [secrets], providers: [{kms: {apiVersion: v2, name: g, endpoint: "unix:///kms/s"}}, {identity: {}}]}
`
	server = `kind: Pod
spec:
  hostNetwork: true
  containers:
  - name: kube-apiserver
    image: registry.example:5000/kube-apiserver:v1.34.3
    command: [kube-apiserver, --secure-port=6443, --encryption-provider-config=/enc/config.yaml]
    livenessProbe: {httpGet: {path: /livez}}
    readinessProbe: {httpGet: {path: /healthz}}
    securityContext: {}
    volumeMounts: [{name: kms, mountPath: /kms}, {name: enc, mountPath: /enc}]
  volumes: [{name: kms, hostPath: {path: DIR}}, {name: enc, hostPath: {path: /enc}}]
`
	plugin = `{name: kms-gateway, args: [--health-port=8083], livenessProbe: {httpGet: {path: /livez, port: 8083}}, ` +
		`volumeMounts: [{name: kms, mountPath: DIR}]}`
	nobody  = "securityContext: {}|securityContext: {runAsUser: 65534, runAsGroup: 65533}"
	shared  = "hostPath: {path: DIR}|emptyDir: {}"
	sidecar = "  containers:|  initContainers: [" + plugin + "]\n  containers:"
)

func TestClusterFaults(t *testing.T) {
	t.Parallel()
	const gateOn = "--secure-port=6443|--feature-gates, 'A=true,KMSv1=true'"
	for _, c := range []struct {
		// edits are pairs of old and new text, joined by |.
		name, edits, settings, gatewayPod, faults, word string
		readFirst, private, abstract                    bool
	}{
		{name: "sound", word: "ok socket-access"},
		{name: "no apiVersion", edits: "apiVersion: v2, |", faults: "fail api-version", word: "means v1"},
		{name: "no apiVersion, gate on", edits: "apiVersion: v2, ||" + gateOn, faults: "warn api-version"},
		{
			name:   "no apiVersion, old server",
			edits:  "apiVersion: v2, ||v1.34.3|v1.28.1",
			faults: "warn api-version, warn liveness",
			word:   "exclude=kms-provider-0",
		},
		{name: "old livez without KMS", edits: "v1.34.3|v1.27.1|/livez|'/livez?exclude=kms-providers'"},
		{name: "v2 too early", edits: "v1.34.3|v1.26.1", faults: "fail api-version, warn liveness"},
		{name: "v1", edits: "apiVersion: v2|apiVersion: v1", faults: "fail api-version", word: "KMSv1=true"},
		{name: "v1, gate on", edits: "apiVersion: v2|apiVersion: v1|" + gateOn},
		{
			name:   "v2 with a cache",
			edits:  "name: g|name: g, cachesize: 5",
			faults: "fail api-version",
			word:   "cachesize",
		},
		{name: "file's apiVersion", edits: "apiVersion: apiserver.config.k8s.io/v1|", faults: "fail encryption-config"},
		{name: "two slashes", edits: "unix:///|unix://", faults: "fail encryption-config", word: "three slashes"},
		{name: "no Secrets", edits: "[secrets]|[configmaps]", faults: "fail encryption-config", word: "Secrets"},
		{
			name:   "identity first",
			edits:  "[{kms|[{identity: {}}, {kms",
			faults: "fail provider-order",
			word:   "in the clear",
		},
		{name: "identity first on purpose", edits: "[{kms|[{identity: {}}, {kms", readFirst: true},
		{
			name:   "aescbc first",
			edits:  "[{kms|[{aescbc: {keys: [{name: a, secret: HIDDENHIDDENHIDDENHIDDENHIDDENHI}]}}, {kms",
			faults: "warn provider-order",
		},
		{name: "all encrypted", edits: "[secrets]|['*.*']"},
		{name: "all but Leases", edits: "[secrets]|['*.*']|[events]|[leases.coordination.k8s.io]"},
		{
			name:   "masked",
			edits:  "[events]|['*.*']",
			faults: "fail encryption-config, fail provider-order",
			word:   "masked",
		},
		{
			name: "v1 names under automatic reload",
			edits: "[{kms: {apiVersion: v2|[{kms: {apiVersion: v1, name: g, endpoint: 'unix:///kms/s'}}, " +
				"{kms: {apiVersion: v1|" + gateOn + ", --encryption-provider-config-automatic-reload",
			faults: "fail encryption-config",
			word:   "duplicate",
		},
		{
			name:  "sidecar by digest",
			edits: shared + "|" + strings.Replace(sidecar, "kms-gateway", "k, image: a/kms-gateway@sha256:1f", 1),
			word:  "ok liveness k ",
		},
		{
			name:  "sidecar beside the old plugin",
			edits: shared + "|" + sidecar + "\n  - {name: aws-encryption-provider}",
			word:  "ok liveness kms-gateway",
		},
		{name: "no flag", edits: "--encryption-provider-config|--other", faults: "fail encryption-flag"},
		{name: "file not mounted", edits: "mountPath: /enc|mountPath: /en", faults: "fail encryption-flag"},
		{
			name:   "socket not mounted",
			edits:  "mountPath: /kms|mountPath: /km",
			faults: "fail socket-mounted",
			word:   "mount the directory /kms",
		},
		{
			name:   "socket mounted alone",
			edits:  "mountPath: /kms|mountPath: /kms/s|path: DIR|path: DIR/s",
			faults: "fail socket-mounted",
			word:   "goes dead",
		},
		{name: "other host path", edits: "path: DIR|path: DIR/other", faults: "fail socket-served, warn socket-access"},
		{name: "emptyDir", edits: shared, faults: "fail socket-mounted"},
		{name: "sidecar", edits: shared + "|" + sidecar, word: "/s of the volume kms"},
		{
			name:  "Deployment",
			edits: "kind: Pod\nspec:|kind: Service\n---\nkind: Deployment\nspec:\n template:\n  spec:|\n  |\n    ",
			word:  "ok socket-served",
		},
		{name: "other user", edits: nobody, faults: "fail socket-access", word: `socketGroup: "65533"`},
		{name: "other user in the group", edits: nobody, settings: `socketGroup: "65533", socketMode: "0660",`},
		{
			name:     "closed directory",
			edits:    nobody,
			settings: `socketMode: "0666",`,
			private:  true,
			faults:   "fail socket-access",
			word:     "cannot enter",
		},
		{
			name:     "root is not allowed",
			settings: "allowedUids: [7],",
			faults:   "fail socket-access",
			word:     "add 0 to allowedUids",
		},
		{
			name:       "root without capabilities",
			edits:      "securityContext: {}|securityContext: {capabilities: {drop: [ALL]}}",
			gatewayPod: "securityContext: {runAsUser: 7, runAsGroup: 7},",
			faults:     "fail socket-access",
			word:       "owner 7:7",
		},
		{name: "same user", edits: nobody, gatewayPod: "securityContext: {runAsUser: 65534},"},
		{
			name:       "gateway's pod lacks the mount",
			edits:      "mountPath: DIR|mountPath: /elsewhere",
			gatewayPod: " ",
			faults:     "fail socket-mounted, warn directory, warn socket-access",
		},
		{name: "abstract", abstract: true},
		{
			name:     "abstract, other user",
			abstract: true,
			edits:    nobody,
			faults:   "fail socket-access",
			word:     "allowedUids",
		},
		{name: "abstract, own network", abstract: true, edits: "hostNetwork: true|", faults: "fail socket-mounted"},
		{
			name:   "server's liveness",
			edits:  "path: /livez|path: '/healthz?verbose'",
			faults: "fail liveness",
			word:   "restart the API server",
		},
		{name: "server's liveness without KMS", edits: "path: /livez|path: '/healthz?exclude=kms-providers'"},
		{
			name:       "both livenesses",
			edits:      "path: /livez|path: /healthz",
			gatewayPod: " ",
			faults:     "fail liveness, fail liveness",
			word:       "restart the plugin",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			dir := filepath.Dir(testbed.SocketPath(t))
			socket, endpoint := dir+"/s", "/kms/s"
			if c.abstract {
				socket, endpoint = "@"+socket, "/@"+socket
			}
			if !c.private {
				testbed.Must(t, os.Chmod(dir, 0o755)) //nolint:gosec // As the gateway makes it.
			}
			file := func(text string) string {
				text = strings.NewReplacer(strings.Split(cmp.Or(c.edits, "|"), "|")...).Replace(text)
				return testbed.WriteFile(t, "file.yaml",
					[]byte(strings.NewReplacer("DIR", dir, "unix:///kms/s", "unix://"+endpoint).Replace(text)))
			}
			o := Options{EncryptionConfig: file(encryption), APIServerManifest: file(server), ReadFirst: c.readFirst}
			if c.gatewayPod != "" {
				o.GatewayManifest = file("spec: {" + c.gatewayPod + " containers: [" + plugin +
					"], volumes: [{name: kms, hostPath: {path: DIR}}]}")
			}
			all := examine(t, o, configFlag(t, socket, c.settings, localKey(t)))
			wantFaults(t, all, c.faults, c.word)
			if strings.Contains(fmt.Sprint(all), "HIDDEN") {
				t.Error("a key is shown")
			}
		})
	}
}

func TestANameThatCoversNothingFailsDoctorAndManifests(t *testing.T) {
	t.Parallel()
	file := func(names string) string {
		return testbed.WriteFile(t, "e.yaml", []byte(strings.Replace(encryption, "[secrets]", names, 1)))
	}
	wrong := file("[secrets, configmap, deployments]")
	words := []string{`right name is "configmaps"`, `right name is "deployments.apps"`, "identity"}
	wantFaults(t, examine(t, Options{EncryptionConfig: wrong}), "fail resource-name, fail resource-name",
		append(words, "ok provider-order secrets written")...)
	wantFaults(t, examine(t, Options{EncryptionConfig: file("[secrets, widgets.example.com, '*.apps']")}), "")
	_, err := install.Generate("agent", plan.Options{Image: "example/gateway:1", EncryptionConfigFile: wrong})
	testbed.Must(t, testbed.Mentions(fmt.Sprint(err), words...))
}

func TestProbesThatTheGatewayNeverAnswers(t *testing.T) {
	t.Parallel()
	const local = "httpGet: {path: /livez, port: 8083, host: 127.0.0.1"
	for _, c := range []struct {
		address, probe, word string
		ownNetwork           bool
	}{
		{address: "127.0.0.1:8083", probe: local + "}"},
		{address: "localhost:8083", probe: local + "}"},
		{address: "0.0.0.0:8083", probe: local + "}"},
		{address: "8083", probe: "httpGet: {path: 'livez?a', port: health}", ownNetwork: true},
		{address: ":8083", probe: "tcpSocket: {port: 8083}"},
		{address: ":8083", probe: "httpGet: {path: /live, port: 8083}", word: "404"},
		{address: ":8083", probe: "httpGet: {path: /livez/, port: 8083}", word: "404"},
		{address: ":8083", probe: "httpGet: {path: /livez, port: other}", word: "port other"},
		{address: ":8083", probe: "tcpSocket: {port: 8080}", word: "port 8080"},
		{address: ":8083", probe: "grpc: {port: 8083}", word: "plain HTTP"},
		{address: ":8083", probe: local + ", scheme: HTTPS}", word: "plain HTTP"},
		{address: ":8083", probe: local + "}", ownNetwork: true, word: "does not share"},
		{address: "", probe: local + "}", word: `address is ""`},
		{address: "[::1]:8083", probe: local + "}", word: "at 127.0.0.1"},
		{address: "127.0.0.1:8083", probe: "httpGet: {path: /livez, port: 8083}", word: "names no host"},
	} {
		for _, kind := range []string{"livenessProbe", "startupProbe"} {
			pod := testbed.WriteFile(t, "pod.yaml", fmt.Appendf(nil, `spec: {hostNetwork: %t, `+
				`containers: [{name: kms-gateway, args: [%q], `+
				`ports: [{name: health, containerPort: 8083}], %s: {%s}}]}`,
				!c.ownNetwork, "--health-port="+c.address, kind, c.probe))
			faults := "fail liveness"
			if c.word == "" {
				faults = ""
			}
			wantFaults(t, examine(t, Options{GatewayManifest: pod}), faults, kind, c.word)
		}
	}

	pod := Options{GatewayManifest: testbed.WriteFile(t, "pod.yaml",
		[]byte("spec: {containers: [{name: kms-gateway, args: [--config=/c], livenessProbe: {"+local+"}}}]}"))}
	wantFaults(t, examine(t, pod), "warn liveness", "not checked")
	wantFaults(t, only(examine(t, pod, configFlag(t, testbed.SocketPath(t), "", localKey(t))), liveness),
		"fail liveness", `address is ""`)
}

func TestTakenPortsAndSockets(t *testing.T) {
	t.Parallel()
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "OK") }))
	defer other.Close()
	socket, free := testbed.SocketPath(t), testbed.FreeAddress(t)
	flag, taken := configFlag(t, socket, "", localKey(t)), "--health-port="+other.Listener.Addr().String()
	wantFaults(t, examine(t, Options{}, flag, "--health-port="+free), "", "ok port "+free+" is free")
	wantFaults(t, examine(t, Options{}, flag, taken), "fail port", "another process")

	_, port, _ := net.SplitHostPort(free)
	clash := testbed.WriteFile(t, "pod.yaml", []byte(strings.Replace(server, "6443", port, 1)))
	wantFaults(t, examine(t, Options{APIServerManifest: clash}, flag, "--health-port="+free),
		"fail port, warn encryption-config", "kube-apiserver listens")

	oldPlugin := httptest.NewUnstartedServer(http.NotFoundHandler())
	testbed.Must(t, oldPlugin.Listener.Close())
	var err error
	oldPlugin.Listener, err = net.Listen("unix", socket)
	testbed.Must(t, err)
	oldPlugin.Start()
	wantFaults(t, examine(t, Options{}, flag, taken), "warn port, warn socket", "another plugin")
	oldPlugin.Close()

	testbed.Must(t, os.WriteFile(socket, nil, 0o600))
	wantFaults(t, examine(t, Options{}, flag), "fail socket", "not a socket")
}

func TestKopsSpecOfTheOldGuide(t *testing.T) {
	t.Parallel()
	const testdata = "../../install/kops/testdata/"
	data, err := os.ReadFile(testdata + "cluster.yaml")
	testbed.Must(t, err)
	spec := func(edits ...string) string {
		return testbed.WriteFile(t, "cluster.yaml", []byte(strings.NewReplacer(edits...).Replace(string(data))))
	}
	o := Options{
		EncryptionConfig: testdata + "encryption.yaml",
		Cluster:          spec("  env:", "  livenessProbe: {httpGet: {path: /healthz, port: 8083}}\n          env:"),
	}
	wantFaults(t, examine(t, o),
		"fail api-version, fail kops-roles, fail liveness, fail socket-mounted, warn kops-mount",
		"roles: [Master]", "move it to /srv/kubernetes/kube-apiserver/kmsplugin/socket.sock")
	bare := spec("hostNetwork: true", "", "encryptionConfig: true", "", "roles: [Master]", "")
	wantFaults(t, examine(t, Options{Cluster: bare}),
		"fail kops-encryption, fail kops-network, fail socket-mounted, warn encryption-config, warn kops-mount, "+
			"warn kops-roles")
	wantFaults(t, examine(t, Options{Cluster: spec("--debug", "--novel")}),
		"fail kops-roles, warn kops-plugin", "--novel")
	wantFaults(t, examine(t, Options{Cluster: spec("aws-encryption-provider", "other")}), "fail kops-plugin")

	// The cure that doctor names leaves no fault.
	out, err := install.Generate("kops", plan.Options{
		Image:                "example/gateway:1",
		ClusterFile:          o.Cluster,
		EncryptionConfigFile: o.EncryptionConfig,
	})
	testbed.Must(t, err)
	dir := t.TempDir()
	testbed.Must(t, install.Write(dir, out))
	wantFaults(t,
		examine(t, Options{Cluster: dir + "/cluster.yaml", EncryptionConfig: dir + "/encryption-config-2-write.yaml"}),
		"", "ok kops-roles", "ok socket-mounted", "ok socket-served", "ok liveness")
}

func TestBadInputIsExplainedAndNotQuoted(t *testing.T) {
	t.Parallel()
	junk := testbed.WriteFile(t, "junk", []byte("spec: HIDDEN"))
	huge := testbed.WriteFile(t, "huge", make([]byte, 4<<20+1))
	foreign := testbed.WriteFile(t, "foreign", []byte("kind: Service"))
	for want, o := range map[string]Options{
		"nothing to check":               {},
		"--timeout":                      {Cluster: junk, Timeout: -1},
		"not an EncryptionConfiguration": {EncryptionConfig: junk},
		"not a Pod":                      {APIServerManifest: junk},
		"named kube-apiserver":           {APIServerManifest: foreign},
		"named kms-gateway":              {GatewayManifest: foreign},
		"larger than 4 MiB":              {GatewayManifest: huge},
		"4 MiB, the limit":               {Cluster: huge},
		"larger than 1 MiB":              {EncryptionConfig: huge},
		"no Cluster":                     {Cluster: foreign},
		"no such file":                   {APIServerManifest: junk + "2"},
	} {
		_, err := try(t, o)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "HIDDEN") {
			t.Errorf("want an error with %q, got %v", want, err)
		}
	}
}
