package gateway

import (
	"context"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/repeats"
)

// remindEvery spaces the repeats of a warning.
const remindEvery = time.Hour

// warnAhead logs what works now and may soon not.
func (e *endpoint) warnAhead(ctx context.Context) {
	logged := repeats.New(remindEvery)
	for pause.For(ctx, max(e.active.Load().cfg.ProbeInterval, time.Second)) {
		for _, warning := range e.active.Load().ring.Warnings() {
			if _, due := logged.Due(warning); due {
				e.log.Warn(warning)
			}
		}
	}
}
