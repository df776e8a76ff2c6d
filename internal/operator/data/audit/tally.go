package audit

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

const formatEnvelope = "envelope"

// tally adds up one source. It grows with the groups, not with the objects.
type tally struct {
	Source
	options Options
	groups  map[string]*Group
	dead    map[string]DeadSlot
}

func newTally(o Options, name string) *tally {
	return &tally{
		Source: Source{
			Name: name, LostObjects: []stored.Problem{}, DeadSlots: []DeadSlot{},
			SlotsChecked: len(o.Keys.Backends) > 0, ages: ages{byDay: map[[2]string]KEKAge{}},
		},
		options: o, groups: map[string]*Group{}, dead: map[string]DeadSlot{},
	}
}

func (t *tally) add(o *outcome) {
	g := t.group(o)
	if o.old {
		g.OldRevisions++
		return
	}
	g.Objects++
	t.Objects++
	t.ages.add(o, t.options.MaxAge, time.Now())
	if o.opened {
		t.Opened++
	}
	for _, d := range o.dead {
		d.Objects, d.Writer = t.dead[d.Key].Objects+1, cmp.Or(d.Writer, t.dead[d.Key].Writer)
		t.dead[d.Key] = d
	}
	if o.lost != nil {
		t.addLost(g, stored.Problem{Object: o.object, Reason: o.lost.Error()})
	} else if o.opened {
		g.readable++
	}
}

func (t *tally) addLost(g *Group, problem stored.Problem) {
	g.lost++
	g.firstLost = cmp.Or(g.firstLost, problem)
	t.Lost++
	if t.Lost <= t.options.MaxNames {
		t.LostObjects = append(t.LostObjects, problem)
	}
}

func (t *tally) group(o *outcome) *Group {
	v := o.value
	g := Group{Resource: o.resource, Provider: v.Provider, Name: o.name, KeyID: v.Wrapped.KeyID, Keys: []Key{}}
	switch _, direct := v.Direct(); {
	case o.damaged:
		g.Format, g.KeyID = "damaged", ""
	case v.Header != nil:
		g.Format, g.KeyID = formatEnvelope, v.Header.KeyID
	case direct:
		g.Format = "direct"
	case v.KMS():
		g.Format = "other"
	case v.Provider != stored.Plaintext:
		g.Keys = []Key{{Label: readpath.Label(staticSlot(v.Provider, o.name))}}
	}
	for _, slot := range v.Slots() {
		g.Keys = append(g.Keys, Key{readpath.Label(slot), slot.Key.Version})
	}
	slices.SortFunc(g.Keys, func(a, b Key) int { return cmp.Compare(a.Label, b.Label) })
	fields := []string{g.Resource, string(g.Provider), g.Name, g.Format, g.KeyID}
	for _, key := range g.Keys {
		fields = append(fields, key.Label, key.Version)
	}
	id := strings.Join(fields, "\x00")
	if t.groups[id] == nil {
		first := g
		first.tenant = o.tenant
		first.ShortOfSlots = g.Format == formatEnvelope && !o.tenant &&
			len(g.Keys) < t.options.Keys.ConfiguredSlots(v.Header.Slots)
		t.groups[id] = &first
	}
	return t.groups[id]
}

// addPlaintext counts what a group leaves in the clear that should not be.
func (t *tally) addPlaintext(g *Group, sensitive bool) {
	encrypts := sensitive
	if t.options.Keys.Encryption != nil {
		encrypts = !neverEncrypted(g.Resource) && encryptionfile.Encrypts(t.options.Keys.Encryption, g.Resource)
	}
	g.Sensitive = sensitive || encrypts || g.Provider != stored.Plaintext
	if g.Provider == stored.Plaintext && encrypts {
		t.InTheClear += g.Objects
	}
	if g.Provider == stored.Plaintext && g.Sensitive {
		t.OldPlaintext += g.OldRevisions
	}
}

func (t *tally) finish() Source {
	sensitive, mostSlots := map[string]bool{"secrets": true}, map[string]int{}
	for _, g := range t.groups {
		if g.Provider != stored.Plaintext && g.Provider != stored.Unknown {
			sensitive[g.Resource] = true
		}
		if g.Format == formatEnvelope && g.Objects > 0 && len(t.options.Keys.Backends) == 0 {
			mostSlots[g.Name] = max(mostSlots[g.Name], len(g.Keys))
		}
	}
	for _, id := range slices.Sorted(maps.Keys(t.groups)) {
		g := t.groups[id]
		g.ShortOfSlots = g.ShortOfSlots || (g.Format == formatEnvelope && len(g.Keys) < mostSlots[g.Name])
		if g.ShortOfSlots {
			t.ShortOfSlots += g.Objects
		}
		t.addPlaintext(g, sensitive[g.Resource])
		t.Groups = append(t.Groups, *g)
	}
	for _, key := range slices.Sorted(maps.Keys(t.dead)) {
		t.DeadSlots = append(t.DeadSlots, t.dead[key])
	}
	slices.SortFunc(t.LostObjects, func(a, b stored.Problem) int { return cmp.Compare(a.Object, b.Object) })
	t.KEKAges = t.ages.list()
	return t.Source
}
