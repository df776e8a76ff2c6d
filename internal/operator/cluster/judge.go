package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

// Demand is what the caller knows or wants beyond the objects.
type Demand struct {
	// APIServers is their number, for a cluster whose servers hold no Leases.
	APIServers int
	// ConfigHash, if set, is what every gateway must run.
	ConfigHash string
	// Resources must be written through the gateway, as Secrets always must.
	Resources []string
}

// Verdict is the state of a cluster. Scripts read it as JSON.
type Verdict struct {
	Converged bool `json:"converged"`
	// Rewrapped says that it is converged, and that a complete run began in the present epochs.
	Rewrapped bool `json:"rewrapped"`
	// Problems is why it is not converged.
	Problems []Problem `json:"problems"`
	// Nodes has the report of each API server's node that has one.
	Nodes []Report `json:"nodes"`
	// Rewrap is nil if the objects could not be read.
	Rewrap *Record  `json:"rewrap"`
	Notes  []string `json:"notes,omitempty"`
}

// Problem is one reason. Node is empty if it is the whole cluster's.
type Problem struct {
	Node  string `json:"node,omitempty"`
	Cause string `json:"cause"`
}

func (p Problem) String() string {
	if p.Node == "" {
		return p.Cause
	}
	return "node " + p.Node + ": " + p.Cause
}

// Epochs returns those of the nodes.
func (v Verdict) Epochs() Epochs {
	epochs := Epochs{}
	for _, r := range v.Nodes {
		epochs[r.Node] = r.Gateway.Epoch
	}
	return epochs
}

func (v *Verdict) blame(node, format string, args ...any) {
	v.Problems = append(v.Problems, Problem{node, fmt.Sprintf(format, args...)})
}

// Judge says whether a cluster is converged. It is pure: see the table in its test.
func Judge(now time.Time, objects Objects, servers []APIServer, demand Demand) Verdict {
	v := Verdict{Problems: []Problem{}, Nodes: []Report{}, Rewrap: &objects.Record}
	v.findNodes(now, objects, servers, demand.APIServers)
	resources := slices.Concat([]string{"secrets"}, demand.Resources, objects.Record.Resources)
	var answering []Report
	for _, r := range v.Nodes {
		if v.judgeGateway(now, r, demand.ConfigHash) {
			v.judgeServer(r, resources)
			answering = append(answering, r)
		}
	}
	if demand.ConfigHash == "" {
		v.demandOne(answering, "config", func(g Gateway) string { return g.ConfigHash })
	}
	v.demandOne(answering, "key_id", func(g Gateway) string { return g.KeyID })
	for _, r := range answering {
		v.judgePeers(r, answering)
	}
	v.Converged = len(v.Problems) == 0
	v.Rewrapped = v.Converged && objects.Record.Complete.Covers(v.Epochs(), objects.Record.Resources)
	return v
}

// findNodes pairs API servers with reports.
func (v *Verdict) findNodes(now time.Time, objects Objects, servers []APIServer, stated int) {
	spare := map[string]Report{}
	for _, r := range objects.Reports {
		spare[r.Node] = r
	}
	for _, server := range servers {
		retire := fmt.Sprintf("if the node is gone for good, retire it with "+
			`"kubectl -n kube-system delete lease %s"`, server.Lease)
		r, reported := spare[server.Node]
		delete(spare, server.Node)
		why, unusable := objects.Unusable[ReportName(server.Node)]
		switch {
		case unusable:
			v.blame(server.Node, "its report cannot be used: %s", why)
			continue
		case !reported:
			v.blame(server.Node, "it has an API server and no report; run the agent there or, %s", retire)
			continue
		case !r.IsFresh(now):
			v.blame(r.Node, "its report is stale, from %s; check its agent and its clock or, %s",
				r.At.UTC().Format(time.RFC3339), retire)
		case r.Server.Hash != "" && r.Server.Hash != servermetrics.Hash(server.Lease):
			v.blame(r.Node, "its agent reads the /metrics of another node's API server; give it --node-server")
		}
		v.Nodes = append(v.Nodes, r)
	}
	for _, node := range slices.Sorted(maps.Keys(spare)) {
		if len(servers) == 0 && spare[node].IsFresh(now) {
			v.Nodes = append(v.Nodes, spare[node])
		} else {
			v.Notes = append(v.Notes, fmt.Sprintf("The report of %s does not count: no API server is known there. "+
				"If the node is gone, delete the Lease %s.", node, ReportName(node)))
		}
	}
	slices.SortFunc(v.Nodes, func(a, b Report) int { return cmp.Compare(a.Node, b.Node) })
	switch counted := max(len(servers), len(v.Nodes)); {
	case len(servers) == 0 && stated == 0:
		v.blame("", "no API server holds an identity Lease, so their number is not known; give --api-servers")
	case counted < stated:
		v.blame("", "only %d of the %d API servers that --api-servers states are accounted for", counted, stated)
	}
}

