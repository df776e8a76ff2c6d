package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// directSnapshot is KMS v1 in the direct format, where each object costs a call to AWS.
type directSnapshot struct {
	aws          *fakeaws.Server
	path, config string
}

const directObjects = 40

// newDirectSnapshot points this process at a stand-in, so its test cannot be parallel.
func newDirectSnapshot(t *testing.T) directSnapshot {
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
			testbed.Must(t, os.Unsetenv(name))
		}
	}
	for _, entry := range aws.Env() {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	key := aws.CreateKey(fakeaws.KeySpec{})
	backend, err := awskms.New(awskms.Config{Key: key.ARN})
	testbed.Must(t, err)
	defer backend.Close()
	store := fake.New(t)
	for i := range directObjects {
		store.Secret(fmt.Sprint(i), fake.KMS(t, "p", fake.GCM, fake.Direct(t, true, backend)))
	}
	return directSnapshot{aws, store.Save(), directConfig(t, key)}
}

func directConfig(t *testing.T, key fakeaws.Key) string {
	return testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
		"version: 1\nkeyrings: [{listen: /run/kms.sock, format: direct, backends: [{name: a, aws: {key: %q}}]}]",
		key.ARN))
}

// throttleAfter throttles every call for a while, once AWS has had so many more of op.
func (s directSnapshot) throttleAfter(t *testing.T, op fakeaws.Op, calls int) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	calls += s.aws.Calls(op, fakeaws.AnyRegion)
	s.aws.SetLatency(20 * time.Millisecond)
	running.Go(func() {
		for s.aws.Calls(op, fakeaws.AnyRegion) < calls {
			if !pause.For(t.Context(), time.Millisecond) {
				return
			}
		}
		s.aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().Only(op))
		pause.For(t.Context(), 2*time.Second)
		s.aws.ClearFaults()
	})
}

func TestAThrottledRecoverFinishes(t *testing.T) {
	for name, throttle := range map[string]func(*testing.T, directSnapshot){
		"a share": func(_ *testing.T, s directSnapshot) {
			s.aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle().ForShare(0.5, 1))
		},
		"a burst": func(t *testing.T, s directSnapshot) { s.throttleAfter(t, fakeaws.Decrypt, 10) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newDirectSnapshot(t)
			throttle(t, s)
			r := ctlJSON[recovery.Report](t, 0, "recover", "--snapshot", s.path, "--config", s.config)
			calls := s.aws.Calls(fakeaws.Decrypt, fakeaws.AnyRegion)
			t.Logf("%d calls for %d objects", calls, directObjects)
			if r.Recovered != directObjects || calls > 10*directObjects {
				t.Errorf("after %d calls: %+v", calls, r)
			}
		})
	}
}

func TestRecoverToSnapshotWritesTheDirectFormatWhileThrottled(t *testing.T) {
	s := newDirectSnapshot(t)
	key := s.aws.CreateKey(fakeaws.KeySpec{})
	config, out := directConfig(t, key), filepath.Join(t.TempDir(), "new.db")
	s.throttleAfter(t, fakeaws.Encrypt, 10)
	r := ctlJSON[recovery.SnapshotReport](t, 0,
		"recover", "--snapshot", s.path, "--config", s.config, "--to-snapshot", out, "--new-config", config)
	if r.Encrypted != directObjects || r.Keyrings[0].KeyID != key.ARN {
		t.Errorf("got %+v", r)
	}
	ctl(t, 0, "recover", "--snapshot", out, "--config", config)
	s.aws.SetKeyState(key, fakeaws.Disabled)
	ctl(t, exitFailed, "recover", "--snapshot", out, "--config", s.config)
}

func TestRecoverToSnapshotWantsEverySlot(t *testing.T) {
	s, dir := newDirectSnapshot(t), t.TempDir()
	key := s.aws.CreateKey(fakeaws.KeySpec{})
	s.aws.SetKeyState(key, fakeaws.Disabled)
	config := testbed.WriteFile(t, "new.yaml", fmt.Appendf(nil, `version: 1
keyrings:
  - listen: /run/kms.sock
    backends: [{name: primary, local: {keyFile: %q}}, {name: standby, aws: {key: %q}}]
`, newOfflineKeys(t).keyFile, key.ARN))
	_, problem := ctl(t, exitFailed, "recover", "--snapshot", s.path, "--config", s.config,
		"--to-snapshot", filepath.Join(dir, "new.db"), "--new-config", config)
	wantText(t, problem, "every backend must hold a slot, and standby does not")
	wantFiles(t, dir, 0)
}
