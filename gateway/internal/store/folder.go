// Package store keeps what a keyring remembers across restarts: headers in
// stateDir, and KEKs in keyCacheDir. docs/reference/formats.md has the files.
//
// Only a rescued KEK is needed to open data. Each failure is returned for the
// keyring to report and live with. No type here is safe for concurrent use.
package store

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/kmsgateway/kms-gateway/internal/atomicfile"
)

// ErrInUse is in the chain of the error for a folder that another process holds.
var ErrInUse = errors.New("another gateway is using it")

// folder is one keyring's part of a directory.
type folder struct {
	root, path string
	// claimed is the open folder. Its lock keeps other processes out.
	claimed *os.File
}

func newFolder(root, socket string) folder {
	sum := sha256.Sum256([]byte(socket))
	return folder{root: root, path: filepath.Join(root, fmt.Sprintf("keyring-%x", sum[:8]))}
}

// Path returns the folder's place.
func (f *folder) Path() string { return f.path }

// isClaimed reports whether the folder that was claimed is still in its place.
func (f *folder) isClaimed() bool {
	if f.claimed == nil {
		return false
	}
	ours, err := f.claimed.Stat()
	if err != nil {
		return false
	}
	present, err := os.Stat(f.path)
	return err == nil && os.SameFile(ours, present)
}

// Claim makes the folder if need be, and takes it for this process.
func (f *folder) Claim() error {
	if f.isClaimed() {
		return nil
	}
	f.Release()
	if err := os.MkdirAll(f.root, 0o700); err != nil {
		return err
	}
	if err := checkRoot(f.root); err != nil {
		return err
	}
	if err := os.Mkdir(f.path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	dir, err := openPrivate(f.path, fs.ModeDir)
	if err != nil {
		return err
	}
	err = syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		err = fmt.Errorf("%s: %w; give each gateway a directory of its own", f.path, ErrInUse)
	}
	if err != nil {
		return errors.Join(err, dir.Close())
	}
	f.claimed = dir
	// A process that was killed while writing has left its temporary file.
	_ = f.removeAll(func(name string) bool { return strings.HasPrefix(name, ".") })
	return nil
}

// Release lets another process have the folder. Its files stay in it.
func (f *folder) Release() {
	if f.claimed != nil {
		_ = f.claimed.Close() // Nothing was written through it.
		f.claimed = nil
	}
}

// checkRoot refuses a directory in which others could replace the folder.
func checkRoot(root string) error {
	info, err := os.Stat(root)
	if err != nil {
		return err
	}
	if info.Mode().Perm()&0o022 != 0 && info.Mode()&fs.ModeSticky == 0 {
		return fmt.Errorf("others can write to %s; run chmod go-w on it, or name a new directory inside it", root)
	}
	return nil
}

// openPrivate opens a file or a folder that only this user can have written.
func openPrivate(path string, kind fs.FileMode) (*os.File, error) {
	// O_NONBLOCK is for a named pipe in its place.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	switch {
	case err != nil:
	case info.Mode().Type() != kind:
		err = fmt.Errorf("%s is not what the gateway put there; remove it", path)
	case int(statOf(info).Uid) != os.Geteuid() || info.Mode().Perm()&0o022 != 0:
		err = fmt.Errorf("%s belongs to another user, or others can write to it; remove it", path)
	default:
		return file, nil
	}
	return nil, errors.Join(err, file.Close())
}

func statOf(info fs.FileInfo) *syscall.Stat_t {
	return info.Sys().(*syscall.Stat_t) //nolint:forcetypeassert // So it is on every Unix.
}

// write replaces a file as a whole, or not at all.
func (f *folder) write(name string, fill func(io.Writer) error) error {
	if err := f.Claim(); err != nil {
		return err
	}
	// The next claim removes what a crash leaves here.
	if err := atomicfile.Write(filepath.Join(f.path, name), 0o600, fill); err != nil {
		return err
	}
	return f.claimed.Sync()
}

// checkWritable proves that a file can be made and filled.
func (f *folder) checkWritable() error {
	if err := f.Claim(); err != nil {
		return err
	}
	err := os.WriteFile(filepath.Join(f.path, ".trial"), []byte("trial"), 0o600)
	return cmp.Or(err, f.remove(".trial"))
}

func (f *folder) remove(name string) error {
	err := os.Remove(filepath.Join(f.path, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (f *folder) removeAll(match func(name string) bool) error {
	entries, err := os.ReadDir(f.path)
	for _, entry := range entries {
		if match(entry.Name()) && err == nil {
			err = os.RemoveAll(filepath.Join(f.path, entry.Name()))
		}
	}
	return err
}
