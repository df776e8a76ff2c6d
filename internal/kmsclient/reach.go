package kmsclient

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"syscall"
	"time"
)

// Reach reports why socket cannot be connected to, with the cure. gRPC would
// reduce the cause to a string.
func Reach(ctx context.Context, socket string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", Address(socket))
	if err == nil {
		return conn.Close()
	}
	if exit, ok := readExit(socket); ok {
		return fmt.Errorf("the gateway on %s is down: at %s it exited with status %d: %s",
			socket, exit.At.UTC().Format(time.RFC3339), exit.Status, exit.Reason)
	}
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run as the plugin's user or group", err)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w; check the path, and run this on the plugin's node", err)
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w; nothing listens there, so start the plugin or read its log", err)
	}
	return err
}