// judgeGateway reports whether the rest of r is worth judging.
func (v *Verdict) judgeGateway(now time.Time, r Report, configHash string) (answers bool) {
	g := r.Gateway
	switch {
	case !r.IsFresh(now):
		return false
	case g.Release == "":
		v.blame(r.Node, "its gateway does not answer: %s", g.Trouble)
		return false
	case g.Phase == "":
		v.blame(r.Node, "its gateway is of release %s, which is too old for the agent; upgrade it", g.Release)
		return false
	case g.Phase != "serving":
		v.blame(r.Node, "its gateway is %s: %s", g.Phase, g.Trouble)
	}
	if configHash != "" && g.ConfigHash != configHash {
		v.blame(r.Node, "its gateway runs another config, %s; install the file there, and read the gateway's log "+
			"for a refused reload", cmp.Or(g.ConfigHash, "from flags"))
	}
	for _, alarm := range g.Alarms {
		v.blame(r.Node, "its gateway has the alarm %s: %s", alarm.Kind, alarm.Message)
	}
	return true
}

func (v *Verdict) judgeServer(r Report, resources []string) {
	s := r.Server
	switch {
	case s.API == "":
		v.blame(r.Node, "its API server does not poll this gateway; check that it runs, "+
			"and the socket in its EncryptionConfiguration")
	case s.EncryptError != "":
		v.blame(r.Node, "its API server's latest Encrypt failed: %s", s.EncryptError)
	case s.MetricsError != "":
		v.blame(r.Node, "its agent cannot read the API server's /metrics: %s", s.MetricsError)
	case !s.HasKeyID:
		v.blame(r.Node, "its API server has not taken key_id %s yet", r.Gateway.KeyID)
	}
	for _, resource := range s.BypassesOf(resources) {
		v.blame(r.Node, "its API server writes %s through %s, and not through the gateway; "+
			"put the gateway's provider first", cmp.Or(resource, "objects"), s.Bypasses[resource])
	}
}

// demandOne blames the nodes that differ from most.
func (v *Verdict) demandOne(nodes []Report, what string, value func(Gateway) string) {
	counts := map[string]int{}
	var usual Report
	for _, r := range nodes {
		counts[value(r.Gateway)]++
		if usual.Node == "" || counts[value(r.Gateway)] > counts[value(usual.Gateway)] {
			usual = r
		}
	}
	for _, r := range nodes {
		if value(r.Gateway) != value(usual.Gateway) {
			v.blame(r.Node, "its %s is %s, and that of %s is %s",
				what, cmp.Or(value(r.Gateway), "none"), usual.Node, cmp.Or(value(usual.Gateway), "none"))
		}
	}
}

func (v *Verdict) judgePeers(r Report, all []Report) {
	if r.Peers.Error != "" {
		v.blame(r.Node, "its agent cannot see its peers: %s", r.Peers.Error)
		return
	}
	for _, peer := range all {
		unopened := func(header []byte) bool { return !slices.Contains(r.Peers.Opened, HeaderID(header)) }
		headers := peer.Gateway.headersInUse()
		i := slices.IndexFunc(headers, unopened)
		if peer.Node == r.Node || i < 0 {
			continue
		}
		if cause, failed := r.Peers.Failed[HeaderID(headers[i])]; failed {
			v.blame(r.Node, "it cannot open the header of %s: %s", peer.Node, cause)
		} else {
			v.blame(r.Node, "it has not opened the header of %s yet", peer.Node)
		}
	}
}
