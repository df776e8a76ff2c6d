package main_test

import (
	"crypto/rand"
	"encoding/base64"
	"net/http"
	"sync"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const otherRegion = "us-west-2"

func awsBackend(name, key string) testbed.Backend {
	return testbed.Backend{Name: name, AWS: testbed.AWSBackend{Key: key}}
}

func localBackend(t *testing.T, name string) testbed.Backend {
	key := make([]byte, 32)
	rand.Read(key)
	file := testbed.WriteFile(t, "key", base64.StdEncoding.AppendEncode(nil, key))
	return testbed.Backend{Name: name, Local: testbed.LocalBackend{KeyFile: file}}
}

func escrowBackend(t *testing.T) testbed.Backend {
	id, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	return testbed.Backend{Name: "safe", Escrow: testbed.EscrowBackend{Recipient: id.Recipient().String()}}
}

// pair returns the cloud's key and a new one in another region.
func (c *cloud) pair() (primary, standby testbed.Backend) {
	return awsBackend("primary", c.key.ARN), awsBackend("standby",
		c.CreateKey(fakeaws.KeySpec{Region: otherRegion}).ARN)
}

func (c *cloud) node(k testbed.Keyring) *testbed.Node {
	c.t.Helper()
	return testbed.StartNode(c.t, c.Env(), k)
}

func is(keyID string) func(string) bool    { return func(id string) bool { return id == keyID } }
func isNot(keyID string) func(string) bool { return func(id string) bool { return id != keyID } }

func wantError(t *testing.T, what string, err error, words ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("%s: no error", what)
	}
	if err := testbed.Mentions(err.Error(), words...); err != nil {
		t.Errorf("%s: %v", what, err)
	}
}

func TestCacheServesUntilTheLeaseEnds(t *testing.T) {
	t.Parallel()
	const lease = 8 * time.Second
	c := newCloud(t)
	primary, standby := c.pair()
	// Escrow goes on wrapping, which must not renew the lease.
	k := testbed.Keyring{
		OutageLease:   lease.String(),
		ProbeInterval: "1s",
		Backends:      []testbed.Backend{primary, standby, escrowBackend(t)},
	}
	n := c.node(k)
	n.AwaitSlots(3)
	earlier := n.Seal()
	n.Restart(k)
	keyID := n.AwaitSlots(3)
	current := n.Seal()
	testbed.Must(t, n.Opens(earlier, current))

	c.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
	down := time.Now()
	testbed.Consistently(t, lease/2, "serves from its cache", func() error {
		if err := n.KeyID(is(keyID))(); err != nil {
			return err
		}
		return n.Opens(earlier, current, n.Seal())
	})
	n.Await("says why it stopped", n.Unhealthy("lease", "primary", "standby"))
	testbed.Bound(t, lease+2*time.Second, "the lease ends", time.Since(down))
	status, err := n.Status(t.Context())
	testbed.Must(t, err)
	if status.GetKeyId() != keyID || testbed.Mentions(status.GetHealthz(), "lease") != nil {
		t.Errorf("Status is %v, want key_id %s and a word on the lease", status, keyID)
	}
	_, err = n.Encrypt(t.Context(), []byte(seed))
	wantError(t, "Encrypt", err, "lease")
	time.Sleep(time.Until(down.Add(lease)))
	wantError(t, "Decrypt of the current key", n.Opens(current), "lease")
	wantError(t, "Decrypt of an earlier key", n.Opens(earlier), "lease")

	c.ClearFaults()
	n.Await("recovers", n.KeyID(is(keyID)))
	n.Await("reads again", func() error { return n.Opens(earlier, current) })
}

func TestEscrowDoesNotCountTowardMinBackends(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	primary, standby := c.pair()
	c.SetFault(fakeaws.KMS, otherRegion, fakeaws.ServerError())
	n := c.node(testbed.Keyring{MinBackends: 2, Backends: []testbed.Backend{primary, standby, escrowBackend(t)}})
	n.Await("names the backend", n.Unhealthy("standby"))
	_, err := n.Encrypt(t.Context(), []byte(seed))
	wantError(t, "Encrypt", err, "standby")
	c.ClearFaults()
	n.AwaitSlots(3)
}

func TestThreeGatewaysAgreeOnKeyID(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	k := testbed.Ring(c.pair())
	first, second := c.node(k), c.node(k)
	full := first.AwaitSlots(2)
	second.Await("agrees", second.KeyID(is(full)))

	c.SetFault(fakeaws.KMS, fakeaws.Region, fakeaws.Hang())
	late := c.node(k)
	late.AwaitSlots(1)
	testbed.Must(t, late.Answers("/healthz", http.StatusOK, "1 of 2 slots", "primary"))
	data := []testbed.Sealed{first.Seal(), second.Seal(), late.Seal()}
	for _, n := range []*testbed.Node{first, second} {
		testbed.Must(t, n.Opens(data...))
		testbed.Must(t, n.KeyID(is(full))())
	}

	c.ClearFaults()
	testbed.Within(t, 15*time.Second, "all slots after the backend returns", late.KeyID(is(full)))
	data = append(data, late.Seal())
	for _, n := range []*testbed.Node{first, second, late} {
		testbed.Must(t, n.Opens(data...))
		testbed.Must(t, n.KeyID(is(full))())
	}
}

// It is not parallel: on a busy core an attempt becomes overdue, and another is made.
func TestConcurrentColdReadsShareBackendCalls(t *testing.T) {
	c := newCloud(t)
	k := testbed.Ring(c.pair())
	k.ProbeInterval = "1h"
	n := c.node(k)
	n.AwaitSlots(2)
	data := make([]testbed.Sealed, 200)
	for i := range data {
		data[i] = n.Seal()
	}
	n.Restart(k)
	n.AwaitSlots(2)
	// Slow enough for the reads to overlap, and for the standby to be asked too.
	c.SetLatency(300 * time.Millisecond)
	total := func() int { return c.calls(fakeaws.Encrypt) + c.calls(fakeaws.Decrypt) }
	before := total()
	var wg sync.WaitGroup
	for _, sealed := range data {
		wg.Go(func() {
			if err := n.Opens(sealed); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	// A primary that its standby outruns is probed, with up to three calls. Only the gateway can tell those apart.
	const ofAProbe = 3
	calls := total() - before
	forReads := n.Metrics().Sum("kms_gateway_backend_attempt_duration_seconds", "probe=false")
	if forReads < 1 || forReads > 3 || calls > 3+ofAProbe {
		t.Errorf("%v backend calls for the reads, want 1 to 3, and %d in all", forReads, calls)
	}
}
