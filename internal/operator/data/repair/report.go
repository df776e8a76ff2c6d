package repair

import (
	"fmt"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// State is what came of trying to open a stored value.
type State string

// The states.
const (
	Opens State = "opens"
	// Damaged means that the KEK opens and the ciphertext fails, so no key will ever help.
	Damaged State = "damaged"
	// Unreadable is any other definite failure. The value may be intact, and only lack a key.
	Unreadable State = "unreadable"
	// Untried means that nothing is known, as in an outage.
	Untried State = "untried"
)

// Action is what becomes of an object.
type Action string

// The actions.
const (
	Leave    Action = "left"
	Planned  Action = "would be replaced"
	Replaced Action = "replaced"
)

// Object is a live object that does not open, or that --object names. Scripts read it as JSON.
type Object struct {
	Name   string `json:"object"`
	Key    string `json:"key"`
	State  State  `json:"state"`
	Reason string `json:"reason,omitempty"`
	Action Action `json:"action"`
	// Why says why it is left, and what to do.
	Why string `json:"why,omitempty"`

	named bool
	// digest is that of the value that was examined, and provider says who wrote it.
	digest   [32]byte
	provider string
	backup   []byte
}

// Report is the outcome of a repair. Scripts read it as JSON.
type Report struct {
	// Verdict says whether every object now opens, or would after a dry run's plan.
	Verdict verdict.Answer    `json:"verdict"`
	Reasons []string          `json:"reasons"`
	DryRun  bool              `json:"dryRun"`
	Etcd    etcdread.Evidence `json:"etcd"`
	Backup  etcdread.Evidence `json:"backup"`
	// Intact counts the objects that opened.
	Intact  int       `json:"intact"`
	Objects []*Object `json:"objects"`
	// Saved is the file with the values that were replaced, if there is one.
	Saved string `json:"saved,omitempty"`
}

// Count returns how many objects meet with an action.
func (r *Report) Count(action Action) (n int) {
	for _, o := range r.Objects {
		if o.Action == action {
			n++
		}
	}
	return n
}

func (r *Report) judge() {
	left := map[State]int{}
	for _, o := range r.Objects {
		if o.Action == Leave {
			left[o.State]++
		}
	}
	var v verdict.Verdict
	v.Saw("every live object was read")
	if n := left[Damaged] + left[Unreadable]; n > 0 {
		v.Refute(fmt.Sprintf("%d objects do not open, and are left as they are", n))
	}
	if n := left[Untried]; n > 0 {
		v.Doubt(fmt.Sprintf("%d objects could not be tried; see why, and run this again", n))
	}
	r.Verdict, r.Reasons = v.Answer(), append([]string{}, v.Reasons()...)
}
