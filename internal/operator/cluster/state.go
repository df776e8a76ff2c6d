package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// State is what the reports show of a cluster. Scripts read it as JSON.
type State struct {
	Converged bool `json:"converged"`
	// Rewrapped says that it is converged, and that a complete run over all that the gateway writes
	// began in the present epochs.
	Rewrapped bool `json:"rewrapped"`
	// Problems is why it is not converged.
	Problems []Problem `json:"problems"`
	// Nodes has the report of each API server that has one.
	Nodes []Report `json:"nodes"`
	// Rewrap is nil if the objects could not be read.
	Rewrap *Record  `json:"rewrap"`
	Notes  []string `json:"notes,omitempty"`

	// census has the servers that count.
	census Census
}

// Problem is one reason. Node is empty if it is the whole cluster's.
type Problem struct {
	Node  string `json:"node,omitempty"`
	Cause string `json:"cause"`
	// Unknown says that evidence is missing, and not that something is wrong.
	Unknown bool `json:"unknown,omitempty"`
}

func (p Problem) String() string {
	if p.Node == "" {
		return p.Cause
	}
	return "node " + p.Node + ": " + p.Cause
}

func (s *State) refute(node, cause string) {
	s.Problems = append(s.Problems, Problem{node, cause, false})
}
func (s *State) doubt(node, cause string) {
	s.Problems = append(s.Problems, Problem{node, cause, true})
}

// Epochs returns those of the nodes.
func (s State) Epochs() Epochs {
	epochs := Epochs{}
	for _, r := range s.Nodes {
		epochs[r.Node] = r.Epoch()
	}
	return epochs
}

// Writers returns those of the first node. In a converged cluster they are every node's.
func (s State) Writers() Writers {
	if len(s.Nodes) == 0 {
		return nil
	}
	return s.Nodes[0].Server.Encryption.Writers
}

// NeedsForce reports whether some API server cannot tell an old key from the current one.
func (s State) NeedsForce() bool {
	return slices.ContainsFunc(s.Nodes, func(r Report) bool { return r.Server.API == "v1" || r.Gateway.AliasOf != "" })
}

// IsConverged answers the gate of that name.
func (s State) IsConverged() (v verdict.Verdict) {
	if len(s.Nodes) > 0 {
		v.Saw(fmt.Sprintf("the reports of %d nodes", len(s.Nodes)))
	}
	for _, p := range s.Problems {
		if p.Unknown {
			v.Doubt(p.String())
		} else {
			v.Refute(p.String())
		}
	}
	return v
}

// MayRewrap says whether an object that is written now lands under the current keys.
func (s State) MayRewrap() verdict.Verdict {
	v := s.IsConverged()
	for _, r := range s.Nodes {
		g := r.Gateway
		switch {
		case g.AliasOf == "" || r.Server.API != "v2" || g.SeedKey == g.AliasOf:
		case g.SeedKey == "":
			v.Doubt(fmt.Sprintf("node %s: its API server took its seed before the gateway started, "+
				"so the alias %s may have named another key; restart kube-apiserver", r.Node, g.KeyID))
		default:
			v.Refute(fmt.Sprintf("node %s: the alias %s has moved to key %s, and its API server still writes "+
				"under key %s; restart kube-apiserver", r.Node, g.KeyID, g.AliasOf, g.SeedKey))
		}
	}
	return v
}

// IsCovered reports whether a complete run over all that the gateway writes began in the present epochs.
func (s State) IsCovered() bool {
	return s.Rewrap.Complete.IsOf(s.Epochs()) && len(s.leftOutBy(s.Rewrap.Complete.Resources)) == 0
}

// Undoes reports whether some API server may be writing in a way that a run of these epochs has not allowed for.
// The epochs are the same again once that server has gone, or writes by its file.
func (s State) Undoes(epochs Epochs) bool {
	isNew := func(server APIServer) bool { return epochs[server.Node] == "" }
	strays := func(r Report) bool {
		// A gateway that is down, or a file that cannot be read, shows no other epoch.
		epoch, file := epochs[cmp.Or(r.Host, r.Node)], r.Server.Encryption
		sameKeys := epoch != "" && strings.HasPrefix(epoch, r.Gateway.Epoch)
		sameFile := file.Hash == "" || strings.HasSuffix(epoch, file.epoch())
		return !sameKeys || !sameFile || len(r.Server.Contradictions()) > 0
	}
	return s.census.Endpoints > len(epochs) || slices.ContainsFunc(s.census.Servers, isNew) ||
		slices.ContainsFunc(s.Nodes, strays)
}

func (s State) leftOutBy(resources []string) []string {
	return slices.DeleteFunc(s.Writers().Ours(), func(name string) bool { return Covers(resources, name) })
}

// IsRewrapped answers the gate of that name.
func (s State) IsRewrapped() verdict.Verdict {
	v := s.MayRewrap()
	if v.Answer() != verdict.Yes {
		return v
	}
	record := s.Rewrap
	switch latest, leftOut := record.Latest, s.leftOutBy(record.Resources); {
	case s.IsCovered():
	case record.Version == 0:
		v.Doubt(`no rewrapper has run here; install it with "manifests agent --rewrap"`)
	case len(leftOut) > 0:
		v.Refute(fmt.Sprintf(`the rewrapper leaves out %s; install it again with "manifests agent --rewrap"`,
			strings.Join(leftOut, ", ")))
	case !latest.IsOf(s.Epochs()):
		v.Refute("a run starts once the cluster has been converged for the settling time")
	default:
		v.Refute(strings.TrimSuffix(fmt.Sprintf("the run over %s is %s, at %d of %d objects: %s",
			strings.Join(latest.Resources, ", "), latest.State, latest.Done, latest.Total, latest.Cause), ": "))
	}
	return v
}
