//go:build e2e

package e2e_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"testing"

	"google.golang.org/grpc"
	"k8s.io/kms/apis/v1beta1"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// bareTransit stores Transit's own string, as the usual Vault plugins do.
type bareTransit struct{ vault *testbed.Vault }

func (b bareTransit) encrypt(plaintext []byte) ([]byte, error) {
	reply, err := b.vault.Call(http.MethodPost, "transit/encrypt/"+vaultKey,
		testbed.VaultParams{"plaintext": plaintext})
	return []byte(reply.Data.Ciphertext), err
}

func (b bareTransit) decrypt(ciphertext []byte) ([]byte, error) {
	reply, err := b.vault.Call(http.MethodPost, "transit/decrypt/"+vaultKey,
		testbed.VaultParams{"ciphertext": string(ciphertext)})
	return reply.Data.Plaintext, err
}

type bareV2 struct {
	v2.UnimplementedKeyManagementServiceServer
	bareTransit
}

func (bareV2) Status(context.Context, *v2.StatusRequest) (*v2.StatusResponse, error) {
	return &v2.StatusResponse{Version: "v2", Healthz: "ok", KeyId: "1"}, nil
}

func (b bareV2) Encrypt(_ context.Context, req *v2.EncryptRequest) (*v2.EncryptResponse, error) {
	ciphertext, err := b.encrypt(req.GetPlaintext())
	return &v2.EncryptResponse{Ciphertext: ciphertext, KeyId: "1"}, err
}

func (b bareV2) Decrypt(_ context.Context, req *v2.DecryptRequest) (*v2.DecryptResponse, error) {
	plaintext, err := b.decrypt(req.GetCiphertext())
	return &v2.DecryptResponse{Plaintext: plaintext}, err
}

type bareV1 struct {
	v1beta1.UnimplementedKeyManagementServiceServer
	bareTransit
}

//nolint:staticcheck // KMS v1 is deprecated, and clusters still store it.
func (bareV1) Version(context.Context, *v1beta1.VersionRequest) (*v1beta1.VersionResponse, error) {
	return &v1beta1.VersionResponse{Version: kmsclient.V1Version}, nil
}

//nolint:staticcheck // As above.
func (b bareV1) Encrypt(_ context.Context, req *v1beta1.EncryptRequest) (*v1beta1.EncryptResponse, error) {
	ciphertext, err := b.encrypt(req.GetPlain())
	return &v1beta1.EncryptResponse{Cipher: ciphertext}, err
}

//nolint:staticcheck // As above.
func (b bareV1) Decrypt(_ context.Context, req *v1beta1.DecryptRequest) (*v1beta1.DecryptResponse, error) {
	plaintext, err := b.decrypt(req.GetCipher())
	return &v1beta1.DecryptResponse{Plain: plaintext}, err
}

func startVaultPlugin(t *testing.T, vault *testbed.Vault, socket string) (stop func()) {
	t.Helper()
	listener, err := net.Listen("unix", socket)
	testbed.Must(t, err)
	server := grpc.NewServer()
	v2.RegisterKeyManagementServiceServer(server, bareV2{bareTransit: bareTransit{vault}})
	v1beta1.RegisterKeyManagementServiceServer(server, bareV1{bareTransit: bareTransit{vault}})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return server.Stop
}

// The API server runs throughout the move, and is restarted only to prove it.
func TestMoveFromAVaultPlugin(t *testing.T) {
	testbed.EachVersion(t, func(t *testing.T, version string) {
		s, socket, aside := startServices(t), testbed.SocketPath(t), testbed.SocketPath(t)
		p := &controlPlane{socket: socket, gateway: testbed.NewNode(t, socket, s.aws.Env())}
		c := &operated{services: s, t: t, etcd: startEtcd(t), nodes: []*controlPlane{p}}
		stop := startVaultPlugin(t, s.vault, socket)
		c.addAPIServers(func(socket string) string { return testbed.EncryptionConfig(t, version, socket) })
		stored := func() []byte { return c.etcd.get(secretKey(c.names[0])) }
		if !bytes.Contains(stored(), []byte("vault:v1:")) {
			t.Fatalf("etcd holds %q", stored())
		}
		s.vault.RotateKey(vaultKey)
		stop()

		stop = startVaultPlugin(t, s.vault, aside)
		through := testbed.Backend{
			Name:        "old",
			Legacy:      true,
			DecryptOnly: true,
			Plugin:      testbed.PluginBackend{Key: "old", Socket: aside},
		}
		native := s.standby
		native.Legacy = true
		for _, members := range [][]testbed.Backend{{s.primary, through}, {native}} {
			p.gateway.Restart(testbed.Keyring{StatusVersion: "v2", Backends: members})
			p.api.Await("reads", c.readAll)
			c.ctl(0, "audit", "--endpoints", c.etcd.url(), "--config", p.gateway.ConfigFile())
			stop()
		}

		c.rewrap()
		p.gateway.Restart(testbed.Ring(s.standby))
		p.api.restart()
		testbed.Must(t, c.readAll())
	})
}

func TestMoveSeveralAPIServersFromAVaultPlugin(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	s.standby.Legacy = true
	c := startOperated(t, s, 2, testbed.Ring(s.standby))
	old := testbed.SocketPath(t)
	stop := startVaultPlugin(t, s.vault, old)
	files := map[string]string{}
	write := func(socket string, providers ...string) string {
		if files[socket] == "" {
			files[socket] = testbed.WriteFile(t, "encryption.yaml", nil)
		}
		testbed.Must(t, os.WriteFile(files[socket], encryptionOfSecrets(providers...), 0o600))
		return files[socket]
	}
	provider := func(name, socket string) string {
		return fmt.Sprintf("{kms: {apiVersion: v2, name: %s, endpoint: %q}}", name, "unix://"+socket)
	}
	c.addAPIServers(func(socket string) string { return write(socket, provider("old", old)) })

	for step, providers := range []func(socket string) []string{
		func(socket string) []string { return []string{provider("old", old), provider("new", socket)} },
		func(socket string) []string { return []string{provider("new", socket), provider("old", socket)} },
	} {
		for i, p := range c.nodes {
			write(p.socket, providers(p.socket)...)
			p.api.restart()
			for j, writer := range c.nodes {
				c.names = append(c.names, fmt.Sprintf("step-%d-%d-%d", step, i, j))
				testbed.Must(t, writer.api.createSecret(c.names[len(c.names)-1]))
			}
			testbed.Must(t, c.readAll())
		}
	}
	stop()
	c.rewrap()
	for _, name := range c.names {
		if raw := c.etcd.get(secretKey(name)); !bytes.HasPrefix(raw, []byte("k8s:enc:kms:v2:new:")) {
			t.Errorf("etcd holds %.40q for %s", raw, name)
		}
	}
}
