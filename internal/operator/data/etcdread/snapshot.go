package etcdread

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
)

// etcd keeps each write in one bucket, under its revision: two big-endian
// uint64 around an underscore, then one more byte if it is a deletion.
const (
	recordBucket = "key"
	revisionSize = 17
)

// Name returns the file's path.
func (s *Snapshot) Name() string { return s.path }

// Evidence names the file by its hash.
func (s *Snapshot) Evidence() Evidence {
	evidence := Evidence{Name: s.path, Kind: KindSnapshot, SHA256: s.sha256, Revision: s.revision}
	if s.kine != nil {
		evidence.Kind, evidence.WALSHA256 = KindSQLite, s.kine.walSHA256
	}
	return evidence
}

// Each visits the newest records first. It goes on past damage, after which an
// old revision may pass for the current one that was lost.
func (s *Snapshot) Each(ctx context.Context, visit func(Record) error) error {
	if s.kine != nil {
		return s.eachRow(ctx, visit)
	}
	w := s.newWalk(s.progress)
	w.damage = func(where string) error {
		s.damaged = true
		return cmp.Or(ctx.Err(), visit(Record{Key: "(" + where + " of the database)", Damaged: true}))
	}
	seen := history{compacted: s.compacted, replaced: map[keyDigest]struct{}{}}
	later := uint64(math.MaxUint64)
	w.entry = func(key, value []byte) error {
		if len(key) >= revisionSize {
			s.revision = max(s.revision, int64(binary.BigEndian.Uint64(key))) //nolint:gosec // etcd's are int64.
		}
		if len(key) == revisionSize && len(value) == 0 {
			return nil // "etcdutl snapshot restore --bump-revision" leaves this.
		}
		var kv mvccpb.KeyValue
		if len(key) < revisionSize || len(key) > revisionSize+1 || proto.Unmarshal(value, &kv) != nil ||
			len(kv.GetKey()) == 0 {
			return w.damage("a record")
		}
		revision, deletion := binary.BigEndian.Uint64(key), len(key) > revisionSize
		//nolint:gosec // A negative one is damage too.
		if revision > later || (!deletion && revision != uint64(kv.GetModRevision())) {
			return w.damage(fmt.Sprint("revision ", revision))
		}
		old := seen.isOld(revision, &kv)
		if deletion {
			return nil
		}
		later = revision
		return cmp.Or(ctx.Err(), visit(Record{Key: string(kv.GetKey()), Value: kv.GetValue(), Old: old}))
	}
	return w.bucket(s.records)
}

type keyDigest [16]byte

// history tells old revisions from current ones on a walk from the newest
// record back. It remembers a key only while an earlier record of it can
// follow, so it grows with the changes since the last compaction and not with
// the number of objects.
type history struct {
	// compacted is the revision up to which a key has at most one record.
	compacted uint64
	replaced  map[keyDigest]struct{}
}

func (h *history) isOld(revision uint64, kv *mvccpb.KeyValue) bool {
	sum := sha256.Sum256(kv.GetKey())
	key := keyDigest(sum[:])
	_, old := h.replaced[key]
	// Before version 1 can only come a deletion, which has version 0.
	if revision <= h.compacted || kv.GetVersion() == 1 {
		delete(h.replaced, key)
	} else {
		h.replaced[key] = struct{}{}
	}
	return old
}
