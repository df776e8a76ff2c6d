package main_test

import (
	"bytes"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// TestConfigChangesLoseNothing applies each change by SIGHUP under traffic, and
// then to a gateway that has nothing cached.
func TestConfigChangesLoseNothing(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	primary, standby := awsBackend("primary", c.key.ARN), localBackend(t, "standby")
	target, err := url.Parse(c.URL(fakeaws.KMS))
	testbed.Must(t, err)
	elsewhere := httptest.NewServer(testbed.Buffered(httputil.NewSingleHostReverseProxy(target)))
	t.Cleanup(elsewhere.Close)
	moved, inContext := primary, primary.Named("in-context")
	moved.AWS.Endpoint = elsewhere.URL
	inContext.AWS.EncryptionContext = map[string]string{"cluster": "blue"}
	changed := inContext.Named("primary")
	// The default would hand exit to the standby, which a reload refuses.
	leading := standby
	leading.OnAccessDenied = "failover"

	base := testbed.Ring(primary, standby)
	n := c.node(base)
	keyID, written := n.AwaitSlots(2), n.Seal()
	cold := testbed.NewNode(t, testbed.SocketPath(t), c.Env())
	for _, step := range []struct {
		name   string
		to     testbed.Keyring
		slots  int
		sameID bool
	}{
		{"no change", base, 2, true},
		{"renamed", testbed.Ring(primary.Named("standby"), standby.Named("primary")), 2, true},
		{"reordered", testbed.Ring(leading, primary), 2, true},
		{"another address", testbed.Ring(moved, standby), 2, true},
		{"a decryptOnly key added", testbed.Ring(primary, standby, localBackend(t, "next").ReadOnly()), 2, true},
		{"primary dropped", testbed.Ring(standby), 1, false},
		{"standby dropped", testbed.Ring(primary), 1, false},
		{"context changed", testbed.Ring(changed, standby), 2, false},
		{"context changed, the former kept", testbed.Ring(inContext, primary.ReadOnly()), 1, false},
		{"generation raised", testbed.Keyring{Generation: 1, Backends: base.Backends}, 2, false},
	} {
		t.Log(step.name)
		stop := testbed.Traffic(t, 4, time.Millisecond, func() error {
			if err := n.RoundTrip(t.Context()); err != nil {
				return err
			}
			return n.Opens(written)
		})
		cold.Restart(step.to)
		testbed.Must(t, cold.Opens(written))
		next := cold.AwaitSlots(step.slots)
		if (next == keyID) != step.sameID {
			t.Errorf("%s: key_id went from %s to %s", step.name, keyID, next)
		}
		testbed.Must(t, n.Reload(n.Config(step.to)))
		n.Await(step.name+": agrees with a restarted gateway", n.KeyID(is(next)))
		testbed.Must(t, cold.Opens(n.Seal()))
		stop()
		n.Restart(base)
		n.AwaitSlots(2)
	}
}

func TestBadReloadIsRefused(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	primary, standby := c.pair()
	k := testbed.Ring(primary, standby)
	n := c.node(k)
	keyID, written, good := n.AwaitSlots(2), n.Seal(), n.Config(k)
	stop := testbed.Traffic(t, 4, time.Millisecond, func() error {
		if err := n.RoundTrip(t.Context()); err != nil {
			return err
		}
		return n.Opens(written)
	})
	inContext := primary
	inContext.AWS.EncryptionContext = map[string]string{"cluster": "blue"}
	for name, bad := range map[string]struct {
		text []byte
		want []string
	}{
		"empty":     {nil, []string{"empty"}},
		"cut short": {good[:len(good)/2], []string{"line"}},
		"misspelt":  {bytes.Replace(good, []byte("backends"), []byte("backend"), 1), []string{"3", "backends"}},
		"other keys": {
			n.Config(testbed.Ring(awsBackend("primary", c.CreateKey(fakeaws.KeySpec{}).ARN),
				localBackend(t, "standby"))),
			[]string{"strands", c.key.ARN, "decryptOnly"},
		},
		"another context": {n.Config(testbed.Ring(inContext)), []string{"strands", c.key.ARN}},
		"another socket":  {bytes.Replace(good, []byte(n.Socket), []byte(n.Socket+"2"), 1), []string{"restart"}},
	} {
		wantError(t, name, n.Reload(bad.text), bad.want...)
		testbed.Must(t, n.KeyID(is(keyID))())
	}
	testbed.Must(t, n.Reload(good))
	stop()
	testbed.Must(t, n.Gauge(7, "kms_gateway_reloads_total"))
}

func TestServingFlagsAreRefusedWithConfig(t *testing.T) {
	t.Parallel()
	config := testbed.NewNode(t, testbed.SocketPath(t), nil).Config(testbed.Ring(localBackend(t, "only")))
	g := testbed.StartGateway(t,
		testbed.Options{Args: []string{"--config=" + testbed.WriteFile(t, "config.yaml", config)}})
	g.WantExit(78)
	testbed.Must(t, testbed.Mentions(g.Output(), "--listen", "--config"))
}
