package testbed

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// Vault is a real Vault server, with Transit at "transit".
type Vault struct {
	*Process
	// URL serves plain HTTP. TLSURL serves HTTPS under the CA in CAFile.
	URL, TLSURL, CAFile string

	client          *http.Client
	root, unsealKey string
}

// VaultParams is the JSON body of a request to Vault.
type VaultParams map[string]any

// VaultReply holds the fields of Vault's replies that tests read.
type VaultReply struct {
	Auth struct {
		Token string `json:"client_token"`
	} `json:"auth"`
	Data struct {
		RoleID     string   `json:"role_id"`
		SecretID   string   `json:"secret_id"`
		Keys       []string `json:"keys"`
		Backup     string   `json:"backup"`
		Voters     []string `json:"voters"`
		Ciphertext string   `json:"ciphertext"`
		Plaintext  []byte   `json:"plaintext"`
	} `json:"data"`
	Keys      []string `json:"keys"`
	RootToken string   `json:"root_token"`
}

// StartVault runs the vault in E2E_BIN, or on PATH, and waits until it serves. It stores in memory.
func StartVault(t testing.TB) *Vault {
	t.Helper()
	plain, secure := FreeAddress(t), FreeAddress(t)
	certFile, keyFile := VaultCertificate(t)
	v := launchVault(t, plain, fmt.Sprintf(`
disable_clustering = true
api_addr = "http://%[1]s"
storage "inmem" {}
listener "tcp" {
  address = %[1]q
  tls_disable = true
}
listener "tcp" {
  address = %[2]q
  tls_cert_file = %[3]q
  tls_key_file = %[4]q
}`, plain, secure, certFile, keyFile))
	v.TLSURL, v.CAFile = "https://"+secure, certFile
	v.initialize()
	return v
}

// launchVault starts a server that listens at address, and does not wait for it.
func launchVault(t testing.TB, address, settings string) *Vault {
	t.Helper()
	program, err := exec.LookPath(filepath.Join(os.Getenv("E2E_BIN"), "vault"))
	if err != nil {
		t.Fatalf("%v; run these tests with make e2e", err)
	}
	config := WriteFile(t, "vault.hcl", []byte("disable_mlock = true\n"+settings))
	return &Vault{
		Process: Start(t, program, []string{"server", "-config", config},
			[]string{"DBUS_SESSION_BUS_ADDRESS=/dev/null"}),
		URL:    "http://" + address,
		client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: Patience},
	}
}

func (v *Vault) initialize() {
	v.t.Helper()
	v.Await("listens", v.answers("sys/seal-status"))
	reply := v.Write("sys/init", VaultParams{"secret_shares": 1, "secret_threshold": 1})
	v.root, v.unsealKey = reply.RootToken, reply.Keys[0]
	v.Unseal()
	v.Await("is active", v.answers("sys/health"))
	v.MountTransit("transit")
}

// Seal makes Vault refuse every call until Unseal.
func (v *Vault) Seal() { v.t.Helper(); v.Write("sys/seal", nil) }

// Unseal returns once Vault serves again.
func (v *Vault) Unseal() {
	v.t.Helper()
	v.Write("sys/unseal", VaultParams{"key": v.unsealKey})
	v.Await("is unsealed", v.answers("sys/health?standbyok=true"))
}

// MountTransit adds a Transit engine.
func (v *Vault) MountTransit(mount string) {
	v.t.Helper()
	v.Write("sys/mounts/"+mount, VaultParams{"type": "transit"})
}

// CreateKey makes a key in "transit" that DeleteKey may delete.
func (v *Vault) CreateKey(key string) {
	v.t.Helper()
	v.Write("transit/keys/"+key, nil)
	v.Write("transit/keys/"+key+"/config", VaultParams{"deletion_allowed": true})
}

// RotateKey adds a version to a key in "transit".
func (v *Vault) RotateKey(key string) { v.t.Helper(); v.Write("transit/keys/"+key+"/rotate", nil) }

// DeleteKey destroys a key that CreateKey made.
func (v *Vault) DeleteKey(key string) {
	v.t.Helper()
	_, err := v.Call(http.MethodDelete, "transit/keys/"+key, nil)
	Must(v.t, err)
}

// Allow writes the least policy for a key in "transit", under the key's name.
func (v *Vault) Allow(key string) {
	v.t.Helper()
	v.Policy(key, "transit/encrypt/"+key, "transit/decrypt/"+key, "transit/hmac/"+key)
}

// Deny empties the policy that Allow wrote.
func (v *Vault) Deny(key string) { v.t.Helper(); v.Policy(key, "nothing") }

// Policy writes a policy that grants update on each path.
func (v *Vault) Policy(name string, paths ...string) {
	v.t.Helper()
	var rules []byte
	for _, path := range paths {
		rules = fmt.Appendf(rules, "path %q { capabilities = [\"update\"] }\n", path)
	}
	v.Write("sys/policies/acl/"+name, VaultParams{"policy": string(rules)})
}

// Token returns a new token with a policy.
func (v *Vault) Token(policy string) string {
	v.t.Helper()
	return v.Write("auth/token/create", VaultParams{"policies": []string{policy}}).Auth.Token
}

// Revoke ends a token.
func (v *Vault) Revoke(token string) {
	v.t.Helper()
	v.Write("auth/token/revoke", VaultParams{"token": token})
}

// Provision calls CreateKey and Allow, and returns a file with a token for the key.
func (v *Vault) Provision(key string) (tokenFile string) {
	v.t.Helper()
	v.CreateKey(key)
	v.Allow(key)
	return WriteFile(v.t, "token", []byte(v.Token(key)+"\n"))
}

// Write posts to a path below /v1/ as root, and ends the test on a refusal.
func (v *Vault) Write(path string, params VaultParams) VaultReply {
	v.t.Helper()
	reply, err := v.Call(http.MethodPost, path, params)
	Must(v.t, err)
	return reply
}

// Call sends a request to a path below /v1/ as root.
func (v *Vault) Call(method, path string, params VaultParams) (reply VaultReply, err error) {
	body := standin.Must(json.Marshal(params))
	request, err := http.NewRequest(method, v.URL+"/v1/"+path, bytes.NewReader(body))
	if err != nil {
		return reply, err
	}
	request.Header.Set("X-Vault-Token", v.root)
	response, err := v.client.Do(request)
	if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	if err != nil {
		return reply, err
	}
	if response.StatusCode >= http.StatusMultipleChoices {
		return reply, fmt.Errorf("%s %s: %s: %s", method, path, response.Status, body)
	}
	_ = json.Unmarshal(body, &reply) // Some replies are empty, or use these names for other types.
	return reply, nil
}

func (v *Vault) answers(path string) func() error {
	return func() error {
		_, err := v.Call(http.MethodGet, path, nil)
		return err
	}
}
