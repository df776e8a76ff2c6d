package store

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path/filepath"
)

const (
	// version is that of every record here.
	version = 1
	// maxLine has room for the largest header, and maxFile for a full cache.
	maxLine = 256 << 10
	maxFile = 64 << 20
)

// ErrDamaged is in the chain of the error for a file that was not read whole.
var ErrDamaged = errors.New("is damaged, or of a later release")

// Each file is lines of a CRC-32, a space, and a record in JSON. So what is left
// of a damaged file still counts, and no damage passes for a value.
type line[T any] struct {
	Version int `json:"version"`
	Record  T   `json:"record"`
}

func checksum(text []byte) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE(text)) }

func writeRecords[T any](f *folder, name string, records ...T) error {
	return f.write(name, func(file io.Writer) error {
		w := bufio.NewWriter(file)
		for _, record := range records {
			text, err := json.Marshal(line[T]{version, record})
			if err != nil {
				return err
			}
			// w keeps its first error for Flush.
			_, _ = fmt.Fprintf(w, "%s %s\n", checksum(text), text)
			clear(text)
		}
		return w.Flush()
	})
}

// readRecords returns the records that are whole, with an error if any is not.
func readRecords[T any](f *folder, name string) ([]T, error) {
	path := filepath.Join(f.path, name)
	file, err := openPrivate(path, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var records []T
	damaged := false
	lines := bufio.NewScanner(io.LimitReader(file, maxFile))
	lines.Buffer(nil, maxLine)
	for lines.Scan() {
		sum, text, _ := bytes.Cut(lines.Bytes(), []byte(" "))
		var parsed line[T]
		if string(sum) == checksum(text) && json.Unmarshal(text, &parsed) == nil && parsed.Version == version {
			records = append(records, parsed.Record)
		} else {
			damaged = true
		}
	}
	if damaged || lines.Err() != nil || len(records) == 0 {
		return records, fmt.Errorf("%s %w", path, ErrDamaged)
	}
	return records, nil
}
