package rewrite

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	bolt "go.etcd.io/bbolt"
)

// fillPercent is etcd's own for records, which are only ever appended.
const fillPercent = 0.9

// Draft is a snapshot that does not have its name yet. It starts empty, so
// nothing in the free pages of another database reaches it.
type Draft struct {
	// folder is beside out, and closed to other users.
	out, folder string
}

// NewDraft refuses an out that exists. The caller closes the draft.
func NewDraft(out string) (*Draft, error) {
	_, err := os.Lstat(out)
	if err == nil {
		return nil, fmt.Errorf("%s exists, and is never overwritten; name a new file", out)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	folder, err := os.MkdirTemp(filepath.Dir(out), ".recover-")
	if err != nil {
		return nil, fmt.Errorf("cannot write beside %s: %w", out, err)
	}
	return &Draft{out, folder}, nil
}

// Path is where the draft can be read after Finish.
func (d *Draft) Path() string { return filepath.Join(d.folder, "draft.db") }

// Scratch returns a path for another file, which Close removes.
func (d *Draft) Scratch() string { return filepath.Join(d.folder, "scratch") }

// Put adds entries to a bucket, and makes the bucket if need be.
func (d *Draft) Put(bucket string, entries []Entry) error {
	// As in view, closing the file each time keeps its pages out of this process's memory.
	db, err := bolt.Open(d.Path(), 0o600, &bolt.Options{NoSync: true, NoGrowSync: true})
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists([]byte(bucket))
		if err != nil {
			return err
		}
		b.FillPercent = fillPercent
		for _, e := range entries {
			if err := b.Put(e.Key, e.Value); err != nil {
				return err
			}
		}
		return nil
	})
	return errors.Join(err, db.Close())
}

// Finish appends the SHA-256 that "etcdutl snapshot restore" checks, and syncs the file.
func (d *Draft) Finish() error {
	file, err := os.OpenFile(d.Path(), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	if err == nil {
		_, err = file.Write(hash.Sum(nil))
	}
	return errors.Join(err, file.Sync(), file.Close())
}

// Publish gives a finished draft its name. Unlike a rename, a link never replaces a file.
func (d *Draft) Publish() error {
	if err := os.Link(d.Path(), d.out); err != nil {
		return fmt.Errorf("%w; name a new file, on a file system that has hard links", err)
	}
	parent, err := os.Open(filepath.Dir(d.out))
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

// Close removes all but what was published.
func (d *Draft) Close() { _ = os.RemoveAll(d.folder) }
