package etcdread

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

const (
	// A database is a whole number of sectors. "etcdctl snapshot save" appends its SHA-256.
	sectorSize = 512

	anotherCopy  = "use another copy or an earlier backup"
	giveSnapshot = `give a file from "etcdctl snapshot save", member/snap/db of a stopped etcd, or state.db of k3s`
)

// Snapshot is a backup, the database of a stopped member, or kine's SQLite file, open for reading.
type Snapshot struct {
	path     string
	file     *os.File
	db       *bolt.DB
	tx       *bolt.Tx
	progress Progress
	// kine is set for an SQLite file, in place of db and tx.
	kine *kineFile

	records   bucket
	compacted uint64
	revision  int64
	sha256    string
	// size leaves out the hash that a snapshot ends in.
	size int64

	badSum, damaged bool
}

// Damage is not nil if the file fails its checksum, or Each has met damage.
// Most of the file may still be read.
func (s *Snapshot) Damage() error {
	if s.badSum {
		return fmt.Errorf("%s is damaged: it fails its SHA-256 check; %s", s.path, anotherCopy)
	} else if s.damaged {
		return fmt.Errorf("%s is damaged; %s", s.path, anotherCopy)
	}
	return nil
}

// OpenSnapshot unpacks gzip and zip. It refuses a file that is truncated or not etcd's.
func OpenSnapshot(path string, progress Progress) (*Snapshot, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%w; %s", err, giveSnapshot)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file; %s", path, giveSnapshot)
	case info.Size() == 0:
		return nil, fmt.Errorf("%s is empty; %s", path, giveSnapshot)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	s := &Snapshot{path: path, file: file, progress: progress}
	if err := s.open(info.Size()); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Snapshot) open(size int64) error {
	head := make([]byte, headSize)
	_, err := s.file.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	s.sha256, err = hashOf(io.NewSectionReader(s.file, 0, size))
	if err != nil {
		return err
	}
	kind := formatOf(head)
	switch kind {
	case formatSQLite:
		return s.openSQLite()
	case formatZstd, formatXz:
		return fmt.Errorf("%s is compressed with %s; unpack it first", s.path, kind)
	case formatGzip, formatZip:
		unpacked, err := unpack(io.NewSectionReader(s.file, 0, size), kind, maxUnpacked)
		if err != nil {
			return fmt.Errorf("%s is compressed with %s, but %w", s.path, kind, err)
		}
		_ = s.file.Close()
		s.file = unpacked
	case formatBolt, formatUnknown:
	}
	return s.openEtcd(kind)
}

func (s *Snapshot) openEtcd(kind format) (err error) {
	info, err := s.file.Stat()
	if err != nil {
		return err
	}
	size, tail := info.Size(), info.Size()%sectorSize
	s.size = size - tail
	// On a damaged page bbolt panics, or reads outside the mapped file.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			s.damaged = true
			err = s.Damage()
		}
	}()
	sameFile := func(string, int, os.FileMode) (*os.File, error) { return s.file, nil }
	s.db, err = bolt.Open(s.path, 0, &bolt.Options{ReadOnly: true, Timeout: time.Second, OpenFile: sameFile})
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return fmt.Errorf(`%s is in use by a running etcd; read that with --endpoints, or run "etcdctl snapshot save"`,
			s.path)
	case err != nil && kind == formatUnknown:
		return fmt.Errorf("%s is not an etcd snapshot; %s", s.path, giveSnapshot)
	case err != nil:
		return fmt.Errorf("%s is truncated or damaged (%w); copy it again", s.path, err)
	}
	s.tx, err = s.db.Begin(false)
	if err != nil {
		return fmt.Errorf("read %s: %w", s.path, err)
	}
	switch {
	case size < s.tx.Size():
		return fmt.Errorf("%s is truncated: it has %d of at least %d bytes; copy it again", s.path, size, s.tx.Size())
	case tail != 0 && tail != sha256.Size:
		return fmt.Errorf("%s is truncated, or has bytes added at its end; copy it again", s.path)
	}
	if err := s.findBuckets(); err != nil || tail == 0 {
		return err
	}
	return s.checkSum()
}

func (s *Snapshot) findBuckets() error {
	var meta bucket
	w := s.newWalk(func(int64, int64) {})
	w.damage = func(string) error { s.damaged = true; return nil }
	w.entry = func(name, value []byte) error {
		switch string(name) {
		case recordBucket:
			s.records = value
		case "meta":
			meta = value
		}
		return nil
	}
	_ = w.walk(uint64(s.tx.Cursor().Bucket().Root()), nil) // Neither function fails.
	if s.records == nil {
		return cmp.Or(s.Damage(), fmt.Errorf("%s is a bbolt database, but not an etcd snapshot; %s",
			s.path, giveSnapshot))
	} else if meta == nil {
		return nil
	}
	w.entry = func(key, revision []byte) error {
		if string(key) == "finishedCompactRev" && len(revision) == revisionSize {
			s.compacted = binary.BigEndian.Uint64(revision)
		}
		return nil
	}
	return w.bucket(meta)
}

func (s *Snapshot) checkSum() error {
	want := make([]byte, sha256.Size)
	got, err := hashOf(io.NewSectionReader(s.file, 0, s.size))
	if err == nil {
		_, err = s.file.ReadAt(want, s.size)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", s.path, err)
	}
	s.badSum = got != fmt.Sprintf("%x", want)
	return nil
}

func hashOf(r io.Reader) (string, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, r)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

// WriteDatabase writes the plain bbolt file to a new path, without the hash that a snapshot ends in.
func (s *Snapshot) WriteDatabase(path string) error {
	if s.kine != nil {
		return fmt.Errorf("%s is an SQLite file, and only an etcd snapshot can be written again", s.path)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, io.NewSectionReader(s.file, 0, s.size))
	return errors.Join(err, file.Close())
}

// Close releases the file. Nothing was written, so nothing can fail that matters.
func (s *Snapshot) Close() {
	if s.kine != nil {
		s.kine.close()
	}
	if s.tx != nil {
		_ = s.tx.Rollback()
	}
	if s.db != nil {
		_ = s.db.Close()
	}
	_ = s.file.Close()
}
