package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Demand is what the caller knows or wants beyond the objects.
type Demand struct {
	// APIServers is their number, for a cluster whose servers hold no Leases.
	APIServers int
	// ConfigHash, if set, is what every gateway must run.
	ConfigHash string
	// ByHand is for a rewrap by hand. It cures alarms, and judges each resource's writer for itself.
	ByHand bool
}

// Judge says whether a cluster is converged. It is pure.
func Judge(now time.Time, objects Objects, census Census, demand Demand) State {
	s := State{Problems: []Problem{}, Nodes: []Report{}, Rewrap: &objects.Record}
	s.findNodes(now, objects, census, demand.APIServers)
	var answering []Report
	for _, r := range s.Nodes {
		if r.IsFresh(now) && s.judgeGateway(r, demand) {
			s.judgeFile(r, demand)
			s.judgeServer(r)
			answering = append(answering, r)
		}
	}
	if demand.ConfigHash == "" {
		s.demandOne(answering, "config", func(r Report) string { return r.Gateway.ConfigHash })
	}
	s.demandOne(answering, "key_id", func(r Report) string { return r.Gateway.KeyID })
	s.demandOne(answering, "alias's key", func(r Report) string { return r.Gateway.AliasOf })
	for _, r := range answering {
		s.judgePeers(r, answering)
	}
	known := slices.DeleteFunc(answering, func(r Report) bool { return r.Server.Encryption.Hash == "" })
	s.demandOne(known, "EncryptionConfiguration", func(r Report) string {
		writers := r.Server.Encryption.Writers
		return fmt.Sprintf("%v with the gateway for %v", writers, writers.Ours())
	})
	s.Converged = s.IsConverged().Answer() == verdict.Yes
	s.Rewrapped = s.IsRewrapped().Answer() == verdict.Yes
	return s
}

// JudgeAlone is Judge for a rewrap by hand through one API server, with a report on each of its gateways.
// A gateway that writes nothing need not be well. The agents' reports, if there are any, can only speak against it.
func JudgeAlone(now time.Time, reports, agents []Report) (s State) {
	demand := Demand{ByHand: true}
	for _, r := range reports {
		s.judgeFile(r, demand)
		if len(r.Server.Encryption.Writers.Ours()) > 0 && s.judgeGateway(r, demand) {
			s.judgeServer(r)
			s.judgeReaders(now, r, agents)
		}
		s.Nodes = append(s.Nodes, r)
	}
	return s
}

// judgeReaders refutes where another node has tried what r writes under, and failed.
func (s *State) judgeReaders(now time.Time, r Report, agents []Report) {
	for _, reader := range agents {
		for _, header := range r.Gateway.headersInUse() {
			if cause, failed := reader.Peers.Failed[HeaderID(header)]; failed && reader.IsFresh(now) {
				s.refute(reader.Node, "it cannot open what this node writes; mend that first: "+cause)
			}
		}
	}
}

// judgeGateway reports whether the rest of r is worth judging.
func (s *State) judgeGateway(r Report, demand Demand) (answers bool) {
	g := r.Gateway
	writes := g.Phase == "degraded" || g.Phase == "cached"
	switch {
	case g.Release == "":
		s.refute(r.Node, "its gateway does not answer: "+g.Trouble)
		return false
	case g.Phase == "":
		s.doubt(r.Node, "its gateway is of release "+g.Release+", which is too old for the agent; upgrade it")
		return false
	case g.Phase == "serving", demand.ByHand && writes && g.Slots == g.ConfiguredSlots:
	case g.Slots < g.ConfiguredSlots && writes:
		s.refute(r.Node, fmt.Sprintf("its gateway is %s: %s; it writes under %d of %d slots",
			g.Phase, g.Trouble, g.Slots, g.ConfiguredSlots))
	default:
		s.refute(r.Node, fmt.Sprintf("its gateway is %s: %s", g.Phase, g.Trouble))
	}
	if demand.ConfigHash != "" && g.ConfigHash != demand.ConfigHash {
		s.refute(r.Node, fmt.Sprintf("its gateway runs another config, %s; install the file there, "+
			"and read the gateway's log for a refused reload", cmp.Or(g.ConfigHash, "from flags")))
	}
	for _, alarm := range g.Alarms {
		if !demand.ByHand {
			s.refute(r.Node, fmt.Sprintf("its gateway has the alarm %s: %s", alarm.Kind, alarm.Message))
		}
	}
	return true
}

// judgeFile demands that the gateway writes Secrets, and whatever else it reads that is still encrypted.
func (s *State) judgeFile(r Report, demand Demand) {
	file := r.Server.Encryption
	if file.Unknown != "" || file.Hash == "" {
		s.doubt(r.Node, "what its API server encrypts is not known: "+
			cmp.Or(file.Unknown, "its agent is too old to say; upgrade it"))
		return
	}
	writers := Writers{}
	maps.Copy(writers, file.Writers)
	writers[Secrets], _ = writers.Of(Secrets)
	for _, name := range slices.Sorted(maps.Keys(writers)) {
		w := writers[name]
		if !demand.ByHand && !w.Ours && (name == Secrets || (w.Reads && w.Kind != Identity)) {
			s.refute(r.Node, fmt.Sprintf("its API server writes %s through %s, and not through the gateway; "+
				"put the gateway's provider first", name, w))
		}
	}
	for _, name := range r.Server.Contradictions() {
		s.refute(r.Node, fmt.Sprintf("its API server has written %s through %s, against its file; "+
			"give --encryption-config the file that it reads", cmp.Or(name, "objects"), r.Server.Bypasses[name]))
	}
}

func (s *State) judgeServer(r Report) {
	switch server := r.Server; {
	case server.API == "":
		s.refute(r.Node, "its API server does not poll this gateway; check that it runs, "+
			"and the socket in its EncryptionConfiguration")
	case server.EncryptError != "":
		s.refute(r.Node, "its API server's latest Encrypt failed: "+server.EncryptError)
	case server.Unready != "":
		s.refute(r.Node, "its API server is not ready: "+server.Unready)
	case server.MetricsError != "":
		s.doubt(r.Node, "its API server's /metrics cannot be read: "+server.MetricsError)
	case !server.HasKeyID:
		s.refute(r.Node, "its API server has not taken key_id "+r.Gateway.KeyID+" yet")
	}
}

// demandOne blames the nodes that differ from most.
func (s *State) demandOne(nodes []Report, what string, value func(Report) string) {
	counts := map[string]int{}
	var usual Report
	for _, r := range nodes {
		counts[value(r)]++
		if usual.Node == "" || counts[value(r)] > counts[value(usual)] {
			usual = r
		}
	}
	for _, r := range nodes {
		if value(r) != value(usual) {
			s.refute(r.Node, fmt.Sprintf("its %s is %s, and that of %s is %s",
				what, cmp.Or(value(r), "none"), usual.Node, cmp.Or(value(usual), "none")))
		}
	}
}

func (s *State) judgePeers(r Report, all []Report) {
	if r.Peers.Error != "" {
		s.refute(r.Node, "its agent cannot read the other reports: "+r.Peers.Error)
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
			s.refute(r.Node, fmt.Sprintf("it cannot open the header of %s: %s", peer.Node, cause))
		} else {
			s.doubt(r.Node, "it has not opened the header of "+peer.Node+" yet")
		}
	}
}
