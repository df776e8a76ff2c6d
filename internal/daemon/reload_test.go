package daemon

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/spf13/pflag"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// vault stands in for a Vault with the secret id "right" and the key "k8s", which encrypts nothing.
type vault struct {
	url                  string
	wrongLogins, logOuts atomic.Int32
}

func startVault(t *testing.T) *vault {
	t.Helper()
	v := new(vault)
	server := httptest.NewServer(v)
	t.Cleanup(server.Close)
	v.url = server.URL
	return v
}

func (v *vault) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request map[string]json.RawMessage
	_ = json.NewDecoder(r.Body).Decode(&request) // Not every request has a body.
	field := func(name string) string { return strings.Trim(string(request[name]), `"`) }
	switch strings.TrimPrefix(r.URL.Path, "/v1/") {
	case "auth/approle/login":
		if field("secret_id") != "right" {
			v.wrongLogins.Add(1)
			http.Error(w, `{"errors": ["invalid role or secret ID"]}`, http.StatusBadRequest)
			return
		}
		fmt.Fprint(w, `{"auth": {"client_token": "token", "lease_duration": 3600}}`)
	case "auth/token/revoke-self":
		v.logOuts.Add(1)
		fmt.Fprint(w, `{}`)
	case "auth/token/lookup-self":
		fmt.Fprint(w, `{"data": {"ttl": 3600}}`)
	case "transit/hmac/k8s":
		fmt.Fprint(w, `{"data": {"hmac": "vault:v1:AAAA"}}`)
	case "transit/encrypt/k8s":
		fmt.Fprintf(w, `{"data": {"ciphertext": "vault:v1:%s"}}`, field("plaintext"))
	case "transit/decrypt/k8s":
		fmt.Fprintf(w, `{"data": {"plaintext": %q}}`, strings.TrimPrefix(field("ciphertext"), "vault:v1:"))
	default:
		http.Error(w, `{"errors": ["encryption key not found"]}`, http.StatusBadRequest)
	}
}

// backend returns an entry to append to a list of backends.
func (v *vault) backend(t *testing.T, secretID string) string {
	t.Helper()
	return fmt.Sprintf(", {name: v, vault: {address: %q, key: k8s, appRole: {roleId: r, secretIdFile: %q}}}",
		v.url, testbed.WriteFile(t, "secret-id", []byte(secretID)))
}

// running is a gateway in this process, whose first backend is a local key.
type running struct {
	*reloader
	t                     *testing.T
	file, socket, keyFile string
}

func run(t *testing.T, moreBackends string) *running {
	t.Helper()
	r := &running{t: t, file: testbed.WriteFile(t, "config.yaml", nil), socket: testbed.SocketPath(t)}
	r.keyFile = testbed.WriteFile(t, "key", base64.StdEncoding.AppendEncode(nil, make([]byte, 32)))
	r.write(moreBackends)
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags := config.AddFlags(set)
	testbed.Must(t, set.Parse([]string{"--config=" + r.file}))
	loaded, err := flags.Load()
	testbed.Must(t, err)
	ready, done := make(chan struct{}), make(chan error, 1)
	g, err := gateway.New(loaded.Config, gateway.Options{OnReady: func() { close(ready) }})
	testbed.Must(t, err)
	r.reloader = &reloader{gateway: g, flags: flags, current: loaded, log: slog.New(slog.DiscardHandler)}
	go func() { done <- g.Run(t.Context()) }()
	select {
	case <-ready:
	case err := <-done:
		t.Fatal(err)
	}
	t.Cleanup(func() { testbed.Must(t, <-done) })
	return r
}

func (r *running) write(moreBackends string) {
	r.t.Helper()
	testbed.Must(r.t, os.WriteFile(r.file, fmt.Appendf(nil, `{version: 1, stateDir: "", healthAddress: "",
		reloadOnChange: true, keyrings: [{listen: %q, backends: [{name: first, local: {keyFile: %q}}%s]}]}`,
		r.socket, r.keyFile, moreBackends), 0o600))
}

// look does what the watch does once the file is due.
func (r *running) look() error { return r.reloadChanged(r.t.Context(), hashOf(r.file)) }

func TestRetriesOfARefusedFileSendAWrongSecretIDOnce(t *testing.T) {
	t.Parallel()
	v, r := startVault(t), run(t, "")
	r.write(v.backend(t, "wrong"))
	for range 6 {
		testbed.Must(t, testbed.Mentions(fmt.Sprint(r.look()), "backend v", "refused"))
	}
	if n := v.wrongLogins.Load(); n != 1 {
		t.Errorf("Vault got the wrong secret id %d times", n)
	}
	r.write(v.backend(t, "right"))
	testbed.Must(t, r.look())
}

func TestAMisspeltKeyIsRefusedAsSuchAndTheGoodFileIsTaken(t *testing.T) {
	t.Parallel()
	v := startVault(t)
	good := v.backend(t, "right")
	r := run(t, good)
	r.write(strings.Replace(good, "key: k8s", "key: k9s", 1))
	for _, err := range []error{r.look(), r.reload(t.Context(), false)} {
		testbed.Must(t, testbed.Mentions(fmt.Sprint(err), "backend v", "k9s", "refused"))
		if strings.Contains(err.Error(), "cut short") {
			t.Error(err)
		}
	}
	r.write(good)
	testbed.Must(t, r.look())
	r.write("")
	testbed.Must(t, testbed.Mentions(fmt.Sprint(r.look()), "backend v", "cut short"))
}

func TestABackendThatWasJustRemovedIsLoggedOutAtExit(t *testing.T) {
	t.Parallel()
	v := startVault(t)
	r := run(t, v.backend(t, "right"))
	r.write("")
	testbed.Must(t, r.reload(t.Context(), false))
	before := v.logOuts.Load()
	r.logOut()
	if after := v.logOuts.Load(); before != 0 || after != 1 {
		t.Errorf("%d tokens were revoked before the exit, and %d after", before, after)
	}
}
