package etcdread_test

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func gzipped(t *testing.T, content []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write(content)
	testbed.Must(t, errors.Join(err, w.Close()))
	return packed.Bytes()
}

func zipped(t *testing.T, content []byte, names ...string) []byte {
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	for _, name := range names {
		w, err := archive.Create(name)
		testbed.Must(t, err)
		_, err = w.Write(content)
		testbed.Must(t, err)
	}
	testbed.Must(t, archive.Close())
	return packed.Bytes()
}

func TestAPackedSnapshotReadsAsThePlainOneAndLeavesNoFile(t *testing.T) {
	whole, scratch := sample(t), t.TempDir()
	t.Setenv("TMPDIR", scratch)
	for _, content := range [][]byte{whole, gzipped(t, whole), zipped(t, whole, "db", "__MACOSX/._db")} {
		path := testbed.WriteFile(t, "backup", content)
		if got, _, err := read(t, path); err != nil || len(got) != 100 {
			t.Fatalf("got %d objects and %v", len(got), err)
		}
		s, err := etcdread.OpenSnapshot(path, func(int64, int64) {})
		testbed.Must(t, err)
		defer s.Close()
		if left, err := os.ReadDir(scratch); err != nil || len(left) > 0 {
			t.Errorf("a kill would leave %v (%v)", left, err)
		}
		prefixes, err := etcdread.FindPrefixes(t.Context(), s)
		if err != nil || fmt.Sprint(prefixes) != "[/registry]" {
			t.Errorf("got %v and %v", prefixes, err)
		}
		want := etcdread.Evidence{
			Name: path, Kind: etcdread.KindSnapshot, SHA256: fmt.Sprintf("%x", sha256.Sum256(content)), Revision: 101,
		}
		if s.Evidence() != want {
			t.Errorf("got %+v, want %+v", s.Evidence(), want)
		}
		testbed.Must(t, s.WriteDatabase(path+".db"))
		database, err := os.ReadFile(path + ".db")
		testbed.Must(t, err)
		if !bytes.Equal(database, whole[:len(whole)-sha256.Size]) {
			t.Error("the database differs")
		}
	}
}

func TestAPackedFileOfAMemberMayHaveRoomToGrow(t *testing.T) {
	t.Parallel()
	whole := sample(t)
	grown := slices.Concat(whole[:len(whole)-sha256.Size], make([]byte, 16<<20))
	if got, _, err := read(t, testbed.WriteFile(t, "db.gz", gzipped(t, grown))); err != nil || len(got) != 100 {
		t.Errorf("got %d objects and %v", len(got), err)
	}
}

func TestBadArchivesAreRefused(t *testing.T) {
	t.Parallel()
	whole := sample(t)
	gz, archive, changed := gzipped(t, whole), zipped(t, whole, "db"), bytes.Clone(whole)
	changed[len(changed)-1]++
	for _, bad := range []struct {
		content []byte
		want    string
	}{
		{gz[:len(gz)-2], "truncated or damaged"},
		{archive[:len(archive)/2], "truncated or damaged"},
		{zipped(t, whole, "monday", "tuesday"), "holds 2 files"},
		{gzipped(t, nil), "not an etcd snapshot"},
		{gzipped(t, gz), "not an etcd snapshot"},
		{gzipped(t, []byte("SQLite format 3\x00")), "-wal"},
		{gzipped(t, whole[:len(whole)-4096]), "is truncated"},
		{gzipped(t, append(bytes.Clone(whole), make([]byte, 20<<20)...)), "the size that its database states"},
		{gzipped(t, changed), "fails its SHA-256 check"},
	} {
		_, _, err := read(t, testbed.WriteFile(t, "backup", bad.content))
		if err == nil || !strings.Contains(err.Error(), bad.want) {
			t.Errorf("got %v, want %q", err, bad.want)
		}
	}
}
