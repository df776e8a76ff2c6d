package etcdread

import (
	"archive/zip"
	"bufio"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

const (
	// maxUnpacked is twice the size above which etcd warns of its quota.
	maxUnpacked = 16 << 30
	// spareRoom covers the 16 MiB by which bbolt grows a member's file ahead of its pages, and a snapshot's hash.
	spareRoom = 17 << 20
	// bbolt's first two pages each state the size of a page(4), and the number of pages(8).
	pageSizeAt, pageCountAt, maxPageSize = 24, 56, 64 << 10
)

var (
	errTooLarge = errors.New("it unpacks to more than 16 GiB; unpack it yourself, and give the result")
	errOverlong = errors.New("it unpacks to more than the size that its database states; " + anotherCopy)
)

// statedSize returns the size that a bbolt file claims in its first two pages.
func statedSize(head []byte) int64 {
	head = append(slices.Clip(head), make([]byte, 2*maxPageSize)...)
	order := binary.NativeEndian
	pageSize := min(int64(order.Uint32(head[pageSizeAt:])), maxPageSize)
	pages := max(order.Uint64(head[pageCountAt:]), order.Uint64(head[pageSize+pageCountAt:]))
	return pageSize * int64(min(pages, maxUnpacked)) //nolint:gosec // It is at most maxUnpacked.
}

// unpack returns the snapshot in a gzip or zip file, as a file that has no name and so ends with the process.
func unpack(packed *io.SectionReader, kind format, limit int64) (*os.File, error) {
	content, err := openPacked(packed, kind, limit)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	buffered := bufio.NewReaderSize(content, 2*maxPageSize)
	head, err := buffered.Peek(buffered.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, brokenArchive(err)
	}
	switch formatOf(head) {
	case formatBolt:
		stated := statedSize(head) + spareRoom
		file, err := copyToUnnamed(buffered, min(stated, limit))
		if errors.Is(err, errTooLarge) && stated < limit {
			return nil, errOverlong
		}
		return file, err
	case formatSQLite:
		return nil, errors.New("it holds an SQLite file; unpack that, and put its -wal file beside it")
	default:
		return nil, errors.New("what it holds is not an etcd snapshot; unpack it, and " + giveSnapshot)
	}
}

func openPacked(packed *io.SectionReader, kind format, limit int64) (io.ReadCloser, error) {
	if kind == formatGzip {
		content, err := gzip.NewReader(packed)
		if err != nil {
			return nil, brokenArchive(err)
		}
		return content, nil
	}
	archive, err := zip.NewReader(packed, packed.Size())
	if err != nil {
		return nil, brokenArchive(err)
	}
	files := slices.DeleteFunc(archive.File, func(f *zip.File) bool {
		return f.FileInfo().IsDir() || strings.HasPrefix(f.Name, "__MACOSX/")
	})
	if len(files) != 1 {
		return nil, fmt.Errorf("it holds %d files; unpack it, and give each snapshot by itself", len(files))
	}
	if files[0].FileInfo().Size() > limit {
		return nil, errTooLarge
	}
	content, err := files[0].Open()
	if err != nil {
		return nil, brokenArchive(err)
	}
	return content, nil
}

func copyToUnnamed(content io.Reader, limit int64) (*os.File, error) {
	file, err := os.CreateTemp("", "kms-gatewayctl-")
	if err != nil {
		return nil, noRoom(err)
	}
	err = os.Remove(file.Name())
	if err == nil {
		err = copyAtMost(file, content, limit)
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func copyAtMost(file *os.File, content io.Reader, limit int64) error {
	size, err := io.Copy(file, io.LimitReader(content, limit+1))
	var failed *os.PathError
	switch {
	case errors.As(err, &failed) && failed.Op == "write":
		return noRoom(err)
	case err != nil:
		return brokenArchive(err)
	case size > limit:
		return errTooLarge
	}
	return nil
}

func brokenArchive(cause error) error {
	return fmt.Errorf("it is truncated or damaged (%w); copy it again", cause)
}

func noRoom(cause error) error {
	return fmt.Errorf("%w; set TMPDIR to a writable folder with room for the unpacked snapshot", cause)
}
