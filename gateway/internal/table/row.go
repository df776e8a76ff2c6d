// Package table holds the rules for one known KEK: when it is in memory, when a backend is asked for
// it, and when it is forgotten. [Next] is a pure function. The keyring has a Row for each KEK that it
// knows, tells it what happens, and carries out the effects. The files in testdata show each rule.
package table

import (
	"time"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// Row is all that is known of one KEK.
type Row struct {
	// Secret is nil unless the KEK is in memory.
	Secret *envelope.Secret
	// Recalled says that Secret is from the key cache, and that no backend has opened it since the
	// start. It serves only in an outage, since it may have been revoked meanwhile.
	Recalled bool
	// Specimen says that the row stands for a key of data that is no envelope. It never has a Secret.
	Specimen bool
	// Peer says that only another node has shown the header, and no data has needed it.
	Peer  bool
	Reach Reach
	// Jitter brings its renewal and its retries forward, so that nodes which start together do not ask together.
	Jitter time.Duration

	// Opened is when a backend last opened it. The lease runs from then.
	Opened time.Time
	// Due is when it wants its next Tick, if ever.
	Due time.Time
	// RefusedSince is zero unless its backends turned it down when they were last asked.
	RefusedSince time.Time
	// Listed says that they have done so twice.
	Listed bool
	// RetiredAt is zero unless only retired backends open it. It is also when it was last needed.
	RetiredAt time.Time
	Rescue    Rescue
}

// Rescue is the state of the gateway's own copy of a KEK that its backends have disowned.
type Rescue struct {
	// Wanted says that the next Tick is to make the copy.
	Wanted bool
	// NeededAt is when the copy was made or last used. It is zero if there is none.
	NeededAt time.Time
	// IdleSince is when an API server that started after NeededAt was first seen, if one was.
	IdleSince time.Time
}

// Reach is what the config and the backends' health mean for one KEK.
type Reach struct {
	// Live is the best state among the backends that may hold a slot, retired ones aside.
	Live Access
	// Retired says that a retired backend may hold a slot.
	Retired bool
	Locked  bool
	Lease   time.Duration
}

// Access is the state of a KEK's backends, from worst to best.
type Access int

// The values of Access.
const (
	NoBackend Access = iota
	Refusing
	Down
	Up
)

// Serves reports whether a call may use the Secret.
func (r Row) Serves(now time.Time) bool {
	return r.Secret != nil && !r.Recalled && now.Before(r.LeaseEnds())
}

// LeaseEnds is zero if no backend is known to have opened the KEK.
func (r Row) LeaseEnds() time.Time {
	if r.Opened.IsZero() {
		return time.Time{}
	}
	return r.Opened.Add(r.Reach.Lease)
}

// Stranded reports whether the config has no backend for the KEK, not even a retired one.
func (r Row) Stranded() bool { return r.Reach.Live == NoBackend && !r.Reach.Retired }

// Retired reports whether only retired backends open the KEK.
func (r Row) Retired() bool { return !r.RetiredAt.IsZero() }

// Rescued reports whether the gateway keeps a copy of its own.
func (r Row) Rescued() bool { return !r.Rescue.NeededAt.IsZero() }

// Watched reports whether the row must be told of each call that uses it.
func (r Row) Watched() bool { return r.Peer || r.Retired() || r.Rescued() }

// Event is something that has happened. Each kind says which other fields it has.
type Event struct {
	Kind   Kind
	Secret *envelope.Secret
	At     time.Time
	Reach  Reach
}

// Kind is a sort of Event.
type Kind int

// The kinds of Event.
const (
	// Reached gives the row a new Reach: at first, and after a probe, a lock or a new config.
	Reached Kind = iota
	// Recalled has the Secret from the key cache. A backend last opened it At.
	Recalled
	// FellBack says that a call needs the KEK, and that its backends are in an outage.
	FellBack
	// Opened has the Secret, as a backend has just unwrapped it.
	Opened
	// OpenedByRetired is Opened, by a retired backend.
	OpenedByRetired
	// OpenedByRescue is Opened, from the gateway's own copy.
	OpenedByRescue
	// Unanswered says that a backend which was asked is in an outage.
	Unanswered
	// Revoked says that each backend denied access, or has disabled, lost or retired the key.
	Revoked
	// Disowned says that each backend answered that the slot is not its own.
	Disowned
	// Refused says that some backends have revoked it, and the others disown it.
	Refused
	// Rescued says that the copy has been made.
	Rescued
	// Used says that a call was served under a row that is Watched.
	Used
	// Doubted says that there is reason to ask its backends now.
	Doubted
	// ServerStarted says that every API server which now calls has started after At.
	ServerStarted
	// Tick says that Due has come.
	Tick
)

// Effects is a set of things that must happen.
type Effects uint16

// The effects. Only a Tick has Ask or Rewrap.
const (
	// Ask has the backends that are not retired open the header.
	Ask Effects = 1 << iota
	// Rewrap has today's writers wrap the Secret, for a rescue.
	Rewrap
	// Cache puts the Secret in the key cache, and Uncache takes it out.
	Cache
	Uncache
	// Store writes the row to stateDir.
	Store
	// Forget takes the row out of the table.
	Forget
	// List shows the KEK as unreadable data.
	List
	// The rest log and count a KEK that may not open again.
	ReportRevoked
	ReportExpired
	ReportUnrecognised
	ReportStranded
)

// Has reports whether e holds one.
func (e Effects) Has(one Effects) bool { return e&one != 0 }
