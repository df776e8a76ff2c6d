package keyring

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

const (
	// maxRows is the size of the table. When it is full, the evictAtOnce least recently used rows go.
	maxRows     = 16384
	evictAtOnce = 64
	// peerQuota is further room, for KEKs that only peers have shown.
	peerQuota = 256
)

// entry is a row of the table, with the header or the specimen that it is about.
type entry struct {
	// id is the header as stored, or a specimen's name.
	id       string
	specimen *store.Specimen
	row      atomic.Pointer[table.Row]
	// key is made from the row's secret when needed, because it is ten times the size.
	key  atomic.Pointer[weak.Pointer[envelope.Key]]
	used atomic.Int64

	// Keyring.mu guards these. group is nil once the row is forgotten.
	group  *group
	rescue *envelope.Header
}

// header parses the header of an entry that is no specimen. It has been parsed before.
func (e *entry) header() *envelope.Header {
	header, _ := envelope.ParseHeader([]byte(e.id))
	return header
}

// openKey returns the KEK if a call may use it. e may be nil.
func (e *entry) openKey() *envelope.Key {
	if e == nil {
		return nil
	}
	row := e.row.Load()
	if !row.Serves(time.Now()) {
		return nil
	}
	if made := e.key.Load(); made != nil {
		if key := made.Value(); key != nil {
			return key
		}
	}
	key, _ := e.header().Restore(*row.Secret) // The MAC has held before.
	e.key.Store(new(weak.Make(key)))
	return key
}

// index finds entries by id. Reading it needs no lock.
type index struct {
	entries sync.Map
	uses    atomic.Int64
}

// find returns nil for an id that is not known.
func (x *index) find(id string) *entry {
	found, _ := x.entries.Load(id)
	e, _ := found.(*entry)
	return e
}

func (x *index) touch(e *entry) { e.used.Store(x.uses.Add(1)) }

// group is the rows that are under the same keys, and so have the same Reach.
type group struct {
	// slots name the keys, and hold no ciphertext.
	slots     []envelope.Slot
	specimens bool
	reach     table.Reach
	entries   map[*entry]bool
	// openers has the id of each member that has opened one of them in this process.
	openers map[string]bool
}

func (g *group) wasOpenedBy(p readpath.Path) bool {
	return slices.ContainsFunc(p, func(r readpath.Reader) bool { return g.openers[r.ID] })
}

// holders returns the readers among p that may open g's rows.
func (g *group) holders(p paths) (live, retired readpath.Path) {
	if !g.specimens {
		return p.live.Holders(g.slots), p.retired.Holders(g.slots)
	}
	// Data that is no envelope is offered to every backend that reads such data.
	key := g.slots[0].Key.Name
	live = slices.DeleteFunc(slices.Clone(p.live), func(r readpath.Reader) bool { return !r.Legacy })
	retired = slices.DeleteFunc(slices.Clone(p.retired), func(r readpath.Reader) bool {
		return !r.Legacy || !r.Names(key)
	})
	if len(retired) > 0 && !live.Names(key) {
		return nil, retired
	}
	return live, retired
}

// rows is the table of KEKs. Keyring.mu guards it.
type rows struct {
	groups map[string]*group
	// known counts the rows, and the others those that have a KEK, are a peer's, or are rescued.
	known, open, peers, rescued int
	// nextDue is when tendRows means to wake.
	nextDue time.Time
}

func (t *rows) all() iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		for _, g := range t.groups {
			for e := range g.entries {
				if !yield(e) {
					return
				}
			}
		}
	}
}

// byRecentUse returns the entries that match, the most recently used first.
func (t *rows) byRecentUse(match func(*entry) bool) (entries []*entry) {
	for e := range t.all() {
		if match(e) {
			entries = append(entries, e)
		}
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Compare(b.used.Load(), a.used.Load()) })
	return entries
}

func (t *rows) count(row *table.Row, by int) {
	t.known += by
	if row.Secret != nil {
		t.open += by
	}
	if row.Peer {
		t.peers += by
	}
	if row.Rescued() {
		t.rescued += by
	}
}

// rowOf returns the row of a header or a specimen. That of one which is not known is empty.
func (k *Keyring) rowOf(id string) table.Row {
	if e := k.index.find(id); e != nil {
		return *e.row.Load()
	}
	return table.Row{}
}

// The methods below need k.mu.

// add puts e in the table as row, unless its id is known. It returns the table's entry.
func (k *Keyring) add(e *entry, row table.Row, slots []envelope.Slot) *entry {
	if known := k.index.find(e.id); known != nil {
		return known
	}
	row.Jitter = pause.UpTo(table.MaxJitter)
	e.row.Store(&row)
	k.index.entries.Store(e.id, e)
	k.index.touch(e)
	k.count(&row, 1)
	k.join(e, slots)
	k.disk.rowsChanged()
	k.evict(true, k.peers-peerQuota)
	if over := k.known - k.peers - maxRows; over > 0 {
		k.evict(false, over+evictAtOnce)
	}
	return e
}

func (k *Keyring) addHeader(header *envelope.Header, row table.Row) *entry {
	return k.add(&entry{id: string(header.Bytes())}, row, header.Slots)
}

func (k *Keyring) addSpecimen(specimen store.Specimen, row table.Row) *entry {
	row.Specimen = true
	return k.add(&entry{id: specimenID(specimen), specimen: &specimen}, row, specimenSlots(specimen))
}

func specimenID(s store.Specimen) string { return "specimen of " + s.Type + ":" + s.Key }

