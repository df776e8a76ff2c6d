package recovery

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"strings"
)

// maxSegment leaves room for an extension in a file name of 255 bytes.
const maxSegment = 240

// Folder is a private folder that nothing is written outside of.
type Folder struct{ root *os.Root }

// NewFolder makes a folder, or takes an empty one, and closes it to other users.
func NewFolder(dir string) (*Folder, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	entries, err := fs.ReadDir(root.FS(), ".")
	if err == nil && len(entries) > 0 {
		err = fmt.Errorf("%s is not empty; give a new folder, so that nothing is overwritten or mixed up", dir)
	}
	if err == nil {
		err = root.Chmod(".", 0o700)
	}
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return &Folder{root}, nil
}

// Close releases the folder.
func (f *Folder) Close() error { return f.root.Close() }

// write never replaces a file, and leaves no partial one.
func (f *Folder) write(object, extension string, content []byte) error {
	name := fileName(object) + extension
	if err := f.root.MkdirAll(path.Dir(name), 0o700); err != nil {
		return err
	}
	file, err := f.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	err = errors.Join(err, file.Close())
	if err != nil {
		return errors.Join(err, f.root.Remove(name))
	}
	return nil
}

// fileName gives each object a path of its own, whatever its name holds.
func fileName(object string) string {
	segments := strings.Split(object, "/")
	for i, segment := range segments {
		safe := url.PathEscape(segment)
		if safe == "" || safe == "." || safe == ".." {
			safe = "%" + safe
		} else if len(safe) > maxSegment {
			sum := sha256.Sum256([]byte(segment))
			safe = fmt.Sprintf("%.200s%%%x", safe, sum[:16])
		}
		segments[i] = safe
	}
	return strings.Join(segments, "/")
}
