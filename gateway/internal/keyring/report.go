package keyring

import (
	"cmp"
	"errors"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
)

// Report is the keyring's state for operators.
type Report struct {
	Phase Phase
	// Err is nil if the keyring can serve.
	Err    error
	KeyID  string
	Direct bool
	// Epoch changes with KeyID, and when the keyring has lost its history.
	Epoch string
	// Header is that of the current KEK, if there is one.
	Header []byte
	// Pending describes a change of key that waits for a backend, if any does.
	Pending string
	// Slots counts the current KEK's slots, and WantSlots the writing backends.
	Slots, WantSlots int
	LeaseLeft        time.Duration
	// CachedKeys counts the KEKs in memory. KnownKeys also counts those of
	// which only the header is.
	CachedKeys, KnownKeys int
	Unreadable            []Unreadable
	Backends              []BackendReport
	Directories           []DirectoryReport
	// RemembersSince is when stateDir began to record headers.
	RemembersSince time.Time
}

// BackendReport is one backend's part of a Report.
type BackendReport struct {
	Name        string
	DecryptOnly bool
	Probed      bool
	HasSlot     bool
	// Locations describes the backend itself, and then each replica.
	Locations []LocationReport
}

// LocationReport is the state of one location of a backend.
type LocationReport struct {
	Info backends.Info
	// Err is the verdict of the latest probe.
	Err error
	// Breaker is "closed", "half-open" or "open".
	Breaker string
	// LastFailure is of a call or a probe, and may have passed.
	LastFailure   error
	LastFailureAt time.Time
}

var errNotProbed = errors.New("its first probe has not finished")

// Report calls no backend, and does not wait.
func (k *Keyring) Report() Report {
	s := k.snapshot.Load()
	status, _ := s.status()
	r := Report{
		Phase: s.phase, Err: s.fault, KeyID: status.KeyID, Direct: s.Direct, Pending: s.pending(),
		Unreadable: k.failures.list(), Epoch: s.epoch.ID,
	}
	if s.kek != nil {
		r.Header = s.kek.header.Bytes()
	}
	r.CachedKeys, r.KnownKeys = k.cache.size()
	if k.directories != nil {
		r.Directories, r.RemembersSince = k.directories.report()
	}
	if s.key != nil {
		r.Slots = len(s.kek.header.Slots)
		r.LeaseLeft = max(0, time.Until(s.kek.lease.ends(s.Lease)))
	}
	for _, m := range s.members {
		if m.writes() && !s.Direct {
			r.WantSlots++
		}
		_, hasSlot := s.slots[m.backend]
		r.Backends = append(r.Backends, BackendReport{
			Name: m.Name, DecryptOnly: m.DecryptOnly, Probed: m.probed(), HasSlot: hasSlot && s.key != nil,
			Locations: reportLocations(m),
		})
	}
	return r
}

func reportLocations(m member) []LocationReport {
	var all []LocationReport
	for _, l := range m.backend.calls.Locations() {
		report := LocationReport{Info: l.Backend().Info(), Breaker: l.State()}
		report.LastFailureAt, report.LastFailure = l.LastFailure()
		if health := l.Health(); m.probed() && health.Probed() {
			report.Err = health.Err
		} else if m.probed() {
			report.Err = cmp.Or(health.Err, errNotProbed)
		}
		all = append(all, report)
	}
	return all
}
