package main

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// shownStatus pins the names and types that scripts read.
type shownStatus struct {
	KeyID            string `json:"keyId"`
	Slots            int    `json:"slots"`
	ConfiguredSlots  int    `json:"configuredSlots"`
	LeaseLeftSeconds int    `json:"leaseLeftSeconds"`
	Backends         []struct {
		Key            string    `json:"key"`
		Health         string    `json:"health"`
		Breaker        string    `json:"breaker"`
		Principal      string    `json:"principal"`
		OnAccessDenied string    `json:"onAccessDenied"`
		HasSlot        bool      `json:"hasSlot"`
		DecryptOnly    bool      `json:"decryptOnly"`
		LastErrorTime  time.Time `json:"lastErrorTime"`
	} `json:"backends"`
}

func startAWS(t *testing.T) *fakeaws.Server {
	t.Helper()
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	return aws
}

func awsKey(aws *fakeaws.Server, name string) testbed.Backend {
	return testbed.Backend{Name: name, AWS: testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}}
}

func TestStatusShowsAMissingSlotAndItsCause(t *testing.T) {
	t.Parallel()
	aws, other := startAWS(t), startAWS(t)
	primary, standby := awsKey(aws, "primary"), awsKey(other, "standby")
	standby.AWS.Endpoint = other.URL(fakeaws.KMS)
	other.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
	n := testbed.StartNode(t, aws.Env(), testbed.Ring(primary, standby, awsKey(aws, "old").ReadOnly()))
	keyID := n.AwaitSlots(1)
	n.Await("has seen the fault", func() error {
		s, err := admin.GetStatus(t.Context(), n.Socket)
		if err == nil && s.Backends[1].GetLastError() == "" {
			err = os.ErrNotExist
		}
		return err
	})

	s := ctlJSON[shownStatus](t, exitFailed, "status", "--socket", "unix://"+n.Socket)
	if s.KeyID != keyID || s.Slots != 1 || s.ConfiguredSlots != 2 || s.LeaseLeftSeconds == 0 || len(s.Backends) != 3 {
		t.Fatalf("status is %+v", s)
	}
	b := s.Backends[0]
	if b.Health != "ok" || b.Breaker != "closed" || !b.HasSlot || b.Principal == "" || b.Key != primary.AWS.Key {
		t.Errorf("the primary is %+v", b)
	}
	if b := s.Backends[1]; b.Health != "outage" || b.HasSlot || b.LastErrorTime.IsZero() {
		t.Errorf("the standby is %+v", b)
	}
	if b := s.Backends[2]; b.Health != "not_probed" || !b.DecryptOnly {
		t.Errorf("the old key is %+v", b)
	}
	out, problem := ctl(t, exitFailed, "status", "--socket", n.Socket)
	wantText(t, out, keyID, "1 of 2", "decryptOnly", "Last error of standby")
	wantText(t, problem, "1 of 2 slots")
}

func TestStatusShowsWhenCredentialsExpire(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		wantText(t, describeExpiry("vault", time.Now().Add(time.Hour)), "expire at 2000-01-01T01:00:00Z, in 1h0m0s")
		wantText(t, describeExpiry("vault", time.Now().Add(-time.Minute)), "vault EXPIRED", "1m0s ago")
	})
}

