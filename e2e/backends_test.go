//go:build e2e

package e2e_test

import (
	"bytes"
	"slices"
	"testing"

	kmsv2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeazure"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakegcp"
	"github.com/kmsgateway/kms-gateway/internal/testing/softhsm"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// vendor is a backend whose service a test controls.
type vendor struct {
	backend testbed.Backend
	env     []string
	rotate  func()
	// refuse makes the service refuse the key, which doctor calls check.
	refuse func()
	check  string
	// old, if set, is oldKey as the vendor's usual plugin stores it.
	old backends.Stored
}

const oldKey = "a data key of thirty-two bytes.."

func gcpVendor(t *testing.T) vendor {
	fake := fakegcp.New()
	t.Cleanup(fake.Close)
	key := fake.CreateKey()
	ciphertext, version := fake.Encrypt(key, []byte(oldKey))
	return vendor{
		backend: testbed.Backend{Name: "gcp", Legacy: true, GCP: testbed.GCPBackend{Key: key, Endpoint: fake.URL()}},
		env:     fake.Env(),
		rotate:  func() { fake.Rotate(key) },
		refuse:  func() { fake.Deny(fakegcp.NodeAccount) },
		check:   "permission",
		old:     backends.Stored{Ciphertext: ciphertext, KeyID: version},
	}
}

func azureVendor(t *testing.T) vendor {
	fake := fakeazure.Start(t)
	version, cfg := fake.Rotate("k8s"), fake.Config("k8s")
	section := testbed.AzureBackend{
		Key:            cfg.Key,
		Endpoint:       cfg.Endpoint,
		AuthorityHost:  cfg.AuthorityHost,
		CAFile:         cfg.CAFile,
		LegacyVersions: []string{version},
	}
	login := &section.ClientSecret
	login.TenantID = cfg.ClientSecret.TenantID
	login.ClientID = cfg.ClientSecret.ClientID
	login.SecretFile = cfg.ClientSecret.SecretFile
	return vendor{
		backend: testbed.Backend{Name: "azure", Legacy: true, Azure: section},
		rotate:  func() { fake.Rotate("k8s") },
		refuse:  func() { fake.Deny("wrapKey", "unwrapKey") },
		check:   "permission",
		old:     fake.Legacy("k8s", version, false, []byte(oldKey)),
	}
}

func hsmVendor(t *testing.T) vendor {
	token := softhsm.New(t)
	return vendor{
		backend: testbed.Backend{
			Name: "hsm",
			PKCS11: testbed.PKCS11Backend{
				ModuleFile: token.Module,
				Token:      softhsm.Label,
				Key:        softhsm.Key,
				PINFile:    token.PINFile,
			},
		},
		env: token.Env(), rotate: token.Rotate, refuse: func() { token.RemoveKey(softhsm.Key) }, check: "key-state",
	}
}

// pluginVendor is a gateway as a plugin.
func pluginVendor(t *testing.T) vendor {
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	key := aws.CreateKey(fakeaws.KeySpec{})
	inner := testbed.StartNode(t, aws.Env(), testbed.Keyring{ProbeInterval: "200ms", Backends: []testbed.Backend{
		{Name: "aws", OnAccessDenied: "wait", AWS: testbed.AWSBackend{Key: key.ARN}},
	}})
	return vendor{
		backend: testbed.Backend{Name: "plugin", Plugin: testbed.PluginBackend{Key: "inner", Socket: inner.Socket}},
		rotate:  func() { aws.Rotate(key) },
		refuse:  func() { aws.SetKeyState(key, fakeaws.Disabled) },
		check:   "key-state",
	}
}

func TestEachVendorThroughTheDaemonAndDoctor(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) vendor{
		"gcp":    gcpVendor,
		"azure":  azureVendor,
		"pkcs11": hsmVendor,
		"plugin": pluginVendor,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := start(t)
			v.backend.OnAccessDenied = "wait"
			ring := testbed.Keyring{ProbeInterval: "200ms", Backends: []testbed.Backend{v.backend}}
			n := testbed.StartNode(t, v.env, ring)
			first, before := n.AwaitSlots(1), n.Seal()
			doctor := []string{"doctor", "--config", n.ConfigFile(), "--health-port="}
			runCtl(t, v.env, 0, doctor...)

			v.rotate()
			n.Await("follows the rotation", n.KeyID(isNot(first)))
			second, after := n.AwaitSlots(1), n.Seal()
			n.Restart(ring)
			testbed.Must(t, n.Opens(before, after))
			testbed.Must(t, n.KeyID(is(second))())
			if v.backend.Legacy {
				got, err := n.Decrypt(t.Context(), &kmsv2.EncryptResponse{
					Ciphertext:  v.old.Ciphertext,
					KeyId:       v.old.KeyID,
					Annotations: v.old.Annotations,
				})
				if err != nil || string(got) != oldKey {
					t.Errorf("the usual plugin's data gave %q, %v", got, err)
				}
			}

			v.refuse()
			n.Await("locks", func() error { return n.Gauge(1, "kms_gateway_keyring_locked") })
			testbed.Must(t, testbed.Mentions(runCtl(t, v.env, 1, doctor...).Stdout(),
				v.check+" "+v.backend.Name, "cure:"))
		})
	}
}

func TestAnyOneOfAWSVaultAndAnHSMOpensEverySecret(t *testing.T) {
	t.Parallel()
	s, hsm := startServices(t), hsmVendor(t)
	all := []testbed.Backend{s.primary, s.standby, hsm.backend}
	n := testbed.StartNode(t, slices.Concat(s.aws.Env(), hsm.env), testbed.Ring(all...))
	n.AwaitSlots(3)
	c := &operated{services: s, t: t, etcd: startEtcd(t), nodes: []*controlPlane{{socket: n.Socket, gateway: n}}}
	c.addAPIServers(c.v2)
	if raw := c.etcd.get(secretKey(c.names[0])); !bytes.Contains(raw, []byte("slots3-")) {
		t.Fatalf("etcd holds %q", raw)
	}
	api := c.nodes[0].api
	for _, alone := range all {
		api.Kill()
		n.Restart(testbed.Ring(alone))
		api.start()
		if err := c.readAll(); err != nil {
			t.Fatalf("with %s alone: %v", alone.Name, err)
		}
	}
}
