package etcdread_test

import (
	"bytes"
	"database/sql"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// kineHistory has four old values: b1, c1, d1, and e1, whose own row was compacted.
const kineHistory = `
	PRAGMA journal_mode = WAL;
	CREATE TABLE kine (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, created INTEGER, deleted INTEGER,
		create_revision INTEGER, prev_revision INTEGER, lease INTEGER, value BLOB, old_value BLOB);
	PRAGMA wal_checkpoint(TRUNCATE);
	INSERT INTO kine (id, name, deleted, prev_revision, value, old_value) VALUES
		(2, '/e', 0, 1, 'e2', 'e1'), (3, '/a', 0, 0, 'a1', NULL),
		(4, '/b', 0, 0, 'b1', NULL), (5, '/b', 0, 4, 'b2', 'b1'),
		(6, '/c', 0, 0, 'c1', NULL), (7, '/c', 1, 6, 'c1', 'c1'), (8, 'gap-8', 1, 0, NULL, NULL),
		(9, '/d', 0, 0, 'd1', NULL), (10, '/d', 1, 9, 'd1', 'd1'), (11, '/d', 0, 10, 'd2', NULL)`

func writeSQLite(t *testing.T, statements string) (string, *sql.DB) {
	path := filepath.Join(t.TempDir(), "state.db")
	db, err := sql.Open("sqlite", path)
	testbed.Must(t, err)
	t.Cleanup(func() { _ = db.Close() })
	_, err = db.ExecContext(t.Context(), statements)
	testbed.Must(t, err)
	return path, db
}

func contentOf(t *testing.T, path string) []byte {
	content, err := os.ReadFile(path)
	testbed.Must(t, err)
	return content
}

func wantKineHistory(t *testing.T, path string, unchanged ...string) {
	t.Helper()
	before := map[string][]byte{}
	for _, file := range unchanged {
		before[file] = contentOf(t, file)
	}
	got, old, err := read(t, path)
	if err != nil || old != 4 || !maps.Equal(got, map[string]string{"/a": "a1", "/b": "b2", "/d": "d2", "/e": "e2"}) {
		t.Errorf("got %v, %d old, and %v", got, old, err)
	}
	for file, content := range before {
		if !bytes.Equal(contentOf(t, file), content) {
			t.Errorf("%s has changed", file)
		}
	}
}

func TestKinesFileIsReadWithItsLogAndNotChanged(t *testing.T) {
	t.Parallel()
	path, db := writeSQLite(t, kineHistory)
	wantKineHistory(t, path, path, path+"-wal")

	copied := testbed.WriteFile(t, "a copy?#%.db", contentOf(t, path))
	testbed.Must(t, os.WriteFile(copied+"-wal", contentOf(t, path+"-wal"), 0o600))
	link := filepath.Join(t.TempDir(), "link")
	testbed.Must(t, os.Symlink(copied, link))
	wantKineHistory(t, link, copied, copied+"-wal")

	s, err := etcdread.OpenSnapshot(copied, func(int64, int64) {})
	testbed.Must(t, err)
	defer s.Close()
	testbed.Must(t, s.Each(t.Context(), func(etcdread.Record) error { return nil }))
	if got := s.Evidence(); got.Kind != etcdread.KindSQLite || got.Revision != 11 || got.WALSHA256 == "" {
		t.Errorf("got %+v", got)
	}
	if s.WriteDatabase(filepath.Join(t.TempDir(), "db")) == nil {
		t.Error("it was written as bbolt")
	}

	testbed.Must(t, db.Close())
	wantKineHistory(t, path, path)
	if files, err := os.ReadDir(filepath.Dir(path)); err != nil || len(files) != 1 {
		t.Errorf("the folder has %v (%v)", files, err)
	}
}

func TestBadSQLiteFilesAreRefused(t *testing.T) {
	t.Parallel()
	foreign, _ := writeSQLite(t, "CREATE TABLE other (a)")
	path, db := writeSQLite(t, kineHistory)
	testbed.Must(t, db.Close())
	whole := contentOf(t, path)
	zeroed := bytes.Clone(whole)
	clear(zeroed[4096:8192])
	for path, want := range map[string]string{
		foreign:                                 "no table kine",
		testbed.WriteFile(t, "a", whole[:4096]): "copy it again",
		testbed.WriteFile(t, "a", zeroed):       "is damaged",
	} {
		if _, _, err := read(t, path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
