package main_test

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func eachFormat(t *testing.T, test func(t *testing.T, format string)) {
	t.Helper()
	testbed.Together(t, map[string]func(*testing.T){
		"envelope": func(t *testing.T) { test(t, "envelope") },
		"direct":   func(t *testing.T) { test(t, "direct") },
	})
}

// contents maps each file under dir to what it holds.
func contents(t *testing.T, dir string) map[string]string {
	t.Helper()
	root, files := os.DirFS(dir), map[string]string{}
	testbed.Must(t, fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(root, name)
		files[name] = string(data)
		return err
	}))
	return files
}

func TestAStartThatSwapsTheOnlyKeyIsRefused(t *testing.T) {
	t.Parallel()
	eachFormat(t, func(t *testing.T, format string) {
		c := newCloud(t)
		// In the direct format, a backend opens all that its role can under its context.
		old, next := awsBackend("old", c.key.ARN), awsBackend("next", c.CreateKey(fakeaws.KeySpec{}).ARN)
		next.AWS.EncryptionContext = map[string]string{"cluster": "blue"}
		k := testbed.Keyring{Format: format, StateDir: filepath.Join(t.TempDir(), "state")}
		k.Backends = []testbed.Backend{old}
		n := c.node(k)
		n.Await("is healthy", n.Healthy)
		written := n.Seal()
		n.Stop()
		before, encrypted := contents(t, k.StateDir), c.calls(fakeaws.Encrypt)

		k.Backends = []testbed.Backend{next}
		swapped := testbed.StartGateway(t, testbed.Options{
			NoListen: true, Env: c.Env(),
			Args: []string{"--config=" + testbed.WriteFile(t, "config.yaml", n.Config(k))},
		})
		swapped.WantExit(78)
		testbed.Must(t, testbed.Mentions(swapped.Output(), c.key.ARN, "decryptOnly", "move "+k.StateDir))
		if after := contents(t, k.StateDir); len(before) == 0 || !maps.Equal(before, after) {
			t.Errorf("stateDir went from %q to %q", before, after)
		}
		if calls := c.calls(fakeaws.Encrypt) - encrypted; calls != 0 {
			t.Errorf("the new key encrypted %d times", calls)
		}

		k.Backends = []testbed.Backend{next, old.ReadOnly()}
		n.Restart(k)
		testbed.Must(t, n.Opens(written))
		n.Await("is healthy", n.Healthy)
		n.Stop()

		testbed.Must(t, os.Rename(k.StateDir, k.StateDir+".aside"))
		k.Backends = []testbed.Backend{next}
		n.Restart(k)
		n.Await("is healthy", n.Healthy)
	})
}

func TestAKeyringRefusesAKeyThatOnlyAnotherNames(t *testing.T) {
	t.Parallel()
	eachFormat(t, func(t *testing.T, format string) {
		c := newCloud(t)
		mine, theirs := testbed.SocketPath(t), testbed.SocketPath(t)
		alias := c.SetAlias("alias/theirs", c.CreateKey(fakeaws.KeySpec{}))
		start := func(more string) *testbed.Gateway {
			file := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, `{version: 1, stateDir: "", keyrings: [
				{listen: %q, format: %s, backends: [{name: a, aws: {key: %q}}]},
				{listen: %q, format: %s, backends: [{name: a, aws: {key: %q}}%s]}]}`,
				mine, format, c.SetAlias("alias/mine", c.key), theirs, format, alias, more))
			return testbed.StartHealthy(t,
				testbed.Options{NoListen: true, Env: c.Env(), Args: []string{"--config=" + file}})
		}
		g := start("")
		sealed, err := testbed.Dial(t, mine).Encrypt(t.Context(), []byte(seed))
		testbed.Must(t, err)
		_, err = testbed.Dial(t, theirs).Decrypt(t.Context(), sealed)
		wantError(t, "the other keyring", err, c.key.ARN, mine, "decryptOnly")
		g.Stop()

		start(fmt.Sprintf(", {name: b, decryptOnly: true, aws: {key: %q}}", c.key.ARN))
		_, err = testbed.Dial(t, theirs).Decrypt(t.Context(), sealed)
		testbed.Must(t, err)
	})
}