func specimenSlots(s store.Specimen) []envelope.Slot {
	return []envelope.Slot{{Type: s.Type, Wrapped: backends.Wrapped{Key: backends.Key{Name: s.Key}}}}
}

// evict forgets the n least recently used rows, either of the peers or of the rest.
func (k *Keyring) evict(peers bool, n int) {
	if n <= 0 {
		return
	}
	mayGo := k.byRecentUse(func(e *entry) bool {
		row := e.row.Load()
		return row.Peer == peers && !row.Rescued() && (k.own == nil || e.id != k.own.id)
	})
	for _, e := range mayGo[max(0, len(mayGo)-n):] {
		k.forget(e)
	}
}

func (k *Keyring) forget(e *entry) {
	k.count(e.row.Load(), -1)
	k.index.entries.Delete(e.id)
	k.leave(e)
	k.disk.uncache(e.id)
	k.disk.rowsChanged()
}

// join puts e in the group of slots' keys.
func (k *Keyring) join(e *entry, slots []envelope.Slot) {
	k.leave(e)
	id := groupID(slots, e.specimen != nil)
	g := k.groups[id]
	if g == nil {
		g = &group{specimens: e.specimen != nil, entries: map[*entry]bool{}, openers: map[string]bool{}}
		for _, slot := range slots {
			g.slots = append(g.slots, envelope.Slot{Type: slot.Type, Wrapped: backends.Wrapped{Key: slot.Key}})
		}
		g.reach = k.reachOf(g, k.paths())
		k.groups[id] = g
	}
	e.group, g.entries[e] = g, true
	k.tell(e, table.Event{Kind: table.Reached, Reach: g.reach})
}

func (k *Keyring) leave(e *entry) {
	if g := e.group; g != nil {
		e.group = nil
		delete(g.entries, e)
		if len(g.entries) == 0 {
			delete(k.groups, groupID(g.slots, g.specimens))
		}
	}
}

func groupID(slots []envelope.Slot, specimens bool) string {
	var keys []string
	for _, slot := range slots {
		keys = append(keys, fmt.Sprintf("%q", identityOf(slot)))
	}
	slices.Sort(keys)
	return fmt.Sprint(specimens, keys)
}

func (k *Keyring) reachOf(g *group, p paths) table.Reach {
	live, retired := g.holders(p)
	reach := table.Reach{Retired: len(retired) > 0, Lease: k.OutageLease}
	for _, m := range k.members {
		reach.Locked = reach.Locked || m.locks()
		if slices.ContainsFunc(live, func(r readpath.Reader) bool { return r.Backend == m.backend.calls }) {
			reach.Live = max(reach.Live, m.access())
		}
	}
	return reach
}

// followReach tells the rows what a probe or a config has changed for them.
func (k *Keyring) followReach() {
	p := k.paths()
	for _, g := range k.groups {
		if reach := k.reachOf(g, p); reach != g.reach {
			g.reach = reach
			for e := range g.entries {
				k.tell(e, table.Event{Kind: table.Reached, Reach: reach})
			}
		}
	}
}

// tell is the one way in which a row changes. It has the effects carried out, but
// for Ask, Rewrap and List, which it leaves to its caller. e may be nil or forgotten.
func (k *Keyring) tell(e *entry, event table.Event) table.Effects {
	if e == nil || e.group == nil {
		return 0
	}
	before := e.row.Load()
	row, effects := table.Next(*before, event, time.Now())
	e.row.Store(&row)
	k.count(before, -1)
	k.count(&row, 1)
	k.reportDangers(e, effects)
	switch {
	case effects.Has(table.Forget):
		k.forget(e)
		return effects
	case effects.Has(table.Uncache):
		k.disk.uncache(e.id)
	case effects.Has(table.Cache):
		k.disk.cache(e.id, row)
	}
	if effects.Has(table.Store) {
		k.disk.rowsChanged()
	}
	if !row.Due.IsZero() && row.Due.Before(k.nextDue) {
		k.nextDue = row.Due
		k.rowsWake.Raise()
	}
	return effects
}

func (k *Keyring) reportDangers(e *entry, effects table.Effects) {
	var danger Danger
	var message string
	switch {
	case effects.Has(table.ReportRevoked):
		danger, message = Revoked, "dropped KEKs, since access to them is revoked"
	case effects.Has(table.ReportExpired):
		danger, message = Expired, "dropped KEKs, since no backend has opened them within the outage lease"
	case effects.Has(table.ReportStranded):
		danger, message = Stranded, "dropped KEKs that no configured backend holds"
	case effects.Has(table.ReportUnrecognised):
		danger, message = Unrecognised, "no backend recognises a KEK any more, so this may be its last copy; "+
			"restore the backend's key, or rewrap the data now"
	default:
		return
	}
	k.Observer.KeysEndangered(danger, 1)
	key := keyName(e.group.slots)
	if _, due := k.repeats.Due(string(danger) + key); due {
		k.Log.Error(message, "key", key)
	}
}

// ServerSeen says that every API server which now calls has started after a time. asksAll
// says that one has begun to read the stored data, whenever it started.
func (k *Keyring) ServerSeen(startedAfter time.Time, asksAll bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if asksAll || startedAfter.After(k.record.Since) {
		k.record.Unlearned = false
	}
	k.unreadable.clear(func(listed *unreadableKey) bool { return startedAfter.After(listed.last) })
	for e := range k.all() {
		k.tell(e, table.Event{Kind: table.ServerStarted, At: startedAfter})
	}
}
