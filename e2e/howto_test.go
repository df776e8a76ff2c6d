//go:build e2e

package e2e_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// operated is a cluster that a test changes as a how-to page says, with
// kms-gatewayctl.
type operated struct {
	*services
	t     *testing.T
	etcd  *etcd
	nodes []*controlPlane
	names []string
}

// startOperated starts the gateways. addAPIServers completes the cluster.
func startOperated(t *testing.T, s *services, nodes int, k testbed.Keyring) *operated {
	c := &operated{services: s, t: t, etcd: startEtcd(t)}
	for range nodes {
		n := testbed.StartNode(t, s.aws.Env(), k)
		c.nodes = append(c.nodes, &controlPlane{socket: n.Socket, gateway: n})
	}
	return c
}

// addAPIServers stores a few Secrets through each.
func (c *operated) addAPIServers(encryptionConfig func(socket string) string) {
	for i, p := range c.nodes {
		p.api = startAPIServer(c.t, c.etcd, encryptionConfig(p.socket))
		for j := range 3 {
			name := fmt.Sprintf("node-%d-%d", i, j)
			testbed.Must(c.t, p.api.createSecret(name))
			c.names = append(c.names, name)
		}
	}
}

func (c *operated) v2(socket string) string { return testbed.EncryptionConfig(c.t, "v2", socket) }

func (c *operated) ctl(want int, args ...string) {
	c.t.Helper()
	runCtl(c.t, c.aws.Env(), want, args...)
}

// doctor asks whether a node's config and an EncryptionConfiguration read what etcd holds.
func (c *operated) doctor(want int, p *controlPlane, encryptionConfig string) {
	c.t.Helper()
	c.ctl(want, "doctor", "--config", p.gateway.ConfigFile(), "--health-port=", "--endpoints", c.etcd.url(),
		"--encryption-config", encryptionConfig, "--read-first")
}

func (c *operated) readAll() error {
	for i, p := range c.nodes {
		if err := p.api.readSecrets(c.names...); err != nil {
			return fmt.Errorf("node %d: %w", i, err)
		}
	}
	return nil
}

// reload puts a keyring on one node after another.
func (c *operated) reload(k testbed.Keyring) {
	c.t.Helper()
	for _, p := range c.nodes {
		testbed.Must(c.t, os.WriteFile(p.gateway.ConfigFile(), p.gateway.Config(k), 0o600))
		c.doctor(0, p, c.v2(p.socket))
		c.ctl(0, "reload", "--socket", p.socket)
		c.ctl(0, "status", "--socket", p.socket)
	}
}

// awaitAPIServers stands for the pages' wait of a minute. It ends once every
// API server writes under the one key_id of the gateways.
func (c *operated) awaitAPIServers() {
	c.t.Helper()
	keyID := c.nodes[0].gateway.AwaitSlots(1)
	for _, p := range c.nodes {
		p.api.Await("writes under "+keyID, func() error {
			// A health check makes it ask for Status sooner.
			testbed.Must(c.t, p.api.ready())
			testbed.Must(c.t, p.api.createSecret("marker"))
			stored := c.etcd.get(secretKey("marker"))
			testbed.Must(c.t,
				p.api.core.Secrets(metav1.NamespaceDefault).Delete(c.t.Context(), "marker", metav1.DeleteOptions{}))
			if !bytes.Contains(stored, []byte(keyID)) {
				time.Sleep(time.Second)
				return fmt.Errorf("it wrote %q", stored)
			}
			return nil
		})
	}
}

func (c *operated) rewrap() {
	c.t.Helper()
	runCtl(c.t, onNodeOf(c.t, c.nodes[0].api), 0, "rewrap")
}

// retire follows a change of keys to its end: old goes, and only next is left.
func (c *operated) retire(old, next testbed.Backend, backup string) {
	t := c.t
	t.Helper()
	k := testbed.Ring(next, old.Retire())
	stop := testbed.Traffic(t, 1, 100*time.Millisecond, c.readAll)
	c.awaitAPIServers()
	audit := []string{"audit", "--config", c.nodes[0].gateway.ConfigFile(), "--without-key", old.AWS.Key}
	c.ctl(1, append(audit, "--endpoints", c.etcd.url())...)
	c.rewrap()
	c.ctl(0, append(audit, "--endpoints", c.etcd.url())...)
	c.ctl(0, append(audit, "--snapshot", c.etcd.snapshot())...)
	c.ctl(1, append(audit, "--snapshot", c.etcd.snapshot(), "--snapshot", backup)...)
	c.reload(k)
	stop()

	c.aws.SetKeyState(fakeaws.Key{ARN: old.AWS.Key}, fakeaws.Disabled)
	for _, p := range c.nodes {
		p.gateway.Restart(k)
		p.api.restart()
	}
	testbed.Must(t, c.readAll())
	c.reload(testbed.Ring(next))
}

