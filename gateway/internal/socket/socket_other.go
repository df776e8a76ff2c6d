//go:build !linux

package socket

import (
	"net"
	"syscall"
)

const canIdentifyPeers = false

func startPrivate(string, string, syscall.RawConn) error { return nil }

func identify(*net.UnixConn) peer { return peer{} }

func inspect(int) Process { return Process{} }
