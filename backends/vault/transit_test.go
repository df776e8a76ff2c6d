//go:build e2e

package vault_test

import (
	"net/http"
	"strconv"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/backendtest"
	"github.com/kmsgateway/kms-gateway/backends/vault"
	"github.com/kmsgateway/kms-gateway/internal/testing/backendcall"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

type params = testbed.VaultParams

func TestConformance(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	foreign, keys := v.Provision("foreign"), 0
	backendtest.Run(t, func(t *testing.T) backendtest.Subject {
		keys++
		key, proxy := "k"+strconv.Itoa(keys), v.Proxy(t)
		token := v.Provision(key)
		inject := func(fault testbed.VaultFault) func() func() {
			return func() func() { proxy.Set(fault); return func() { proxy.Set(testbed.VaultPass) } }
		}
		grantOnly := func(paths ...string) func() func() {
			return func() func() { v.Policy(key, paths...); return func() { v.Allow(key) } }
		}
		return backendtest.Subject{
			New: func() (backends.Backend, error) {
				return vault.New(vault.Config{Address: proxy.URL, Key: key, TokenFile: token})
			},
			NewForeign: func() (backends.Backend, error) {
				return vault.New(vault.Config{Address: proxy.URL, Key: "foreign", TokenFile: foreign})
			},
			Rotate: func() { v.RotateKey(key) },
			Impossible: map[backendtest.Fault]string{
				backendtest.ReadOnly: "a Transit key that decrypts can always encrypt under its latest version",
			},
			Faults: map[backendtest.Fault]func() func(){
				backendtest.Outage:       inject(testbed.VaultFail),
				backendtest.Throttled:    inject(testbed.VaultThrottle),
				backendtest.Hang:         inject(testbed.VaultHang),
				backendtest.ErrorPage:    inject(testbed.VaultErrorPage),
				backendtest.Denied:       func() func() { v.Deny(key); return func() { v.Allow(key) } },
				backendtest.WrapDenied:   grantOnly("transit/decrypt/" + key),
				backendtest.UnwrapDenied: grantOnly("transit/hmac/"+key, "transit/encrypt/"+key),
				backendtest.KeyUnusable: func() func() {
					v.Write("transit/keys/"+key+"/config", params{"exportable": true, "allow_plaintext_backup": true})
					saved, err := v.Call(http.MethodGet, "transit/backup/"+key, nil)
					testbed.Must(t, err)
					v.DeleteKey(key)
					return func() { v.Write("transit/restore/"+key, params{"backup": saved.Data.Backup}) }
				},
			},
		}
	})
}

func TestKeyLife(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	b := open(t, vault.Config{Address: v.URL, Key: "k", TokenFile: v.Provision("k")})
	first := backendcall.Wrap(t, b)

	v.Seal()
	backendcall.WantKind(t, backendcall.TryWrap(t, b), backends.Outage, "sealed")
	backendcall.WantKind(t, backendcall.TryUnwrap(t, b, first), backends.Outage, "sealed")
	v.Unseal()
	testbed.Must(t, backendcall.TryUnwrap(t, b, first))

	v.RotateKey("k")
	second := backendcall.Wrap(t, b)
	if first.Key.Version != "1" || second.Key.Version != "2" {
		t.Errorf("keys %+v, then %+v", first.Key, second.Key)
	}
	testbed.Must(t, backendcall.TryUnwrap(t, b, first))
	v.Write("transit/keys/k/config", params{"min_decryption_version": 2})
	backendcall.WantKind(t, backendcall.TryUnwrap(t, b, first), backends.BadRequest, "min_decryption_version")

	// Under this policy a bare encrypt would create the key again.
	v.Write("sys/policies/acl/k", params{"policy": `path "transit/*" { capabilities = ["create", "update"] }`})
	v.DeleteKey("k")
	backendcall.WantKind(t, backendcall.TryWrap(t, b), backends.KeyUnusable, "does not exist")
	backendcall.WantReason(t, backendcall.TryWrap(t, b), "key_not_found")
	backendcall.WantKind(t, backendcall.TryUnwrap(t, b, second), backends.KeyUnusable, "does not exist")

	v.CreateKey("k")
	if again := backendcall.Wrap(t, b); again.Key.Version != "1" || again.Key.Fingerprint == first.Key.Fingerprint {
		t.Errorf("the new key, %+v, passes for the old, %+v", again.Key, first.Key)
	}
	backendcall.WantKind(t, backendcall.TryUnwrap(t, b, first), backends.BadRequest)
	backendcall.WantKind(t, backendcall.TryUnwrap(t, b, second), backends.BadRequest)
}

func TestIdentity(t *testing.T) {
	t.Parallel()
	v, w := testbed.StartVault(t), testbed.StartVault(t)
	token := v.Provision("k")
	here := backendcall.Wrap(t, open(t, vault.Config{Address: v.URL, Key: "k", TokenFile: token}))
	moved := backendcall.Wrap(t, open(t, vault.Config{Address: v.TLSURL, CAFile: v.CAFile, Key: "k", TokenFile: token}))
	if moved.Key != here.Key {
		t.Errorf("the address changed %+v to %+v", here.Key, moved.Key)
	}
	other := open(t, vault.Config{Address: w.URL, Key: "k", TokenFile: w.Provision("k")})
	if there := backendcall.Wrap(t, other); there.Key.Fingerprint == here.Key.Fingerprint || !other.Holds(here.Key) {
		t.Errorf("keys %+v and %+v", here.Key, there.Key)
	}
	backendcall.WantKind(t, backendcall.TryUnwrap(t, other, here), backends.BadRequest)
}

func TestMountAndPolicy(t *testing.T) {
	t.Parallel()
	v := testbed.StartVault(t)
	const hmac, encrypt, decrypt = "team/kms/hmac/k", "team/kms/encrypt/k", "team/kms/decrypt/k"
	v.Policy("p", "team/*")
	cfg := vault.Config{Address: v.URL, Mount: "team/kms/", Key: "k", TokenFile: file(t, v.Token("p"))}
	b := open(t, cfg)
	backendcall.WantKind(t, backendcall.TryWrap(t, b), backends.KeyUnusable, "mount")
	v.MountTransit("team/kms")
	for name, settings := range map[string]params{"signing": {"type": "ed25519"}, "derived": {"derived": true}} {
		v.Write("team/kms/keys/"+name, settings)
		cfg.Key = name
		backendcall.WantKind(t, backendcall.TryWrap(t, open(t, cfg)), backends.KeyUnusable, "aes256-gcm96")
	}
	v.Write("team/kms/keys/k", nil)
	v.Policy("p", encrypt, decrypt)
	backendcall.WantKind(t, backendcall.TryWrap(t, b), backends.Denied, hmac)
	v.Policy("p", hmac, decrypt)
	backendcall.WantKind(t, backendcall.TryWrap(t, b), backends.Denied, encrypt)
	v.Policy("p", hmac, encrypt)
	wrapped := backendcall.Wrap(t, b)
	backendcall.WantKind(t, backendcall.TryUnwrap(t, b, wrapped), backends.Denied, decrypt)
	v.Policy("p", hmac, encrypt, decrypt)
	testbed.Must(t, backendcall.TryUnwrap(t, b, wrapped))
}