func TestHowToRotateAKeyAcrossThreeAPIServers(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	old := s.primary.Named("old")
	next := testbed.Backend{Name: "new", AWS: testbed.AWSBackend{Key: s.aws.CreateKey(fakeaws.KeySpec{}).ARN}}
	c := startOperated(t, s, 3, testbed.Ring(old))
	c.addAPIServers(c.v2)
	backup := c.etcd.snapshot()

	stop := testbed.Traffic(t, 1, 100*time.Millisecond, c.readAll)
	c.reload(testbed.Ring(old, next.ReadOnly()))
	c.reload(testbed.Ring(next, old.ReadOnly()))
	stop()
	c.retire(old, next, backup)
}

func TestHowToMoveFromAWSToVault(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	c := startOperated(t, s, 1, testbed.Keyring{Format: "direct", Backends: []testbed.Backend{s.primary}})
	c.addAPIServers(c.v2)
	backup := c.etcd.snapshot()

	c.reload(testbed.Keyring{Format: "direct", Backends: []testbed.Backend{s.primary, s.standby.ReadOnly()}})
	c.reload(testbed.Ring(s.standby, s.primary.ReadOnly()))
	c.retire(s.primary, s.standby, backup)
}

// encryptionOfSecrets returns an EncryptionConfiguration with providers in flow style.
func encryptionOfSecrets(providers ...string) []byte {
	return []byte("apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\n" +
		"resources: [{resources: [secrets], providers: [" + strings.Join(providers, ", ") + "]}]")
}

func TestHowToMoveToKMSv2(t *testing.T) {
	t.Parallel()
	for from, provider := range map[string]string{
		// An omitted apiVersion means v1.
		"kms:v1": `{kms: {name: old, endpoint: "unix://SOCKET"}}`,
		"aescbc": `{aescbc: {keys: [{name: old, secret: c2VjcmV0IGlzIHNlY3VyZSwgb3IgaXMgaXQ/Pz8/Pz8=}]}}`,
	} {
		t.Run(strings.ReplaceAll(from, ":", "_"), func(t *testing.T) {
			t.Parallel()
			s := startServices(t)
			c := startOperated(t, s, 1, s.ring())
			p, present := c.nodes[0], testbed.WriteFile(t, "encryption.yaml", nil)
			only := func(provider string) []byte {
				return encryptionOfSecrets(strings.ReplaceAll(provider, "SOCKET", p.socket))
			}
			restartWith := func(text []byte) {
				testbed.Must(t, os.WriteFile(present, text, 0o600))
				c.doctor(0, p, present)
				p.api.restart()
				testbed.Must(t, c.readAll())
			}
			wantStored := func(prefix string) {
				t.Helper()
				for _, name := range c.names {
					if raw := c.etcd.get(secretKey(name)); !bytes.HasPrefix(raw, []byte(prefix)) {
						t.Fatalf("etcd holds %.40q for %s, want %s", raw, name, prefix)
					}
				}
			}
			testbed.Must(t, os.WriteFile(present, only(provider), 0o600))
			c.addAPIServers(func(string) string { return present })
			wantStored("k8s:enc:" + from)

			last := only(`{kms: {apiVersion: v2, name: kms-gateway, endpoint: "unix://SOCKET"}}`)
			c.doctor(1, p, testbed.WriteFile(t, "too-soon.yaml", last))
			dir := t.TempDir()
			c.ctl(0, "manifests", "systemd", "--config", p.gateway.ConfigFile(), "--encryption-config", present,
				"--out", dir)
			for _, step := range []string{"encryption-config-1-read.yaml", "encryption-config-2-write.yaml"} {
				text, err := os.ReadFile(filepath.Join(dir, step))
				testbed.Must(t, err)
				restartWith(text)
			}
			c.rewrap()
			wantStored("k8s:enc:kms:v2:kms-gateway:")
			c.ctl(0, "audit", "--endpoints", c.etcd.url(), "--config", p.gateway.ConfigFile())
			restartWith(last)
		})
	}
}
