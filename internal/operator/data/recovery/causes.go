package recovery

import (
	"cmp"
	"errors"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

const (
	// MaxNames bounds the names in a list of causes, beyond the FewNames that each cause may always have.
	MaxNames = 1000
	// FewNames is how many objects of a cause a table shows.
	FewNames  = 20
	maxCauses = 100
)

// Cause is one reason, and the objects that it holds for. Scripts read it as JSON.
type Cause struct {
	Reason string `json:"reason"`
	// Example is one object's own error, where that says more.
	Example string `json:"example,omitempty"`
	// Count includes the objects that are too many to name.
	Count   int      `json:"count"`
	Objects []string `json:"objects"`
}

// lacksEscrow is a failure that the right escrow key would cure.
type lacksEscrow struct {
	advice string
	error
}

// tally groups objects by reason, in bounded memory.
type tally struct {
	count  int
	named  []stored.Problem
	groups []Cause
}

func (t *tally) add(object string, err error) {
	cause := Cause{Reason: err.Error()}
	if lacks, ok := errors.AsType[lacksEscrow](err); ok {
		cause = Cause{Reason: lacks.advice, Example: err.Error()}
	}
	group := t.group(cause)
	t.count++
	group.Count++
	if len(t.named) < MaxNames || group.Count <= FewNames {
		group.Objects = append(group.Objects, object)
		t.named = append(t.named, stored.Problem{Object: object, Reason: err.Error()})
	}
}

func (t *tally) group(cause Cause) *Cause {
	same := func(c Cause) bool { return c.Reason == cause.Reason }
	if len(t.groups) >= maxCauses && !slices.ContainsFunc(t.groups, same) {
		cause = Cause{Reason: "other reasons", Example: cause.Reason}
	}
	if !slices.ContainsFunc(t.groups, same) {
		t.groups = append(t.groups, cause)
	}
	return &t.groups[slices.IndexFunc(t.groups, same)]
}

// problems lists the objects one by one, by name.
func (t *tally) problems() []stored.Problem {
	slices.SortFunc(t.named, func(a, b stored.Problem) int { return cmp.Compare(a.Object, b.Object) })
	return append([]stored.Problem{}, t.named...)
}

// causes has the commonest cause first.
func (t *tally) causes() []Cause {
	for _, c := range t.groups {
		slices.Sort(c.Objects)
	}
	slices.SortFunc(t.groups, func(a, b Cause) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Reason, b.Reason))
	})
	return append([]Cause{}, t.groups...)
}
