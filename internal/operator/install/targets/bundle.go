package targets

import (
	"cmp"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// bundle collects files, and the first error in making them.
type bundle struct {
	plan.Output
	err error
}

func (b *bundle) add(f plan.File, err error) {
	b.Files, b.err = append(b.Files, f), cmp.Or(b.err, err)
}
