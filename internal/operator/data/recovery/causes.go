package recovery

import (
	"cmp"
	"errors"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// Cause is one reason, and every object that failed for it. Scripts read it as JSON.
type Cause struct {
	Reason string `json:"reason"`
	// Example is the first object's own error, where that says more.
	Example string   `json:"example,omitempty"`
	Objects []string `json:"objects"`
}

// lacksEscrow is a failure that the right escrow key would cure.
type lacksEscrow struct {
	advice string
	error
}

// failure is an object that was not recovered.
type failure struct {
	object string
	err    error
}

// problems lists failures one by one, by name.
func problems(failures []failure) []stored.Problem {
	all := []stored.Problem{}
	for _, f := range failures {
		all = append(all, stored.Problem{Object: f.object, Reason: f.err.Error()})
	}
	slices.SortFunc(all, func(a, b stored.Problem) int { return cmp.Compare(a.Object, b.Object) })
	return all
}

// causes groups failures, the commonest cause first.
func causes(failures []failure) []Cause {
	byName := func(a, b failure) int { return cmp.Compare(a.object, b.object) }
	all, index := []Cause{}, map[string]int{}
	for _, f := range slices.SortedFunc(slices.Values(failures), byName) {
		cause := Cause{Reason: f.err.Error()}
		if lacks, ok := errors.AsType[lacksEscrow](f.err); ok {
			cause = Cause{Reason: lacks.advice, Example: f.err.Error()}
		}
		if _, known := index[cause.Reason]; !known {
			index[cause.Reason] = len(all)
			all = append(all, cause)
		}
		group := &all[index[cause.Reason]]
		group.Objects = append(group.Objects, f.object)
	}
	slices.SortStableFunc(all, func(a, b Cause) int { return cmp.Compare(len(b.Objects), len(a.Objects)) })
	return all
}
