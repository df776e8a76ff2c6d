package agent

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/observe"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
)

// maxHeaders is two for each of 16 nodes, and within the gateway's quota.
const maxHeaders = 32

// followPeers has the gateway open each header that the other nodes report.
func (a *Agent) followPeers(ctx context.Context) {
	var known []string
	for ctx.Err() == nil {
		keyring := a.node.Report().Gateway.Keyring()
		peers := a.openPeers(ctx)
		ids := slices.Sorted(slices.Values(slices.Concat(peers.Opened, slices.Collect(maps.Keys(peers.Failed)))))

		a.mu.Lock()
		a.peers, a.peersFor = peers, keyring
		if !slices.Equal(ids, known) {
			// The other nodes are likely to follow.
			a.eagerUntil, known = time.Now().Add(eagerPeriod), ids
		}
		a.mu.Unlock()
		a.publishNow.Raise()
		a.peersNow.Wait(ctx, a.pace(false, a.Interval))
	}
}

func (a *Agent) openPeers(ctx context.Context) cluster.Peers {
	objects, err := a.cluster.List(ctx)
	a.complain("read the other reports", err)
	if err != nil {
		return cluster.Peers{Error: observe.ErrorText(err)}
	}
	peers := cluster.Peers{Failed: map[string]string{}}
	for _, header := range headersToOpen(objects.Reports, a.Node, time.Now()) {
		callCtx, cancel := context.WithTimeout(ctx, callLimit)
		err := admin.OpenPeerHeader(callCtx, a.Socket, header)
		cancel()
		if err == nil {
			peers.Opened = append(peers.Opened, cluster.HeaderID(header))
		} else {
			peers.Failed[cluster.HeaderID(header)] = observe.ErrorText(err)
		}
	}
	slices.Sort(peers.Opened)
	return peers
}

// headersToOpen puts fresh reports first. A node whose agent has stopped may still write.
func headersToOpen(reports []cluster.Report, self string, now time.Time) (headers [][]byte) {
	reports = slices.SortedFunc(slices.Values(reports), func(a, b cluster.Report) int {
		return cmp.Compare(now.Sub(a.At).Abs(), now.Sub(b.At).Abs())
	})
	taken := map[string]bool{"": true}
	for _, r := range reports {
		for _, header := range [][]byte{r.Gateway.Header, r.Gateway.SeedHeader} {
			if r.Node != self && !taken[string(header)] && len(headers) < maxHeaders {
				headers, taken[string(header)] = append(headers, header), true
			}
		}
	}
	return headers
}
