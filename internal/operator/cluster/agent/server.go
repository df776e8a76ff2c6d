package agent

import (
	"context"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

// followServer reads the /metrics of this node's API server.
func (a *Agent) followServer(ctx context.Context) {
	for ctx.Err() == nil {
		if server := a.report().Server; server.API != "v2" || !server.HasKeyID {
			// A health check has the API server ask its plugin, if it has not for 20 s.
			// Under KMS v1 nothing else does.
			_, _ = a.server.Get().AbsPath("/readyz").SetHeader("Accept", "*/*").DoRaw(ctx)
		}
		view, err := servermetrics.Read(ctx, a.server)
		a.complain("read the API server's /metrics", err)
		a.mu.Lock()
		a.seen.noteMetrics(view, err)
		a.mu.Unlock()
		a.lookAtGateway(ctx)
		a.publishNow.Raise()

		server := a.report().Server
		settled := server.API != "" && server.HasKeyID && err == nil
		a.serverNow.Wait(ctx, a.pace(settled, min(2*a.Interval, pollLimit/2)))
	}
}
