package audit

import (
	"fmt"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
)

// Verdict is how far a report can be relied on.
type Verdict string

// The verdicts. A report is OK under the first two.
const (
	// Proven means that nothing was assumed.
	Proven Verdict = "proven"
	// Assumed means that no fault was found, but that something was taken on trust.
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

func (g Group) kms() bool { return g.Provider == stored.KMSv1 || g.Provider == stored.KMSv2 }

// stateGrounds says what the report rests on, and gives the verdict.
func (r *Report) stateGrounds(keys *unlock.Keys) {
	r.Proven, r.Assumed, r.NotChecked = []string{}, []string{}, []string{}
	for _, s := range r.Sources {
		r.stateSource(s, keys)
	}
	if keys.Encryption == nil {
		r.Assumed = append(r.Assumed, "The API server lists each object's provider, and asks a keyring that holds "+
			"its key. Give --encryption-config to check that.")
	} else {
		r.NotChecked = append(r.NotChecked, "Whether the API server starts with its file. Ask doctor.")
	}
	r.NotChecked = append(r.NotChecked, "Other backups, later writes, and whether old revisions open.")
	switch {
	case !r.OK:
		r.Verdict = Failed
	case len(r.Assumed) > 0:
		r.Verdict = Assumed
	default:
		r.Verdict = Proven
	}
}

func (r *Report) stateSource(s Source, keys *unlock.Keys) {
	var readable, untriedKMS, untriedStatic, envelopes, outside int
	for _, g := range s.Groups {
		readable += g.readable
		if g.kms() {
			untriedKMS += g.untried()
		} else {
			untriedStatic += g.untried()
		}
		if g.Format == formatEnvelope {
			envelopes += g.Objects
		}
		if g.Resource == stored.OtherResource {
			outside += g.Objects
		}
	}
	state := func(list *[]string, objects int, text string) {
		if objects > 0 {
			*list = append(*list, fmt.Sprintf("%s: %d %s", s.Name, objects, text))
		}
	}
	if len(r.WithoutKeys) > 0 {
		state(&r.Proven, readable, "objects were decrypted with keys that stay.")
	} else {
		state(&r.Proven, readable, "objects were decrypted.")
	}
	if keys.Encryption != nil && s.Lost == 0 {
		state(&r.Proven, s.Objects-outside, "objects have their provider in the EncryptionConfiguration.")
	}
	const trusted = "objects are under the keys that they name, and those keys work. "
	state(&r.Assumed, untriedKMS, trusted+"No KMS was asked: give --config to decrypt them.")
	state(&r.Assumed, untriedStatic, trusted+"Give --encryption-config to decrypt them.")
	state(&r.Assumed, outside, "values outside the --etcd-prefix are another API server's, which can read them.")
	if !s.SlotsChecked {
		state(&r.NotChecked, envelopes,
			"envelopes may be short of slots. Only --config says how many they should have.")
	}
	for _, prefix := range s.OtherPrefixes {
		r.NotChecked = append(r.NotChecked, fmt.Sprintf("%s: the objects in the clear under %s. "+
			"Leave out --etcd-prefix to cover them.", s.Name, prefix))
	}
}
