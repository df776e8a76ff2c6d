package keyring

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/text"
	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// Alarm is a kind of fault that lets the keyring serve, and needs an operator.
type Alarm string

// The alarms. The gateway adds ConfigRefused.
const (
	ConfigRefused    Alarm = "config_refused"
	DataStranded     Alarm = "stranded"
	RetiredKeyNeeded Alarm = "retired_key_needed"
	KEKRescued       Alarm = "rescued"
)

// Alarms lists every Alarm.
func Alarms() []Alarm { return []Alarm{ConfigRefused, DataStranded, RetiredKeyNeeded, KEKRescued} }

// With returns the alarm with what an operator is told.
func (a Alarm) With(message string) *adminpb.Alarm {
	return &adminpb.Alarm{Kind: string(a), Message: text.Clip(message, 2*maxCause)}
}

var errNotProbed = errors.New("its first probe has not finished")

// Report is the keyring's state for operators. It calls no backend.
func (k *Keyring) Report() *adminpb.GetStatusResponse {
	s := k.snapshot.Load().settled()
	status, _ := s.status()
	r := &adminpb.GetStatusResponse{
		Listen: text.Printable(k.Socket), Format: string(s.Format), ConfigHash: s.Hash,
		Phase: string(s.phase), Locked: s.phase == Locked, Error: adminpb.Text(s.fault),
		KeyId: status.KeyID, Epoch: s.epoch.ID,
	}
	if pending := s.pending(); pending != "" {
		r.Pending = &pending
	}
	if key := s.members[0].backend.lastWrap.Load(); key != nil && s.direct() {
		r.AliasOf = s.members[0].aliasOf(*key)
	}
	if s.own != nil {
		r.Header = s.own.header.Bytes()
		r.KekCreated, r.NextTurn = adminpb.Time(s.own.created), adminpb.Time(s.own.period.End())
	}
	if s.key != nil {
		left := max(0, time.Until(k.rowOf(s.own.id).LeaseEnds()))
		r.Slots = count(len(s.own.header.Slots))
		r.LeaseLeft, r.LeaseLeftSeconds = durationpb.New(left), count(int(left.Seconds()))
	}
	for _, m := range s.members {
		if m.writes() && !s.direct() {
			r.ConfiguredSlots++
		}
		for _, l := range m.backend.locations {
			r.Backends = append(r.Backends, s.reportLocation(m, l))
		}
	}
	if s.fault != nil {
		r.Reason = firstReason(r.GetBackends())
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	r.CachedKeys, r.KnownKeys = count(k.open), count(k.known)
	r.Alarms, r.Unreadable = k.alarms(), k.unreadable.report()
	if s.started && k.disk.state != nil {
		r.RemembersSince, r.Unlearned = adminpb.Time(k.record.Since), k.record.Unlearned
		r.Directories = append(r.Directories, k.disk.stateHealth.report())
	}
	if s.started && k.disk.keys != nil {
		r.Directories = append(r.Directories, k.disk.keysHealth.report())
	}
	return r
}

// firstReason prefers a refusal, which will not pass by itself.
func firstReason(all []*adminpb.Backend) (reason string) {
	for _, b := range all {
		if b.GetHealth() == backends.Denied.String() || b.GetHealth() == backends.KeyUnusable.String() {
			return b.GetReason()
		}
		reason = cmp.Or(reason, b.GetReason())
	}
	return reason
}

func count(n int) uint32 { return uint32(n) } //nolint:gosec // Counts here are small, and never negative.

func (s *snapshot) reportLocation(m member, l *location) *adminpb.Backend {
	info, health := l.Backend().Info(), l.Health()
	_, hasSlot := s.slots[m.backend]
	lastAt, last := l.LastFailure()
	r := &adminpb.Backend{
		Name: m.Name, Type: info.Type, Key: text.Printable(info.Key), Location: text.Printable(info.Location),
		DecryptOnly: m.DecryptOnly, Retired: m.Retired, OnAccessDenied: string(m.Policy()),
		HasSlot: hasSlot && s.key != nil, Health: adminpb.NotProbed, Breaker: l.State(),
		Principal: text.Printable(info.Principal), CredentialExpiry: adminpb.Time(info.CredentialExpiry),
		LastError: adminpb.Text(last), LastErrorTime: adminpb.Time(lastAt),
	}
	verdict := health.Err
	if !health.Probed() {
		verdict = cmp.Or(health.Refusal, errNotProbed)
	}
	answer := m.backend.unwrapAnswer.Load()
	if answer != nil && policy.IsRefusal(*answer) && !m.writes() && !m.Retired {
		verdict = *answer
	} else if !m.probed() {
		return r
	}
	r.Health, r.Problem = breaker.Result(verdict), adminpb.Text(verdict)
	if verdict != nil && !errors.Is(verdict, errNotProbed) {
		r.Reason = backends.AsError(verdict).Reason()
	}
	return r
}

func (d directoryHealth) report() *adminpb.Directory {
	return &adminpb.Directory{
		Setting: d.setting,
		Path:    text.Printable(d.path),
		Problem: adminpb.Text(d.problem),
		Damage:  adminpb.Text(d.damage),
	}
}

func (u *unreadable) report() (all []*adminpb.UnreadableKey) {
	u.clear(func(listed *unreadableKey) bool { return time.Since(listed.last) > unreadableMemory })
	for _, listed := range u.keys.Values() {
		all = append(all, &adminpb.UnreadableKey{
			Key: listed.key, Kind: listed.kind.String(), Cause: listed.cause,
			Count: listed.count, LastTime: adminpb.Time(listed.last),
		})
	}
	slices.SortFunc(all, func(a, b *adminpb.UnreadableKey) int { return cmp.Compare(a.GetKey(), b.GetKey()) })
	return all
}

// alarms needs k.mu.
func (k *Keyring) alarms() (all []*adminpb.Alarm) {
	stranded := map[string]int{}
	for _, g := range k.groups {
		if (table.Row{Reach: g.reach}).Stranded() {
			stranded[keyName(g.slots)] += len(g.entries)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(stranded)) {
		all = append(all, DataStranded.With(fmt.Sprintf("the config has no backend for %s, which %d known KEKs are "+
			"under; put it back, as decryptOnly or, if nothing needs it, as retired", key, stranded[key])))
	}
	for _, m := range k.members {
		if m.Retired && slices.Contains(k.record.Needed, m.keyLabel()) {
			all = append(all, RetiredKeyNeeded.With(neededMessage(m)))
		}
	}
	if k.rescued == 0 {
		return all
	}
	needed := k.byRecentUse(func(e *entry) bool { return e.rescue != nil && e.row.Load().Rescue.IdleSince.IsZero() })
	if len(needed) > 0 {
		kept := "in stateDir"
		if k.disk.state == nil || k.disk.stateHealth.problem != nil {
			kept = "in memory, until it stops"
		}
		message := fmt.Sprintf("%s no longer opens %d KEKs, and only this gateway has them, %s; "+
			"rewrap, and then restart kube-apiserver", keyName(needed[0].header().Slots), len(needed), kept)
		all = append(all, KEKRescued.With(message))
	}
	return all
}

func neededMessage(m member) string {
	return fmt.Sprintf("a retired key is still needed: backend %s (%s) has opened data; "+
		"make it decryptOnly, rewrap, and then retire it anew", m.Name, m.keyLabel())
}

// Warnings says what works now and may soon not. It calls no backend.
func (k *Keyring) Warnings() (warnings []string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, m := range k.members {
		if holder, ok := m.Backend.(backends.TokenHolder); ok && !m.Retired && holder.TokenIsEnding() {
			warnings = append(warnings, "the token of backend "+m.Name+" is running out, "+
				"and the gateway never renews a tokenFile; renew or replace it")
		}
		versioned, ok := m.Backend.(backends.Versioned)
		if !ok || k.own == nil {
			continue
		}
		var known []backends.Key
		for _, g := range k.groups {
			if g.hasOpenRow() {
				known = append(known, m.keysAmong(g.slots)...)
			}
		}
		if warning := versioned.WarnOfVersions(m.keysAmong(k.own.header.Slots), known); warning != "" {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

func (g *group) hasOpenRow() bool {
	for e := range g.entries {
		if e.row.Load().Secret != nil {
			return true
		}
	}
	return false
}

func (m member) keysAmong(slots []envelope.Slot) (keys []backends.Key) {
	for _, slot := range slots {
		if m.reader().Holds(slot) {
			keys = append(keys, slot.Key)
		}
	}
	return keys
}
