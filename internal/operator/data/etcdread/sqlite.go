package etcdread

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	_ "modernc.org/sqlite" // The driver, in pure Go.
)

// kine keeps each write as a row whose id is its revision. A row also has a copy of the value that it replaced,
// which outlives the compaction of that value's own row. The query uses no index, since one may be damaged.
const kineRows = `
	SELECT id, name, deleted, value,
		CASE WHEN NOT EXISTS (SELECT 1 FROM kine AS earlier WHERE earlier.id = k.prev_revision) THEN old_value END
	FROM kine AS k ORDER BY id DESC`

// kineFile is the SQLite file of kine, which stands in for etcd in k3s.
type kineFile struct {
	db *sql.DB
	// tx shows one state of a file that k3s is still writing.
	tx        *sql.Tx
	walSHA256 string
}

func (s *Snapshot) openSQLite() error {
	s.kine = &kineFile{}
	if err := s.kine.open(s.path); err != nil {
		return s.refuseSQLite(err)
	}
	var tables int
	err := s.kine.tx.QueryRow(`SELECT count(*) FROM sqlite_schema WHERE type = 'table' AND name = 'kine'`).Scan(&tables)
	if err != nil {
		return s.refuseSQLite(err)
	}
	if tables == 0 {
		return fmt.Errorf("%s is an SQLite database, but has no table kine; "+
			"give server/db/state.db of k3s, with its -wal file beside it", s.path)
	}
	var verdict string
	err = s.kine.tx.QueryRow(`PRAGMA quick_check(1)`).Scan(&verdict)
	s.damaged = err != nil || verdict != "ok"
	return nil
}

func (s *Snapshot) refuseSQLite(cause error) error {
	return fmt.Errorf("cannot read the SQLite file %s: %w; copy it again, with its -wal file, to a writable folder",
		s.path, cause)
}

func (k *kineFile) open(path string) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	// SQLite looks for the write-ahead log beside a link's target.
	path, err = filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	options := "mode=ro&_pragma=busy_timeout(5000)"
	k.walSHA256, err = hashOfFile(path + "-wal")
	if errors.Is(err, fs.ErrNotExist) {
		// kine does not have the file open. This keeps SQLite from making files beside it.
		options = "mode=ro&immutable=1"
	} else if err != nil {
		return err
	}
	k.db, err = sql.Open("sqlite", (&url.URL{Scheme: "file", Path: path, RawQuery: options}).String())
	if err != nil {
		return err
	}
	k.tx, err = k.db.Begin()
	return err
}

func hashOfFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	return hashOf(file)
}

func (k *kineFile) close() {
	if k.tx != nil {
		_ = k.tx.Rollback()
	}
	if k.db != nil {
		_ = k.db.Close()
	}
}

// eachRow visits the newest records first. It stops at damage, since SQLite cannot go past that.
func (s *Snapshot) eachRow(ctx context.Context, visit func(Record) error) error {
	damage := func() error {
		if err := ctx.Err(); err != nil {
			return err
		}
		s.damaged = true
		return visit(Record{Key: "(the rest of the database)", Damaged: true})
	}
	rows, err := s.kine.tx.QueryContext(ctx, kineRows)
	if err != nil {
		return damage()
	}
	defer rows.Close()
	seen := map[keyDigest]bool{}
	for rows.Next() {
		var row kineRow
		if err := rows.Scan(&row.id, &row.name, &row.deleted, &row.value, &row.compactedValue); err != nil {
			return damage()
		}
		s.revision = max(s.revision, row.id)
		s.progress(s.revision-row.id, s.revision)
		sum := sha256.Sum256([]byte(row.name))
		key := keyDigest(sum[:])
		for _, record := range row.records(seen[key]) {
			if err := cmp.Or(ctx.Err(), visit(record)); err != nil {
				return err
			}
		}
		seen[key] = true
	}
	if rows.Err() != nil {
		return damage()
	}
	return nil
}

type kineRow struct {
	id, deleted int64
	name        string
	value       []byte
	// compactedValue is the value that this row replaced, if no other row has it.
	compactedValue []byte
}

func (r kineRow) records(replaced bool) []Record {
	var records []Record
	// The row of a deletion only repeats the value that it replaced.
	if r.deleted == 0 {
		records = append(records, Record{Key: r.name, Value: r.value, Old: replaced})
	}
	if len(r.compactedValue) > 0 {
		records = append(records, Record{Key: r.name, Value: r.compactedValue, Old: true})
	}
	return records
}
