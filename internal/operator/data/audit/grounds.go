package audit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// Verdict is how far a report can be relied on.
type Verdict string

// The verdicts. A report is OK under the first two.
const (
	// Proven means that nothing was assumed.
	Proven Verdict = "proven"
	// Assumed means that the answer is yes, but that the question was narrowed for want of a file.
	Assumed Verdict = "assumed"
	Failed  Verdict = "failed"
)

// untried counts the encrypted objects that were neither decrypted nor found lost.
func (g Group) untried() int {
	if g.Provider == stored.Plaintext {
		return 0
	}
	return g.Objects - g.readable - g.lost
}

// count adds up a figure over the groups of the cluster that is audited.
func (s Source) count(figure func(Group) int) (sum int) {
	for _, g := range s.Groups {
		if !g.tenant {
			sum += figure(g)
		}
	}
	return sum
}

// question is the widest one that the given files can answer.
func question(o Options) string {
	config, encryption := len(o.Keys.Backends) > 0, o.Keys.Encryption != nil
	switch {
	case len(o.Without) > 0:
		return fmt.Sprintf("Can these sources and files do without %s?", strings.Join(o.Without, " and "))
	case o.MaxAge > 0:
		return fmt.Sprintf("Is all live, encrypted data under a KEK at most %s old?", text.FormatDuration(o.MaxAge))
	case config && encryption:
		return "Does every live object open, and is it protected as these files say?"
	case config:
		return "Does every live KMS object open, also through its slots of the backends that write?"
	case encryption:
		return "Is every live object stored as the EncryptionConfiguration says, under a provider that it lists?"
	}
	return "Is every live value well formed?"
}

// conclude adds what the sources show to v, and gives the answer.
func (r *Report) conclude(o Options, v verdict.Verdict) {
	r.Assumed, r.NotChecked = []string{}, []string{}
	r.Notes = []string{"Backups need the keys that they were written under: before deleting a key, " +
		"audit each one that you may restore, with a further --snapshot."}
	for _, s := range r.Sources {
		s.judge(o, &v)
		if o.MaxAge > 0 {
			s.judgeAge(o.MaxAge, &v)
		}
		r.noteLeftovers(s)
		if len(o.Without) == 0 {
			r.stateLimits(s, o.Keys)
		}
	}
	if len(o.Without) == 0 && o.Keys.Encryption == nil {
		r.Assumed = append(r.Assumed,
			"Whether the API server lists each object's provider. Give --encryption-config.")
	}
	if len(o.Without) > 0 && v.Answer() == verdict.Yes {
		v.Saw("No object in these sources would be lost.")
	}
	r.Question, r.Answer, r.OK, r.fault = question(o), v.Answer(), v.Answer() == verdict.Yes, v.Err()
	r.Proven, r.Reasons = append([]string{}, v.Seen...), append([]string{}, v.Reasons()...)
	switch {
	case !r.OK:
		r.Verdict = Failed
	case len(r.Assumed) > 0:
		r.Verdict = Assumed
	default:
		r.Verdict = Proven
	}
}

// state hands on a sentence about so many objects, unless there are none.
func (s Source) state(to func(string), objects int, words string) {
	if objects > 0 {
		to(fmt.Sprintf("%s: %d %s", s.Name, objects, words))
	}
}

func (s Source) judge(o Options, v *verdict.Verdict) {
	removing, keys := len(o.Without) > 0, o.Keys
	switch {
	case s.Lost > 0 && removing:
		v.Refute(fmt.Sprintf("keep the key: %d objects would be lost in %s", s.Lost, s.Name))
	case s.Lost > 0:
		s.state(v.Refute, s.Lost, "objects cannot be read")
	case keys.Encryption != nil:
		s.state(v.Saw, s.count(func(g Group) int { return g.Objects }),
			"objects have their provider in the EncryptionConfiguration.")
	default:
		s.state(v.Saw, s.count(func(g Group) int { return g.Objects }), "objects are well formed.")
	}
	s.state(v.Saw, s.count(func(g Group) int { return g.readable }), "objects were decrypted.")
	for _, d := range s.DeadSlots {
		if d.Writer != "" {
			s.state(v.Refute, d.Objects, fmt.Sprintf("objects have a slot that backend %s, which writes, "+
				"does not open; mend that backend, or run rewrap", d.Writer))
		}
	}
	switch {
	case removing:
	case keys.Encryption != nil:
		s.state(v.Refute, s.InTheClear,
			"objects are in the clear, although the EncryptionConfiguration encrypts them; run rewrap")
	case len(keys.Backends) > 0:
		s.state(v.Doubt, s.InTheClear,
			"objects are in the clear, and may be meant to be encrypted; run rewrap, or give --encryption-config")
	}
}

// noteLeftovers tells where plaintext outlives its encryption.
func (r *Report) noteLeftovers(s Source) {
	s.state(func(note string) { r.Notes = append(r.Notes, note) }, s.OldPlaintext,
		"old revisions hold plaintext until etcd is compacted and defragmented, and for good in backups.")
	if !slices.ContainsFunc(s.Groups, func(g Group) bool { return g.Provider != stored.Plaintext }) {
		return
	}
	cure := `"etcdctl defrag" on each member`
	if s.Evidence.Kind == etcdread.KindSQLite {
		cure = "SQLite's VACUUM"
	}
	r.NotChecked = append(r.NotChecked,
		fmt.Sprintf("%s: freed pages, which may hold earlier plaintext until you run %s.", s.Name, cure))
}

// stateLimits says what lies beyond the question, and which flag would widen it.
func (r *Report) stateLimits(s Source, keys *unlock.Keys) {
	untried := s.count(Group.untried)
	flag := "--config"
	if len(keys.Backends) > 0 || !slices.ContainsFunc(s.Groups, func(g Group) bool { return g.Provider.KMS() }) {
		flag = "--encryption-config"
	}
	if untried > 0 {
		r.Assumed = append(r.Assumed, fmt.Sprintf("Whether %d objects of %s open. Give %s.", untried, s.Name, flag))
	}
	for _, prefix := range s.OtherPrefixes {
		r.NotChecked = append(r.NotChecked, fmt.Sprintf("%s: the objects under %s. "+
			"Leave out --etcd-prefix to cover them, unless they are another cluster's.", s.Name, prefix))
	}
}
