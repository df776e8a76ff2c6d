//go:build e2e

package e2e_test

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// member is a control-plane node: a gateway, an API server and an agent. Paths in the
// config file are relative, so every member has the same file in a folder of its own.
type member struct {
	fleet *fleet
	// name is also that of its AWS role and its Vault policy.
	name, dir string
	gateway   *testbed.Gateway
	api       *apiServer
	agent     *testbed.Process
	// encryption is the path of its EncryptionConfiguration.
	encryption string

	// mu is held during each round of traffic.
	mu        sync.Mutex
	inService bool
}

const socketName = "kms.sock"

// join starts a member that has no state, no agent and no traffic.
func (f *fleet) join(name string) *member {
	f.t.Helper()
	m := f.prepare(name)
	m.api.start()
	return m
}

// prepare is join, but leaves the API server to be started.
func (f *fleet) prepare(name string) *member {
	f.t.Helper()
	m := &member{fleet: f, name: name, dir: f.folderFor(name)}
	m.install()
	m.startGateway()
	m.encryption = filepath.Join(m.dir, "encryption.yaml")
	m.setProviders(f.kmsProvider(m), staticProvider())
	m.api = prepareAPIServer(f.t, append([]string{
		"--etcd-servers=" + f.etcd.url(), "--encryption-provider-config=" + m.encryption,
		"--feature-gates=KMSv1=true", "--watch-cache-sizes=secrets#0",
	}, f.serverFlags...))
	m.api.t, m.api.host = f.t, name
	f.members = append(f.members, m)
	return m
}

func (m *member) socket() string { return filepath.Join(m.dir, socketName) }

// install gives the member the fleet's present config file, and sends no signal.
func (m *member) install() {
	replaceFile(m.fleet.t, configIn(m.dir), m.fleet.config)
}

// roll installs the file on each member in turn, once the one before has taken it.
func (f *fleet) roll(order ...*member) {
	f.t.Helper()
	for _, m := range order {
		m.install()
		f.await(m.name+" takes the file", func() error {
			return wantEqual("its config", m.status().ConfigHash, f.configHash)
		})
	}
}

func (m *member) startGateway() {
	t := m.fleet.t
	t.Helper()
	m.gateway = testbed.StartHealthy(t, testbed.Options{
		Socket: m.socket(), NoListen: true, Env: m.fleet.envOf(m.name), Args: []string{"--config=" + configIn(m.dir)},
	})
}

func (m *member) startAgent() { m.startAgentWith("--encryption-config=" + m.encryption) }

func (m *member) startAgentWith(flags ...string) {
	m.agent = m.fleet.startCtl(append([]string{
		"agent", "--socket=" + m.socket(), "--node-name=" + m.api.host, "--interval=2s",
		"--kubeconfig=" + m.api.kubeconfig(),
	}, flags...)...)
}

// shutDown takes the member out of service, and ends its API server and its gateway.
func (m *member) shutDown() {
	m.setInService(false)
	m.api.Kill()
	m.gateway.Kill()
}

// boot undoes shutDown. Every cache is empty.
func (m *member) boot() {
	m.fleet.t.Helper()
	m.startGateway()
	m.api.start()
	m.setInService(true)
}

func (m *member) loseState() {
	testbed.Must(m.fleet.t, os.RemoveAll(filepath.Join(m.dir, stateName)))
}

// setInService does what a load balancer would, and lets a request in flight finish.
func (m *member) setInService(in bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.inService = in
}

func (m *member) status() admin.Status {
	t := m.fleet.t
	t.Helper()
	status, err := admin.GetStatus(t.Context(), m.socket())
	testbed.Must(t, err)
	return status
}

// setProviders takes effect when the API server next starts.
func (m *member) setProviders(first, second string) {
	replaceFile(m.fleet.t, m.encryption, fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [%s], providers: [%s, %s]}]
`, m.fleet.resources, first, second))
}

// kmsProvider leads to a member's gateway. Under KMS v1 it caches nothing.
func (f *fleet) kmsProvider(m *member) string {
	cache := ""
	if f.version == "v1" {
		cache = ", cachesize: -1"
	}
	return fmt.Sprintf("{kms: {apiVersion: %s, name: %s, endpoint: %q, timeout: 20s%s}}",
		f.version, testbed.ProviderName, "unix://"+m.socket(), cache)
}

func staticProvider() string {
	return fmt.Sprintf("{aescbc: {keys: [{name: static, secret: %q}]}}",
		base64.StdEncoding.EncodeToString(make([]byte, 32)))
}
