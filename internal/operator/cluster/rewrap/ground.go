package rewrap

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Ground is what is known of where an object lands that is written now. A yes says that
// Writers are in force, and that the gateway's write under the current keys, with every slot.
type Ground struct {
	verdict.Verdict
	// Passing says that waiting may help.
	Passing bool
	Writers cluster.Writers
	// Alias says that key_id does not follow the key.
	Alias bool
	// Epochs changes whenever a key or a provider does.
	Epochs string
}

// GroundOf sums up a state. A resource is the gateway's if any report's gateway writes it.
func GroundOf(s cluster.State) Ground {
	g := Ground{Verdict: s.MayRewrap(), Writers: cluster.Writers{}}
	for _, r := range s.Nodes {
		for name, writer := range r.Server.Encryption.Writers {
			if !g.Writers[name].Ours {
				g.Writers[name] = writer
			}
		}
		g.Alias = g.Alias || r.Gateway.AliasOf != ""
		g.Epochs += fmt.Sprintln(r.Gateway.KeyID, r.Gateway.AliasOf, r.Epoch())
		whole := r.Gateway.Phase == "serving" && r.Gateway.Slots == r.Gateway.ConfiguredSlots
		g.Passing = g.Passing || (whole && len(s.Problems) > 0)
	}
	return g
}

// stillHolds fails unless objects land now as they did when the run began.
func (g Ground) stillHolds(now Ground) error {
	switch {
	case now.Err() != nil:
		return errors.New(now.Reasons()[0])
	case now.Epochs != g.Epochs:
		return errors.New("a key or the EncryptionConfiguration has changed; run this again once it has settled")
	}
	return nil
}

// forces reports whether the API server cannot tell an old key of this writer from the current one.
func (g Ground) forces(w cluster.Writer) bool { return w.Kind == cluster.KMSv1 || (w.Ours && g.Alias) }

// choose returns the names to rewrap, or refuses those that would leave the gateway unasked.
func choose(writers cluster.Writers, o Options) (names []string, err error) {
	all := slices.Collect(maps.Keys(writers))
	if len(o.Resources) == 0 {
		all = append(all, cluster.Secrets)
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(append(all, o.Resources...)))) {
		w, covered := writers.Of(name)
		asked := slices.Contains(o.Resources, name) && name[0] != '*'
		switch {
		case len(o.Resources) > 0 && !cluster.Covers(o.Resources, name):
		case o.allows(w) && covered:
			names = append(names, name)
		case o.OursOnly, w.Kind == cluster.Identity && !asked && name != cluster.Secrets:
			// The file keeps these from the gateway on purpose.
		case !covered:
			return nil, fmt.Errorf("the EncryptionConfiguration does not cover %s, so they stay in the clear; "+
				"add them to it first", name)
		case w.Kind == cluster.Identity:
			return nil, fmt.Errorf("the API server writes %s through identity, in the clear; put the gateway's "+
				"provider first or, to decrypt on purpose, give --allow-plaintext", name)
		default:
			return nil, fmt.Errorf("the API server writes %s through %s, and not through the gateway; put the "+
				"gateway's provider first, narrow the run with --resource, or give --allow-other-provider", name, w)
		}
	}
	if len(names) == 0 {
		return nil, errors.New("the API server encrypts nothing that --resource names")
	}
	return names, nil
}

func (o Options) allows(w cluster.Writer) bool {
	if w.Kind == cluster.Identity {
		return o.AllowPlaintext
	}
	return w.Ours || o.AllowOtherProvider
}