func TestSocketsFromFlagsReadEachOthersData(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	other := testbed.SocketPath(t)
	_, client := c.serve("--listen="+other, "--key="+c.CreateKey(fakeaws.KeySpec{}).ARN)
	sealed, err := client.Encrypt(t.Context(), []byte(seed))
	testbed.Must(t, err)
	_, err = testbed.Dial(t, other).Decrypt(t.Context(), sealed)
	testbed.Must(t, err)
}

func TestEscrowIsReplacedAndEachKeyHolderIsExported(t *testing.T) {
	t.Parallel()
	const holders = "kms_gateway_key_holder_info"
	c := newCloud(t)
	primary, first, second := awsBackend("primary", c.key.ARN), escrowBackend(t), escrowBackend(t).Named("second")
	n := c.node(testbed.Ring(primary, first, localBackend(t, "reader").ReadOnly()))
	n.AwaitSlots(2)
	written := n.Seal()
	testbed.Must(t, n.Gauge(2, holders))
	testbed.Must(t, n.Gauge(1, holders, "key="+c.key.ARN))

	testbed.Must(t, n.Reload(n.Config(testbed.Ring(primary, first, second))))
	testbed.Must(t, n.Gauge(3, holders))
	testbed.Must(t, n.Gauge(1, holders, "backend=second", "type=escrow"))

	testbed.Must(t, n.Reload(n.Config(testbed.Ring(primary, second.Named(first.Name)))))
	testbed.Must(t, n.Gauge(2, holders))
	testbed.Must(t, n.Opens(written))
}

func TestARetiredBackendNeedsItsKeyFileOnlyWhenAsked(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	old, next := localBackend(t, "old"), awsBackend("next", c.key.ARN)
	k := testbed.Ring(old)
	k.StateDir = filepath.Join(t.TempDir(), "state")
	n := c.node(k)
	n.AwaitSlots(1)
	written := n.Seal()
	n.Stop()

	testbed.Must(t, os.Rename(old.Local.KeyFile, old.Local.KeyFile+".away"))
	k.Backends = []testbed.Backend{next, old.Retire()}
	n.Restart(k)
	n.AwaitSlots(1)
	testbed.Must(t, n.Reload(n.Config(k)))
	testbed.Must(t, n.Gauge(0, "kms_gateway_alarm"))
	wantError(t, "data under the retired key", n.Opens(written), old.Local.KeyFile)
	testbed.Must(t, n.RoundTrip(t.Context()))

	testbed.Must(t, os.Rename(old.Local.KeyFile+".away", old.Local.KeyFile))
	n.Await("reads it", func() error { return n.Opens(written) })
	testbed.Must(t, n.Gauge(1, "kms_gateway_alarm", "kind=retired_key_needed"))
}

func TestARestartJustAfterAnAliasHasMovedDoesNotLock(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	k := testbed.Ring(awsBackend("primary", c.SetAlias("alias/k8s", c.key)))
	k.StateDir, k.AccessDeniedGrace = filepath.Join(t.TempDir(), "state"), "0s"
	n := c.node(k)
	n.AwaitSlots(1)
	written := n.Seal()
	n.Stop()

	next := c.CreateKey(fakeaws.KeySpec{})
	c.DenyOnKey(next, fakeaws.Encrypt, fakeaws.Decrypt)
	c.SetAlias("alias/k8s", next)
	n.Restart(k)
	n.Await("waits for IAM", n.Logged("warn", "alias has just moved"))
	testbed.Must(t, n.Gauge(0, "kms_gateway_keyring_locked"))
	c.DenyOnKey(next)
	n.AwaitSlots(1)
	n.Await("reads", func() error { return n.Opens(written) })
}
