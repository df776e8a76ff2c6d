package testbed

import (
	"os"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"
)

// The gateway's memory, in MiB: the cap that the manual advises, and what it may have resident under any load.
const (
	memoryCap  = 160
	memoryPeak = 128
)

// untouched is the buffer, in MiB, that each Go program maps for FIPS mode. Outside that mode it
// takes no memory, so RLIMIT_DATA counts it and a container's limit does not.
const untouched = 32

// CapMemory has the kernel refuse the process more writable memory than the manual's cap, and checks its
// peak when the test ends. It needs a build without the race detector or cgo, which map far more.
func (p *Process) CapMemory() {
	p.t.Helper()
	const mapped = (memoryCap + untouched) << 20
	limit := unix.Rlimit{Cur: mapped, Max: mapped}
	Must(p.t, unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_DATA, &limit, nil))
	p.t.Cleanup(func() {
		peak := p.MemoryMiB("VmHWM")
		p.t.Logf("peak resident memory: %.0f MiB", peak)
		if peak == 0 || peak > memoryPeak {
			p.t.Errorf("the process has died, or has passed %d MiB", memoryPeak)
		}
	})
}

// MemoryMiB returns a field of the process's status in /proc, or 0 if it has exited.
func (p *Process) MemoryMiB(field string) float64 {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(p.cmd.Process.Pid) + "/status")
	match := regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(status)
	if match == nil || !p.Running() {
		return 0
	}
	kib, _ := strconv.ParseFloat(string(match[1]), 64) // It is all digits.
	return kib / 1024
}
