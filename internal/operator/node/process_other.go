//go:build !linux

package node

import (
	"errors"
	"net"
	"time"
)

func bootTime() time.Time { return time.Time{} }

func peerPID(*net.UnixConn) (int, error) { return 0, errors.ErrUnsupported }
