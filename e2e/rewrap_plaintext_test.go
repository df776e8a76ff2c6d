//go:build e2e

package e2e_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestRewrapDoesNotDecrypt(t *testing.T) {
	t.Parallel()
	r := startRewrapRig(t, "v2", "secrets, configmaps")
	r.fill(t, "shop", 3)
	for i := range 3 {
		testbed.Must(t, r.post(t, "/api/v1/namespaces/shop/configmaps", fmt.Sprintf("{metadata: {name: c%d}}", i)))
	}
	kms := fmt.Sprintf("{kms: {apiVersion: v2, name: %s, endpoint: 'unix://%s'}}", testbed.ProviderName, r.socket)
	restartWith := func(entries string) *rewrapProxy {
		r.api.Kill()
		r.api = startAPIServer(t, r.etcd, testbed.WriteFile(t, "encryption.yaml", []byte(
			"apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources: ["+entries+"]")))
		return r.proxy(t)
	}
	wantEncrypted := func(format string, want int) {
		t.Helper()
		got := 0
		for i := range 3 {
			if bytes.HasPrefix(r.etcd.get(fmt.Sprintf(format, i)), testbed.StoredPrefix("v2")) {
				got++
			}
		}
		if got != want {
			t.Errorf("%d of %s are encrypted, want %d", got, format, want)
		}
	}

	p := restartWith("{resources: [secrets, configmaps], providers: [{identity: {}}, " + kms + "]}")
	for _, flag := range []string{"--resource=secrets", "--resource=configmaps", "--force", "-n=shop"} {
		p.start(t, 0, flag).finish(1, rewrap.Count{}, "not started", "identity", "--allow-plaintext")
	}
	wantEncrypted("/registry/secrets/shop/s%d", 3)
	wantEncrypted("/registry/configmaps/shop/c%d", 3)
	p.start(t, 0, "--allow-plaintext").finish(0, rewrap.Count{Written: 3})
	wantEncrypted("/registry/secrets/shop/s%d", 0)

	// Only its first object tells that a resource's providers are not those of Secrets.
	p = restartWith("{resources: [configmaps], providers: [{identity: {}}, " + kms + "]}")
	p.start(t, 0).finish(1, rewrap.Count{}, "not started", "did not encrypt a Secret")
	p.start(t, 0, "--resource=configmaps", "-n=shop").finish(1, rewrap.Count{Written: 1}, "stopped", "up to 1")
	wantEncrypted("/registry/configmaps/shop/c%d", 2)
}
