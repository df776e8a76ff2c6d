package node

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// bootTime is exact, where /proc/stat has whole seconds.
func bootTime() time.Time {
	var up unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // Every kernel that Go runs on has this clock.
	return time.Now().Add(-time.Duration(up.Nano())).Round(0)
}

// peerPID returns the process that listens at the other end.
func peerPID(conn *net.UnixConn) (pid int, err error) {
	file, err := conn.File()
	if err != nil {
		return 0, err
	}
	defer file.Close()
	peer, err := unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(peer.Pid), nil
}
