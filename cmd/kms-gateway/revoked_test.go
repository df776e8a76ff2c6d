package main_test

import (
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// The keyring's tests hold the default timing, on a simulated clock.
const shortProbe, shortGrace = time.Second, 2 * time.Second

// revoked is a gateway whose primary was denied just after
// a probe, which is the worst moment. No KMS call reaches it until it notices.
type revoked struct {
	*testbed.Node
	cloud   *cloud
	keyID   string
	written testbed.Sealed
	at      time.Time
}

func revoke(t *testing.T, onAccessDenied string) *revoked {
	c := newCloud(t)
	primary := awsBackend("primary", c.key.ARN)
	primary.OnAccessDenied = onAccessDenied
	ring := testbed.Ring(primary, localBackend(t, "standby"))
	ring.ProbeInterval, ring.AccessDeniedGrace = shortProbe.String(), shortGrace.String()
	r := &revoked{cloud: c, Node: c.node(ring)}
	r.keyID, r.written = r.AwaitSlots(2), r.Seal()
	c.Deny(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
	r.at = time.Now()
	return r
}

func (r *revoked) restore(t *testing.T) {
	r.cloud.Allow(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
	testbed.Within(t, 15*time.Second, "the former key_id after access returns", r.KeyID(is(r.keyID)))
	testbed.Must(t, r.Opens(r.written, r.Seal()))
}

// outliveGrace checks for longer than a gateway that exits would last.
func outliveGrace(t *testing.T, check func() error) {
	testbed.Consistently(t, shortGrace+2*time.Second, "keeps running", check)
}

func TestPrimaryRevokedWhileIdle(t *testing.T) {
	t.Parallel()
	testbed.Together(t, map[string]func(*testing.T){
		"exit by default": func(t *testing.T) {
			r := revoke(t, "")
			r.WantExit(77)
			testbed.Bound(t, shortProbe+shortGrace+5*time.Second, "exit 77", time.Since(r.at))
			reason, err := os.ReadFile(r.TerminationLog)
			testbed.Must(t, err)
			logs := r.Logs()
			for _, text := range []string{string(reason), logs[len(logs)-1].Raw} {
				testbed.Must(t, testbed.Mentions(text, fakeaws.NodeRole, "kms:", r.cloud.key.ARN))
			}
		},
		"failover": func(t *testing.T) {
			r := revoke(t, "failover")
			r.Await("shows the state", func() error {
				return r.Answers("/healthz", http.StatusOK, "1 of 2 slots", "backend primary", "denied")
			})
			t.Logf("failed over after %s", time.Since(r.at).Round(time.Millisecond))
			short := r.AwaitSlots(1)
			testbed.Must(t, r.Gauge(0, "kms_gateway_backend_up", "backend=primary"))
			testbed.Must(t, r.Gauge(0, "kms_gateway_backend_has_slot", "backend=primary"))
			testbed.Must(t, r.Gauge(1, "kms_gateway_backend_has_slot", "backend=standby"))
			r.Await("logs the denial", r.Logged("warn", "primary", "denied"))
			meanwhile := r.Seal()
			outliveGrace(t, func() error {
				if err := r.KeyID(is(short))(); err != nil {
					return err
				}
				return r.Opens(r.written, meanwhile)
			})
			r.restore(t)
			testbed.Must(t, r.Opens(meanwhile))
		},
		"wait": func(t *testing.T) {
			r := revoke(t, "wait")
			locked := r.Unhealthy("locked", "primary", "failover")
			r.Await("locks", locked)
			t.Logf("locked after %s", time.Since(r.at).Round(time.Millisecond))
			_, err := r.Status(t.Context())
			wantError(t, "Status", err, "locked")
			_, err = r.Encrypt(t.Context(), []byte(seed))
			wantError(t, "Encrypt", err, "locked")
			wantError(t, "Decrypt", r.Opens(r.written), "locked")
			testbed.Must(t, r.Gauge(1, "kms_gateway_keyring_locked"))
			testbed.Must(t, r.Gauge(0, "kms_gateway_cached_keys"))
			outliveGrace(t, locked)
			r.restore(t)
		},
	})
}
