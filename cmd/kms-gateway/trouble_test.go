package main_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// These tests show that passing trouble is taken for neither an outage nor a revocation.

func TestGoodDecryptsAmongDeadOnes(t *testing.T) {
	t.Parallel()
	// An envelope names its key to KMS, which can then say that it is gone.
	refusal := map[string]codes.Code{"envelope": codes.FailedPrecondition, "direct": codes.PermissionDenied}
	inBothFormats(t, func(t *testing.T, format string) {
		const good, deadPerGood = 100, 15
		r := newReader(t, format)
		r.start()
		dead := r.store(good * deadPerGood)
		r.replaceKey()
		r.start()
		alive := r.store(good)

		// Each good value follows its share of dead ones.
		const stride = deadPerGood + 1
		var mixed []stored
		for i, value := range alive {
			mixed = append(mixed, dead[i*deadPerGood:(i+1)*deadPerGood]...)
			mixed = append(mixed, value)
		}
		var ofGood []error
		for i, err := range r.decryptAll(mixed) {
			if i%stride == deadPerGood {
				ofGood = append(ofGood, err)
			} else {
				wantCode(t, "Decrypt under the deleted key", err, refusal[format])
			}
		}
		wantSuccesses(t, "good Decrypts", ofGood, good)
		testbed.Must(t, r.Healthy())
	})
}

// It is not parallel: on a busy core each try takes so long that too few fit into a call's deadline.
func TestHalfOfCallsThrottled(t *testing.T) {
	inBothFormats(t, func(t *testing.T, format string) {
		// The three attempts of aws-encryption-provider serve 7 calls in 8: 175 of 200, with a
		// standard deviation of 4.7. A gateway that is no better than that fails here.
		const calls, batch, least = 200, 50, 196
		r := newReader(t, format)
		r.start()
		values := r.store(calls + 1)

		r.cloud.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().ForShare(0.5, 1))
		var decrypts, encrypts []error
		var opened error
		for some := range slices.Chunk(values[1:], batch) {
			decrypts = append(decrypts, r.decryptAll(some)...)
			encrypts = append(encrypts, r.encryptMany(batch)...)
			if opened == nil {
				opened = r.Gauge(0, "kms_gateway_backend_breaker_state")
			}
		}
		r.cloud.ClearFaults()

		wantSuccesses(t, "the first Decrypt afterwards", r.decryptAll(values[:1]), 1)
		wantSuccesses(t, "the first Encrypt afterwards", r.encryptMany(1), 1)
		wantSuccesses(t, "Decrypts", decrypts, least)
		wantSuccesses(t, "Encrypts", encrypts, least)
		if opened != nil {
			t.Errorf("the breaker did not stay closed: %v", opened)
		}
		for _, err := range slices.Concat(decrypts, encrypts) {
			if err != nil && strings.Contains(err.Error(), "breaker") {
				t.Fatalf("the breaker refused a call: %v", err)
			}
		}
	})
}

// It is not parallel, since a reply has only a third of a second to spare.
func TestRepliesNearTheDeadline(t *testing.T) {
	const latency = 2500 * time.Millisecond
	check := func(cold bool) func(*testing.T, string) {
		return func(t *testing.T, format string) {
			r := newReader(t, format)
			r.start()
			values := r.store(callers)
			r.cloud.SetLatency(latency)
			if cold {
				r.start()
				t.Logf("healthy %s after the start", time.Since(r.Started).Round(time.Millisecond))
			}
			wantSuccesses(t, "Decrypts", r.decryptAll(values), callers)
			wantSuccesses(t, "Encrypts", r.encryptMany(callers), callers)
			testbed.Must(t, r.Healthy())
		}
	}
	testbed.Together(t, map[string]func(*testing.T){
		"while serving":     func(t *testing.T) { inBothFormats(t, check(false)) },
		"from a cold start": func(t *testing.T) { inBothFormats(t, check(true)) },
	})
}

func TestASlowStandbyHoldsASlotOfEveryWrite(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	c.SetLatencyIn(otherRegion, 700*time.Millisecond)
	n := c.node(testbed.Ring(c.pair()))
	var writes, lacking int
	write := func() error {
		sealed, err := n.Encrypt(t.Context(), []byte(seed))
		if err != nil {
			return err
		}
		writes++
		if !strings.HasPrefix(sealed.GetKeyId(), "slots2-") {
			lacking++
		}
		return nil
	}
	n.Await("writes", write)
	t.Logf("first write %s after the start", time.Since(n.Started).Round(time.Millisecond))
	testbed.Consistently(t, 3*time.Second, "goes on writing", write)
	if lacking > 0 {
		t.Errorf("%d of %d writes lack a slot", lacking, writes)
	}
}

// This is what nodes see while a change to IAM spreads.
func TestHalfOfDecryptsDeniedLosesNoSlot(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	primary, standby := c.pair()
	var nodes []*testbed.Node
	for _, onDenied := range slices.Repeat([]string{"failover", "wait"}, 4) {
		primary.OnAccessDenied = onDenied
		nodes = append(nodes, c.node(testbed.Keyring{
			ProbeInterval: "200ms", Backends: []testbed.Backend{primary, standby},
		}))
	}
	keyID := nodes[0].AwaitSlots(2)
	for _, n := range nodes {
		n.Await("agrees", n.KeyID(is(keyID)))
	}
	before := nodes[0].Seal()
	noLoss := func() error {
		var lost float64
		for _, n := range nodes {
			lost += n.Metrics().Sum("kms_gateway_slots_lost_total")
		}
		if lost > 0 {
			return fmt.Errorf("%d nodes count %v lost slots", len(nodes), lost)
		}
		return nil
	}

	c.SetFault(fakeaws.KMS, fakeaws.Region, fakeaws.Denial().Only(fakeaws.Decrypt).ForShare(0.5, 1))
	time.Sleep(4 * time.Second)
	c.ClearFaults()

	testbed.Must(t, noLoss())
	for _, n := range nodes {
		n.Await("has its former key_id", n.KeyID(is(keyID)))
		n.Await("reads", func() error { return n.Opens(before) })
	}
	testbed.Must(t, noLoss())
}

// It is not parallel, since the cause leaves only just before the deadline.
func TestTheCauseArrivesBeforeTheDeadline(t *testing.T) {
	wantCause := func(r *reader, value stored, words ...string) {
		ctx, cancel := context.WithTimeout(r.t.Context(), callerWaits)
		defer cancel()
		_, err := r.Decrypt(ctx, value)
		deadline, _ := ctx.Deadline()
		r.t.Logf("%s before the deadline: %v", time.Until(deadline).Round(time.Millisecond), err)
		// A caller whose deadline passes makes up a DeadlineExceeded of its own.
		wantCode(r.t, "Decrypt", err, codes.Unavailable)
		wantError(r.t, "Decrypt", err, words...)
	}
	hungKMS := func(t *testing.T, format string) {
		r := newReader(t, format)
		r.start()
		value := r.store(1)[0]
		r.cloud.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Hang())
		wantCause(r, value, "primary")
	}
	noCredentials := func(t *testing.T, format string) {
		r := newReader(t, format)
		r.start()
		value := r.store(1)[0]
		r.cloud.SetFault(fakeaws.Metadata, fakeaws.AnyRegion, fakeaws.Hang())
		r.Restart(r.keyring)
		wantCause(r, value, "primary", "credentials")
	}
	testbed.Together(t, map[string]func(*testing.T){
		"KMS hangs":      func(t *testing.T) { inBothFormats(t, hungKMS) },
		"no credentials": func(t *testing.T) { inBothFormats(t, noCredentials) },
	})
}
