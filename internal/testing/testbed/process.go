package testbed

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// Process is a child that is killed when its test ends. A failed test shows
// some of its output, and a data race in it fails the test.
type Process struct {
	t              testing.TB
	name           string
	cmd            *exec.Cmd
	stdout, stderr lockedBuffer
	done           chan struct{}
}

// Start runs a program with PATH, GODEBUG, an empty HOME and env, and no other
// variable. A later entry of env replaces an earlier one.
func Start(t testing.TB, path string, args, env []string) *Process {
	t.Helper()
	p := &Process{t: t, name: filepath.Base(path), cmd: exec.Command(path, args...), done: make(chan struct{})}
	p.cmd.Dir = t.TempDir()
	p.cmd.Env = append([]string{
		"PATH=" + os.Getenv("PATH"), "GODEBUG=" + os.Getenv("GODEBUG"), "HOME=" + p.cmd.Dir, "GORACE=atexit_sleep_ms=0",
		procVariable + "=" + p.cmd.Dir,
	}, env...)
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	p.cmd.WaitDelay = 5 * time.Second
	Must(t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // ProcessState has the outcome.
		close(p.done)
	}()
	t.Cleanup(func() {
		p.Kill()
		if strings.Contains(p.Stderr(), "WARNING: DATA RACE") {
			t.Errorf("%s has a data race:\n%s", p.name, p.Stderr())
		}
		if t.Failed() {
			t.Logf("%s %q\nstdout:\n%s\nstderr:\n%s", p.name, args, excerpt(p.Stdout()), excerpt(p.Stderr()))
		}
	})
	return p
}

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Output returns Stdout followed by Stderr.
func (p *Process) Output() string { return p.Stdout() + p.Stderr() }

// Running reports whether the process has not exited.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Signal sends a signal, and ends the test if the process is gone.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil {
		p.t.Fatalf("signal %s: %v", p.name, err)
	}
}

// Wait returns the exit status, or -1 if a signal ended the process.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		p.t.Fatalf("%s has not exited after %s", p.name, Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// WantExit waits for the process and demands an exit status.
func (p *Process) WantExit(want int) {
	p.t.Helper()
	if got := p.Wait(); got != want {
		p.t.Fatalf("%s exited with status %d, want %d", p.name, got, want)
	}
}

// Stop sends SIGTERM and demands exit status 0.
func (p *Process) Stop() {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	p.WantExit(0)
}

// Kill ends the process as a crash would, and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // It may have exited.
	<-p.done
}

// Await is Eventually, but gives up as soon as the process exits.
func (p *Process) Await(what string, check func() error) {
	p.t.Helper()
	Eventually(p.t, p.name+" "+what, func() error {
		p.t.Helper()
		if !p.Running() {
			p.t.Fatalf("%s exited with status %d before it %s", p.name, p.Wait(), what)
		}
		return check()
	})
}

// excerpt keeps the start too, where a Go program that crashes says why.
func excerpt(output string) string {
	const first, last = 10, 25
	lines := strings.Split(output, "\n")
	if len(lines) > first+last {
		lines = slices.Replace(lines, first, len(lines)-last, "…")
	}
	return strings.Join(lines, "\n")
}

type lockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}

// PID returns the process's id.
func (p *Process) PID() int { return p.cmd.Process.Pid }
