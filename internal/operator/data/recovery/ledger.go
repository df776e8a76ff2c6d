package recovery

import (
	"crypto/sha256"
	"fmt"
	"hash"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/reseal"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/rewrite"
)

type digest [sha256.Size]byte

func digestOf(e rewrite.Entry) digest {
	return sha256.Sum256(append(fmt.Appendf(nil, "%q %q ", e.Bucket, e.Key), e.Value...))
}

// copied is one entry of the new snapshot.
type copied struct {
	entry rewrite.Entry
	// form is set if the value is under the new keys. digest is then of the entry in the clear.
	form   *reseal.Form
	digest digest
	static bool
	// unreadable says why a value stays under the old keys.
	unreadable error
}

// ledger notes what went into a snapshot, oldest first, for the report and for reading it back.
type ledger struct {
	// contents is over every entry's digest.
	contents hash.Hash
	// forms has each value under the new keys, by its entry's key.
	forms  map[string]*reseal.Form
	static int
	// current has the unreadable values that nothing has replaced so far, by etcd key.
	current map[string]unreadable
	old     []failure
}

type unreadable struct {
	revision int64
	err      error
}

func newLedger() *ledger {
	return &ledger{contents: sha256.New(), forms: map[string]*reseal.Form{}, current: map[string]unreadable{}}
}

func (l *ledger) add(c copied) {
	l.contents.Write(c.digest[:])
	etcdKey := string(c.entry.Record.GetKey())
	if replaced, ok := l.current[etcdKey]; ok {
		l.old = append(l.old, failure{fmt.Sprintf("%s@%d", etcdKey, replaced.revision), replaced.err})
		delete(l.current, etcdKey)
	}
	switch {
	case c.form != nil:
		l.forms[string(c.entry.Key)] = c.form
	case c.static:
		l.static++
	case c.unreadable != nil:
		l.current[etcdKey] = unreadable{c.entry.Record.GetModRevision(), c.unreadable}
	}
}

func (l *ledger) report() *SnapshotReport {
	var failures []failure
	for etcdKey, u := range l.current {
		failures = append(failures, failure{etcdKey, u.err})
	}
	return &SnapshotReport{
		OK: len(failures) == 0, Encrypted: len(l.forms), Static: l.static,
		Failed: problems(failures), Causes: causes(failures), OldUnreadable: causes(l.old),
	}
}
