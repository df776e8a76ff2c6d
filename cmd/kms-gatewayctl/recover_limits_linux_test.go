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

func TestLimitsOfAuditAndRecover(t *testing.T) {
	const objects, mostMiB = 500_000, 64
	program := buildAsReleased(t)
	k, other, store := newOfflineKeys(t), newOfflineKeys(t), fake.New(t)
	p := fake.KMS(t, "p", fake.Seed, k.v2)
	for i := range objects {
		store.Secret(fmt.Sprint("secret-", i), p)
	}
	in := store.Compact().Save()
	drill := func(identity string) []string { return []string{"recover", "--escrow-identity", identity} }
	toSnapshot := func(identity string) []string {
		path := filepath.Join(t.TempDir(), "new.db")
		return append(drill(identity), "--to-snapshot", path, "--new-config", other.config)
	}
	for _, c := range []struct {
		name string
		exit int
		args []string
	}{
		{"an audit", 0, []string{"audit", "--config", k.config}},
		{"a drill", 0, drill(k.identity)},
		{"a drill with a wrong key", exitFailed, drill(other.identity)},
		{"a new snapshot", 0, toSnapshot(k.identity)},
		{"a new snapshot with a wrong key", exitFailed, toSnapshot(other.identity)},
	} {
		run := exec.CommandContext(t.Context(), program, append(c.args, "--output=json", "--snapshot", in)...)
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
