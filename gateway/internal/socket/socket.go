// Package socket opens a Unix socket that only the right peers can use, and
// that never takes the place of a live socket or of a file.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// dirMode is for the directories that we make. The socket's own mode guards it.
const dirMode = 0o755

// Options say who may connect.
type Options struct {
	Mode fs.FileMode
	// GID is the socket file's group, or -1 to leave it.
	GID int
	// AllowedUIDs, if not empty, lists the only users that are served.
	AllowedUIDs []uint32
	// Refused is told of each peer that is turned away.
	Refused func(peer net.Addr)
}

type listener struct {
	*net.UnixListener
	opts Options
	path string
	// file is the socket file that we made, in dir. Both are nil for an abstract socket.
	file, dir fs.FileInfo
	unlink    sync.Once
}

// listen opens the socket at path, or the abstract socket "@name".
func listen(ctx context.Context, path string, opts Options) (*listener, error) {
	abstract := strings.HasPrefix(path, "@")
	if abstract && len(opts.AllowedUIDs) == 0 {
		// An abstract socket has no permissions of its own.
		opts.AllowedUIDs = []uint32{0, uint32(os.Geteuid())} //nolint:gosec // A uid fits.
	}
	if len(opts.AllowedUIDs) > 0 && !canIdentifyPeers {
		return nil, errors.New("abstract sockets and allowed uids need Linux")
	}
	if !abstract {
		unlock, err := claim(ctx, path)
		if err != nil {
			return nil, err
		}
		defer unlock()
	}
	inner, err := (&net.ListenConfig{Control: startPrivate}).Listen(ctx, "unix", path)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, errInUse(path)
	case errors.Is(err, syscall.ENOENT):
		// claim has just found the directory. Only a mount outlives its deletion.
		return nil, fmt.Errorf("%w: the directory is a mount whose source was deleted; "+
			"make that directory again and restart the container", err)
	case err != nil:
		return nil, err
	}
	unix := inner.(*net.UnixListener) //nolint:forcetypeassert // The network is "unix".
	unix.SetUnlinkOnClose(false)
	l := &listener{UnixListener: unix, opts: opts, path: path}
	if abstract {
		return l, nil
	}
	if err := l.ownFile(); err != nil {
		return nil, errors.Join(fmt.Errorf("set the socket's group and mode: %w", err), l.Close())
	}
	return l, nil
}

// ownFile notes which file and directory are ours, and sets the file's group and mode.
func (l *listener) ownFile() error {
	var err error
	l.file, err = os.Lstat(l.path)
	if err != nil {
		return err
	}
	l.dir, err = os.Stat(filepath.Dir(l.path))
	if err != nil {
		return err
	}
	if l.opts.GID >= 0 {
		if err := os.Lchown(l.path, -1, l.opts.GID); err != nil {
			return err
		}
	}
	return os.Chmod(l.path, l.opts.Mode)
}

// atPath reports whether the path still leads to the file that we made.
func (l *listener) atPath() bool {
	now, err := os.Lstat(l.path)
	return err == nil && l.file != nil && os.SameFile(now, l.file)
}

func errInUse(path string) error {
	return fmt.Errorf("socket %s is in use by another process; stop that process, or listen elsewhere", path)
}

// claim removes a dead socket at path. Until unlock is called, it holds off
// other gateways, which could otherwise remove the one we are about to make.
func claim(ctx context.Context, path string) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), dirMode); err != nil {
		return nil, fmt.Errorf("make the socket's directory: %w", err)
	}
	unlock = lockDir(ctx, filepath.Dir(path))
	if err := removeDead(ctx, path); err != nil {
		unlock()
		return nil, err
	}
	return unlock, nil
}

// lockDir does its best: a directory that cannot be locked must not stop us.
func lockDir(ctx context.Context, path string) (unlock func()) {
	dir, err := os.Open(path)
	if err != nil {
		return func() {}
	}
	for range 50 {
		err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			break
		}
		pause.For(ctx, 10*time.Millisecond)
	}
	return func() { _ = dir.Close() }
}

func removeDead(ctx context.Context, path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%s exists and is not a socket; move it away, or listen elsewhere", path)
	}
	conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "unix", path)
	switch {
	case err == nil:
		_ = conn.Close()
		return errInUse(path)
	case !errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("cannot tell whether socket %s is in use (%w); remove it if it is not", path, err)
	}
	return os.Remove(path)
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		who := identify(conn)
		if len(l.opts.AllowedUIDs) == 0 || (who.known && slices.Contains(l.opts.AllowedUIDs, who.uid)) {
			return &peerConn{conn, who}, nil
		}
		_ = conn.Close()
		l.opts.Refused(who)
	}
}

// Close removes the socket file, unless another plugin has replaced it.
func (l *listener) Close() error {
	l.unlink.Do(func() {
		if l.atPath() {
			_ = os.Remove(l.path)
		}
	})
	return l.UnixListener.Close()
}

// peer is the process at the other end, in the shape of an address.
type peer struct {
	known bool
	uid   uint32
	pid   int32
}

func (peer) Network() string { return "unix" }

func (p peer) String() string {
	if !p.known {
		return "unknown"
	}
	return fmt.Sprintf("uid=%d pid=%d", p.uid, p.pid)
}

// Process is what can be seen of a peer's process.
type Process struct {
	// Name is empty if the process is in another PID namespace.
	Name string
	// StartedAfter is its start if it has a Name, and otherwise the machine's.
	StartedAfter time.Time
}

// ProcessOf takes the RemoteAddr of a connection.
func ProcessOf(addr net.Addr) Process {
	who, _ := addr.(peer)
	return inspect(int(who.pid))
}

type peerConn struct {
	*net.UnixConn
	peer peer
}

func (c *peerConn) RemoteAddr() net.Addr { return c.peer }
