package socket

import (
	"cmp"
	"net"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const canIdentifyPeers = true

// startPrivate makes bind create the file as 0600, so that nobody connects
// before its mode is set. Unlike the umask, this affects nothing else.
func startPrivate(_, _ string, c syscall.RawConn) error {
	var chmodErr error
	err := c.Control(func(fd uintptr) { chmodErr = syscall.Fchmod(int(fd), 0o600) })
	return cmp.Or(err, chmodErr)
}

func identify(conn *net.UnixConn) (who peer) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return who
	}
	_ = raw.Control(func(fd uintptr) {
		cred, err := syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
		if err == nil {
			who = peer{known: true, uid: cred.Uid, pid: cred.Pid}
		}
	})
	return who
}

// clockTick is the unit of times in /proc, on every architecture.
const clockTick = 10 * time.Millisecond

func inspect(pid int) Process {
	// In this order, a pause between the two readings makes the start seem earlier.
	now := time.Now()
	var uptime unix.Timespec
	if unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) != nil {
		return Process{}
	}
	found := Process{StartedAfter: now.Add(-time.Duration(uptime.Nano()))}
	process, err := procfs.NewProc(pid)
	if err != nil {
		return found
	}
	if stat, err := process.Stat(); err == nil {
		sinceBoot := time.Duration(stat.Starttime) * clockTick //nolint:gosec // It counts hundredths of a second.
		found = Process{Name: stat.Comm, StartedAfter: found.StartedAfter.Add(sinceBoot)}
	}
	return found
}
