package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

// podGone is how long the server of a pod may leave its Lease alone, which it renews every 10 s.
const podGone = 45 * time.Second

// Census is what the API servers show of their number.
type Census struct {
	// Servers hold identity Leases.
	Servers []APIServer
	// Endpoints counts the addresses of the Service kubernetes.
	Endpoints int
}

// APIServer is one that holds an unexpired identity Lease. That outlives it by an hour.
type APIServer struct {
	Lease, Node string
	Renewed     time.Time
}

// counting leaves out the servers of pods that are gone. A node's server counts on, since it may come back.
func (c Census) counting(now time.Time, reports []Report) []APIServer {
	inPod := func(r Report) bool { return r.InPod }
	onNode := func(r Report) bool { return !r.InPod && r.IsFresh(now) }
	if !slices.ContainsFunc(reports, inPod) || slices.ContainsFunc(reports, onNode) {
		return c.Servers
	}
	var latest time.Time
	for _, server := range c.Servers {
		if server.Renewed.After(latest) {
			latest = server.Renewed
		}
	}
	return slices.DeleteFunc(slices.Clone(c.Servers), func(s APIServer) bool {
		// A pod whose clock is behind still reports.
		reporting := func(r Report) bool { return r.Node == s.Node && r.IsFresh(now) }
		return latest.Sub(s.Renewed) > podGone && !slices.ContainsFunc(reports, reporting)
	})
}

// Silence remembers when each report was first seen, so that a wrong clock takes no live one for a departed one.
type Silence struct{ since map[string]time.Time }

// Note returns the reports that it has been shown unchanged for as long as they are valid.
func (s *Silence) Note(now time.Time, reports []Report) (silent []Report) {
	since := map[string]time.Time{}
	for _, r := range reports {
		id := r.Node + " " + r.At.UTC().Format(time.RFC3339Nano)
		since[id] = cmp.Or(s.since[id], now)
		if now.Sub(since[id]) >= r.validity() {
			silent = append(silent, r)
		}
	}
	s.since = since
	return silent
}

// Departed lists the reports of servers that are gone.
func (c Census) Departed(now time.Time, reports []Report) []Report {
	servers := c.counting(now, reports)
	return slices.DeleteFunc(slices.Clone(reports), func(r Report) bool {
		return r.IsFresh(now) || slices.ContainsFunc(servers, func(s APIServer) bool { return s.Node == r.Node })
	})
}

// findNodes pairs API servers with reports.
func (s *State) findNodes(now time.Time, objects Objects, census Census, stated int) {
	servers := census.counting(now, objects.Reports)
	s.census = Census{servers, census.Endpoints}
	for _, server := range servers {
		s.findReport(now, objects, server)
	}
	for _, r := range objects.Reports {
		host := cmp.Or(r.Host, r.Node)
		hasLease := slices.ContainsFunc(servers, func(s APIServer) bool { return s.Node == host })
		switch {
		case hasLease && r.Host == "", !r.IsFresh(now), len(servers) > 0 && r.Server.Down:
			continue
		case r.Host != "":
			s.doubt(host, "two API servers have this host name, and so share one identity; rename one. "+
				"After a restart this passes within two minutes")
		case len(servers) > 0 && stated == 0:
			s.doubt(host, "its API server holds no identity Lease, so others may lack one too; "+
				"give it a host name of at most 63 characters, or give --api-servers")
		}
		s.Nodes = append(s.Nodes, r)
	}
	slices.SortFunc(s.Nodes, func(a, b Report) int { return cmp.Compare(a.Node, b.Node) })
	switch counted := max(len(servers), len(s.Nodes)); {
	case len(servers) == 0 && stated == 0:
		s.doubt("", "no API server holds an identity Lease, so their number is not known; give --api-servers")
	case counted < stated:
		s.doubt("", fmt.Sprintf("only %d of the %d API servers that --api-servers states are accounted for",
			counted, stated))
	case counted < census.Endpoints:
		s.doubt("", fmt.Sprintf("the Service kubernetes has %d API servers, and only %d are accounted for; "+
			"give each a host name of its own, of at most 63 characters, and an agent", census.Endpoints, counted))
	}
}

func (s *State) findReport(now time.Time, objects Objects, server APIServer) {
	retire := fmt.Sprintf(`if the node is gone for good, retire it with "kubectl -n kube-system delete lease %s"`,
		server.Lease)
	if why, unusable := objects.Unusable[ReportName(server.Node)]; unusable {
		s.doubt(server.Node, "its report cannot be used: "+why)
		return
	}
	i := slices.IndexFunc(objects.Reports, func(r Report) bool { return r.Node == server.Node })
	if i < 0 {
		s.doubt(server.Node, "it has an API server and no report; run the agent there or, "+retire)
		return
	}
	r := objects.Reports[i]
	sameServer := func(other Report) bool {
		return r.Server.Started != 0 && other.Server.Started == r.Server.Started && other.Server.Hash == r.Server.Hash
	}
	switch {
	case !r.IsFresh(now), server.Renewed.Sub(r.At) > r.validity(): // The Lease is by the report's own clock.
		s.doubt(r.Node, fmt.Sprintf("its report is stale, from %s; check its agent and its clock or, %s",
			r.At.UTC().Format(time.RFC3339), retire))
	case r.Server.Hash != "" && r.Server.Hash != servermetrics.Hash(server.Lease),
		slices.ContainsFunc(s.Nodes, sameServer):
		s.doubt(r.Node, "its agent reads the /metrics of another node's API server; give it --node-server")
	}
	s.Nodes = append(s.Nodes, r)
}
