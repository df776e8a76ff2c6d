package recovery

import (
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/rewrite"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestReadingBackFindsEveryDifference(t *testing.T) {
	t.Parallel()
	lease := func(key, value string) rewrite.Entry {
		return rewrite.Entry{Bucket: "lease", Key: []byte(key), Value: []byte(value)}
	}
	book := newLedger(nil)
	for _, e := range []rewrite.Entry{lease("a", "1"), lease("b", "2")} {
		book.add(copied{entry: e, digest: digestOf(e)})
	}
	for name, written := range map[string][]rewrite.Entry{
		"same":    {lease("a", "1"), lease("b", "2")},
		"missing": {lease("a", "1")},
		"added":   {lease("a", "1"), lease("b", "2"), lease("c", "3")},
		"changed": {lease("a", "1"), lease("b", "3")},
		"moved":   {lease("a", "1"), lease("c", "2")},
	} {
		draft, err := rewrite.NewDraft(filepath.Join(t.TempDir(), "new.db"))
		testbed.Must(t, err)
		testbed.Must(t, draft.Put("lease", written))
		testbed.Must(t, draft.Finish())
		err = checkContents(t.Context(), draft.Path(), nil, book)
		draft.Close()
		if (err == nil) != (name == "same") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
