package etcdread

import (
	"encoding/binary"
	"fmt"
	"slices"
)

// The layout of a bbolt page: a header of id(8), flags(2), count(2) and
// overflow(4), then count elements. A branch's element ends in a page's id(8).
// A leaf's is flags(4), the key's distance from the element(4), and the sizes
// of key(4) and value(4).
const (
	pageHeaderSize, elementSize = 16, 16
	branchPage, leafPage        = 1, 2
	// maxPage is far above a page of values that etcd accepts.
	maxPage = 1 << 28
)

// bucket is the value under which bbolt files a bucket: its root page's id(8), a
// sequence(8) and, if that id is 0, its one page.
type bucket []byte

const bucketHeaderSize = 16

// treeWalk reads a bucket's pages from the file, last entry first. bbolt's own
// cursor cannot go on past a damaged page, never returns from one that points at
// itself, and reads outside its buffers on a damaged size.
type treeWalk struct {
	*Snapshot
	entry func(key, value []byte) error
	// damage is told of each part that is skipped.
	damage          func(where string) error
	progress        Progress
	pageSize, pages int64
	done            int64
}

func (s *Snapshot) newWalk(progress Progress) *treeWalk {
	pageSize := int64(s.db.Info().PageSize)
	return &treeWalk{Snapshot: s, progress: progress, pageSize: pageSize, pages: s.tx.Size() / pageSize}
}

func (w *treeWalk) bucket(b bucket) error {
	order := binary.NativeEndian
	if len(b) >= bucketHeaderSize && order.Uint64(b) != 0 {
		return w.walk(order.Uint64(b), nil)
	}
	page := b[min(len(b), bucketHeaderSize):]
	if len(page) < pageHeaderSize || order.Uint16(page[8:]) != leafPage ||
		pageHeaderSize+int(order.Uint16(page[10:]))*elementSize > len(page) {
		return w.damage("a bucket")
	}
	return w.elements(page, 0, nil)
}

func (w *treeWalk) walk(id uint64, above []uint64) error {
	page, ok := w.read(id)
	if !ok || slices.Contains(above, id) {
		return w.damage(fmt.Sprint("page ", id))
	}
	w.done += int64(len(page)) / w.pageSize
	w.progress(w.done, w.pages)
	return w.elements(page, id, above)
}

func (w *treeWalk) elements(page []byte, id uint64, above []uint64) error {
	order := binary.NativeEndian
	for i := int(order.Uint16(page[10:])) - 1; i >= 0; i-- {
		element := page[pageHeaderSize+i*elementSize:]
		start := int64(order.Uint32(element[4:]))
		middle := start + int64(order.Uint32(element[8:]))
		end := middle + int64(order.Uint32(element[12:]))
		var err error
		switch {
		case order.Uint16(page[8:]) == branchPage:
			err = w.walk(order.Uint64(element[8:]), append(above, id))
		case end > int64(len(element)):
			err = w.damage(fmt.Sprint("an entry of page ", id))
		default:
			err = w.entry(element[start:middle], element[middle:end])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// read returns a page with its overflow, if its header makes sense.
func (w *treeWalk) read(id uint64) (page []byte, ok bool) {
	first, order := int64(id), binary.NativeEndian //nolint:gosec // An overflow is refused below.
	page = make([]byte, w.pageSize)
	if first < 0 || first >= w.pages {
		return nil, false
	} else if _, err := w.file.ReadAt(page, first*w.pageSize); err != nil {
		return nil, false
	}
	kind, count, more := order.Uint16(page[8:]), int64(order.Uint16(page[10:])), int64(order.Uint32(page[12:]))
	size := (1 + more) * w.pageSize
	if order.Uint64(page) != id || (kind != branchPage && kind != leafPage) ||
		first+more >= w.pages || size > maxPage || pageHeaderSize+count*elementSize > size {
		return nil, false
	}
	page = append(page, make([]byte, size-w.pageSize)...)
	_, err := w.file.ReadAt(page[w.pageSize:], (first+1)*w.pageSize)
	return page, err == nil
}