func TestReloadAppliesAGoodFileAndExplainsABadOne(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	first, second := awsKey(aws, "first"), awsKey(aws, "second")
	n := testbed.StartNode(t, aws.Env(), testbed.Ring(first))
	n.AwaitSlots(1)
	written := n.Seal()

	testbed.Must(t, os.WriteFile(n.ConfigFile(), n.Config(testbed.Ring(first, second)), 0o600))
	var all sync.WaitGroup
	for range 4 {
		all.Go(func() {
			if err := admin.Reload(t.Context(), n.Socket, false); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	n.AwaitSlots(2)
	after := ctlJSON[shownStatus](t, 0, "reload", "--socket", n.Socket)

	testbed.Must(t, os.WriteFile(n.ConfigFile(), []byte("version: 1\nkeyring: []\n"), 0o600))
	_, problem := ctl(t, exitFailed, "reload", "--socket", n.Socket)
	wantText(t, problem, "old configuration goes on", "line 2", "keyrings")
	s := ctlJSON[shownStatus](t, exitFailed, "status", "--socket", n.Socket)
	if s.KeyID != after.KeyID || s.Slots != 2 {
		t.Errorf("status is %+v, want key_id %s", s, after.KeyID)
	}
	testbed.Must(t, n.Opens(written))
	out, _ := ctl(t, exitFailed, "status", "--socket", n.Socket)
	wantText(t, out, "ALARM", "refused", "line 2")
	testbed.Must(t, n.Answers("/healthz?verbose", http.StatusOK, "config_refused", "line 2"))
	testbed.Must(t, n.Gauge(1, "kms_gateway_alarm", "kind=config_refused"))

	testbed.Must(t, n.Reload(n.Config(testbed.Ring(first, second))))
	ctl(t, 0, "status", "--socket", n.Socket)
}

func TestGatewayFromFlagsPassesCheckAndHasNothingToReload(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	key := awsKey(aws, "primary")
	direct := testbed.StartHealthy(t, testbed.Options{Env: aws.Env(), Args: []string{"--key=" + key.AWS.Key}})
	envelope := testbed.StartNode(t, aws.Env(), testbed.Ring(key))
	envelope.AwaitSlots(1)
	for _, socket := range []string{direct.Socket, envelope.Socket} {
		for _, version := range []string{"v1", "v2"} {
			out, _ := ctl(t, 0, "check", "--socket", socket, "--kms-version", version,
				"--timeout", testbed.Patience.String())
			wantText(t, out, "round-trip", "concurrency")
		}
	}
	out, _ := ctl(t, 0, "status", "--socket", direct.Socket)
	wantText(t, out, "direct", key.AWS.Key)
	_, problem := ctl(t, exitFailed, "reload", "--socket", direct.Socket)
	wantText(t, problem, "without --config")
}

func TestAMissingSocketIsExplained(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"status", "reload", "check"} {
		out, problem := ctl(t, exitFailed, command,
			"--socket", filepath.Join(filepath.Dir(testbed.SocketPath(t)), "absent"))
		wantText(t, out+problem, "no such file", "check the path")
	}
}

func TestAWrongEncryptionContextShowsAsUnreadable(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	key := awsKey(aws, "primary")
	n := testbed.StartNode(t, aws.Env(), testbed.Ring(key))
	n.AwaitSlots(1)
	written := n.Seal()
	key.AWS.EncryptionContext = map[string]string{"cluster": "mistyped"}
	ring := testbed.Ring(key)
	ring.StateDir = filepath.Join(t.TempDir(), "state")
	n.Restart(ring)
	n.AwaitSlots(1)
	if n.Opens(written) == nil {
		t.Fatal("the data opens under another context")
	}

	out, _ := ctl(t, exitFailed, "status", "--socket", n.Socket)
	wantText(t, out, "UNREADABLE", key.AWS.Key, "context", ring.StateDir)
	if strings.Contains(out, "Remembers:") {
		t.Errorf("no API server is connected, and status asks to restart one:\n%s", out)
	}
	testbed.Must(t, n.Answers("/healthz", http.StatusOK, "unreadable", key.AWS.Key, "context"))
	testbed.Must(t, n.Gauge(1, "kms_gateway_unreadable_keys"))
}

func TestReloadRefusesToStrandAKey(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	old, next := awsKey(aws, "old"), awsKey(aws, "next")
	n := testbed.StartNode(t, aws.Env(), testbed.Ring(old))
	n.AwaitSlots(1)
	written := n.Seal()
	testbed.Must(t, n.Reload(n.Config(testbed.Ring(next, old.ReadOnly()))))
	ctl(t, 0, "reload", "--dry-run", "--socket", n.Socket)

	testbed.Must(t, os.WriteFile(n.ConfigFile(), n.Config(testbed.Ring(next)), 0o600))
	_, problem := ctl(t, exitFailed, "reload", "--dry-run", "--socket", n.Socket)
	wantText(t, problem, "strands", old.AWS.Key, "decryptOnly")
	ctl(t, 0, "status", "--socket", n.Socket)

	_, problem = ctl(t, exitFailed, "reload", "--socket", n.Socket)
	wantText(t, problem, "strands", old.AWS.Key, "retired")
	n.Await("logs it", n.Logged("error", "strands", old.AWS.Key))
	ctl(t, exitFailed, "status", "--socket", n.Socket)
	testbed.Must(t, n.Opens(written))
}

func TestOverlappingReloadsEachGetTheirOwnVerdict(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	old, next := awsKey(aws, "old"), awsKey(aws, "next")
	n := testbed.StartNode(t, aws.Env(), testbed.Ring(old))
	keyID := n.AwaitSlots(1)
	written := n.Seal()
	testbed.Must(t, os.WriteFile(n.ConfigFile(), n.Config(testbed.Ring(next)), 0o600))
	aws.SetLatency(20 * time.Millisecond)
	verdicts := make([]error, 6)
	var all sync.WaitGroup
	for i := range verdicts {
		all.Go(func() { verdicts[i] = admin.Reload(t.Context(), n.Socket, i%2 == 0) })
	}
	all.Wait()
	for _, verdict := range verdicts {
		wantText(t, fmt.Sprint(verdict), "strands", old.AWS.Key)
	}
	testbed.Must(t, n.KeyID(func(id string) bool { return id == keyID })())
	testbed.Must(t, n.Opens(written))
}

func TestEachBackendsPolicyIsShownAndExitIsNotHandedOn(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	old, standby, next := awsKey(aws, "old"), awsKey(aws, "standby"), awsKey(aws, "next")
	n := testbed.StartNode(t, aws.Env(), testbed.Ring(old, standby, next))
	n.AwaitSlots(3)
	wantPolicies := func(want string) {
		t.Helper()
		var got []string
		for _, b := range ctlJSON[shownStatus](t, 0, "status", "--socket", n.Socket).Backends {
			got = append(got, b.OnAccessDenied)
		}
		if strings.Join(got, ",") != want {
			t.Errorf("the policies are %q, want %s", got, want)
		}
	}
	wantPolicies("exit,failover,failover")
	out, _ := ctl(t, 0, "status", "--socket", n.Socket)
	wantText(t, out, "IF DENIED", "exit", "failover")

	refusal := n.Reload(n.Config(testbed.Ring(old.ReadOnly(), standby, next)))
	wantText(t, fmt.Sprint(refusal), "backend standby", "onAccessDenied")
	out, _ = ctl(t, 0, "validate", n.ConfigFile())
	wantText(t, out, "old on "+n.Socket+": decryptOnly\n", "onAccessDenied: exit", "onAccessDenied: failover")

	standby.OnAccessDenied, next.OnAccessDenied = "failover", "exit"
	testbed.Must(t, n.Reload(n.Config(testbed.Ring(old.ReadOnly(), standby, next))))
	n.AwaitSlots(2)
	wantPolicies(",failover,exit")
}

func TestDamageFailsStatusAndThrottlingDoesNot(t *testing.T) {
	t.Parallel()
	aws := startAWS(t)
	ring := testbed.Ring(awsKey(aws, "primary"))
	n := testbed.StartNode(t, aws.Env(), ring)
	n.AwaitSlots(1)
	written := n.Seal()
	n.Restart(ring)
	n.AwaitSlots(1)
	aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle())
	if _, err := n.Decrypt(t.Context(), written.V2); err == nil {
		t.Fatal("the data opens while KMS throttles")
	}
	testbed.Must(t, n.Gauge(0, "kms_gateway_unreadable_keys"))
	aws.ClearFaults()
	n.Await("reads again", func() error { return n.Opens(written) })
	ctl(t, 0, "status", "--socket", n.Socket)

	written.V2.Ciphertext[len(written.V2.GetCiphertext())-1] ^= 1
	if _, err := n.Decrypt(t.Context(), written.V2); err == nil {
		t.Fatal("damaged data opens")
	}
	out, _ := ctl(t, exitFailed, "status", "--socket", n.Socket)
	wantText(t, out, "UNREADABLE", "damaged")
	testbed.Must(t, n.Gauge(1, "kms_gateway_unreadable_keys"))
}

func TestStatusTellsADenialOnceAndAfterTheExit(t *testing.T) {
	t.Parallel()
	const mark = "words of the key service"
	aws := startAWS(t)
	denial := fakeaws.ErrorCode(http.StatusBadRequest, "AccessDeniedException", "\x1b[2J"+mark)
	ring := testbed.Ring(awsKey(aws, "primary"))
	ring.AccessDeniedGrace = "1h"
	aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, denial)
	n := testbed.StartNode(t, aws.Env(), ring)
	n.Await("is denied", n.Unhealthy(mark))
	wantOnce := func(parts ...string) {
		t.Helper()
		out, problem := ctl(t, exitFailed, "status", "--socket", n.Socket)
		all := out + problem
		wantText(t, all, parts...)
		if strings.Count(all, mark) != 1 || strings.Contains(all, "\x1b") || strings.Contains(all, "check the path") {
			t.Errorf("want the service's words once, with no escape:\n%q", all)
		}
	}
	wantOnce("Cannot serve")

	aws.ClearFaults()
	ring.AccessDeniedGrace, ring.ProbeInterval = "0s", "1s"
	n.Restart(ring)
	n.AwaitSlots(1)
	aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, denial)
	n.WantExit(77)
	wantOnce("status 77", ring.Backends[0].AWS.Key)

	aws.ClearFaults()
	n.Restart(ring)
	n.AwaitSlots(1)
	n.Stop()
	_, problem := ctl(t, exitFailed, "status", "--socket", n.Socket)
	wantText(t, problem, "check the path")
}
