//go:build limits

package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestLimitsOfRecover(t *testing.T) {
	const objects, mostMiB = 500_000, 64
	program := buildAsReleased(t)
	k, other, store := newOfflineKeys(t), newOfflineKeys(t), fake.New(t)
	p := fake.KMS(t, "p", fake.Seed, k.v2)
	for i := range objects {
		store.Secret(fmt.Sprint("secret-", i), p)
	}
	in := store.Compact().Save()
	toSnapshot := func() []string {
		return []string{"--to-snapshot", filepath.Join(t.TempDir(), "new.db"), "--new-config", other.config}
	}
	for _, c := range []struct {
		name, identity string
		exit           int
		more           []string
	}{
		{"a drill", k.identity, 0, nil},
		{"a drill with a wrong key", other.identity, exitFailed, nil},
		{"a new snapshot", k.identity, 0, toSnapshot()},
		{"a new snapshot with a wrong key", other.identity, exitFailed, toSnapshot()},
	} {
		args := []string{"recover", "--output=json", "--snapshot", in, "--escrow-identity", c.identity}
		run := exec.CommandContext(t.Context(), program, append(args, c.more...)...)
		began := time.Now()
		peak := peakMiB(t, run)
		t.Logf("%s: %d MiB, %s", c.name, peak, time.Since(began).Round(time.Second))
		if exit := run.ProcessState.ExitCode(); exit != c.exit || peak == 0 || peak >= mostMiB {
			t.Errorf("%s: status %d and %d MiB, want %d and under %d", c.name, exit, peak, c.exit, mostMiB)
		}
	}
}

// peakMiB runs a command, and follows its VmHWM. Its rusage would count the memory of the test that started it.
func peakMiB(t *testing.T, run *exec.Cmd) (peak int) {
	t.Helper()
	testbed.Must(t, run.Start())
	for {
		_, rest, alive := strings.Cut(contentOf(t, fmt.Sprintf("/proc/%d/status", run.Process.Pid)), "VmHWM:")
		if !alive {
			_ = run.Wait() // The caller checks the exit status.
			return peak
		}
		kib, err := strconv.Atoi(strings.Fields(rest)[0])
		testbed.Must(t, err)
		peak = kib >> 10
		time.Sleep(2 * time.Millisecond)
	}
}
