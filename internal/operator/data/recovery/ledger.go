package recovery

import (
	"crypto/sha256"
	"fmt"
	"hash"
	"slices"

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
	form   reseal.Form
	digest digest
	static bool
	// unreadable says why a value stays under the old keys.
	unreadable error
}

// ledger notes what went into a snapshot, oldest first, for the report and for reading it back.
// It keeps three bytes for each entry.
type ledger struct {
	// contents is over every entry's digest.
	contents hash.Hash
	// formOf has an index into forms for each entry. The zero form is that of a value that was copied.
	formOf []uint16
	forms  []reseal.Form
	// replaced says of each write yet to come whether it is an old revision, the newest first.
	replaced          []bool
	encrypted, static int
	// current and old have the values that stay under the old keys.
	current, old tally
}

func newLedger(replaced []bool) *ledger { return &ledger{contents: sha256.New(), replaced: replaced} }

func (l *ledger) add(c copied) {
	l.contents.Write(c.digest[:])
	form := slices.Index(l.forms, c.form)
	if form < 0 {
		form = len(l.forms)
		l.forms = append(l.forms, c.form)
	}
	l.formOf = append(l.formOf, uint16(form)) //nolint:gosec // Each provider has a few.
	old := false
	if last := len(l.replaced) - 1; last >= 0 && c.entry.IsWrite() {
		old, l.replaced = l.replaced[last], l.replaced[:last]
	}
	record := c.entry.Record
	switch {
	case c.form.API.KMS():
		l.encrypted++
	case c.static:
		l.static++
	case c.unreadable != nil && old:
		l.old.add(fmt.Sprintf("%s@%d", record.GetKey(), record.GetModRevision()), c.unreadable)
	case c.unreadable != nil:
		l.current.add(string(record.GetKey()), c.unreadable)
	}
}

// form is zero unless the entry was put under the new keys.
func (l *ledger) form(e rewrite.Entry) reseal.Form {
	if e.Position >= len(l.formOf) {
		return reseal.Form{}
	}
	return l.forms[l.formOf[e.Position]]
}

func (l *ledger) report() *SnapshotReport {
	return &SnapshotReport{
		OK: l.current.count == 0, Encrypted: l.encrypted, Static: l.static, Failures: l.current.count,
		Failed: l.current.problems(), Causes: l.current.causes(), OldUnreadable: l.old.causes(),
	}
}
