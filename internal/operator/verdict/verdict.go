package verdict

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Answer is what a gate says. Only Yes exits 0.
type Answer string

// The answers.
const (
	Yes     Answer = "yes"
	No      Answer = "no"
	Unknown Answer = "unknown"
)

// Verdict is the evidence on a gate's question. With none, its answer is Unknown.
type Verdict struct {
	// Seen is what speaks for a yes, and Against what speaks for a no.
	Seen, Against []string
	// Missing names each piece of evidence that is lacking, and how to give it.
	Missing []string
}

// Saw records something that was seen to be true.
func (v *Verdict) Saw(fact string) { v.Seen = add(v.Seen, fact) }

// Refute records a reason for a no, and its cure.
func (v *Verdict) Refute(reason string) { v.Against = add(v.Against, reason) }

// Doubt records missing evidence, and how to give it.
func (v *Verdict) Doubt(missing string) { v.Missing = add(v.Missing, missing) }

// Join makes v a yes only if other is one too.
func (v *Verdict) Join(other Verdict) {
	v.Seen = add(v.Seen, other.Seen...)
	v.Against = add(v.Against, other.Against...)
	v.Missing = add(v.Missing, other.Reasons()[len(other.Against):]...)
}

// Answer weighs the evidence.
func (v Verdict) Answer() Answer {
	switch {
	case len(v.Against) > 0:
		return No
	case len(v.Missing) > 0 || len(v.Seen) == 0:
		return Unknown
	}
	return Yes
}

// Reasons lists what stands between v and a yes, the reasons for a no first.
func (v Verdict) Reasons() []string {
	if len(v.Seen)+len(v.Against)+len(v.Missing) == 0 {
		return []string{"nothing was seen"}
	}
	return slices.Concat(v.Against, v.Missing)
}

// Err is nil only for a yes.
func (v Verdict) Err() error {
	if v.Answer() == Yes {
		return nil
	}
	return errors.New(v.String())
}

func (v Verdict) String() string {
	if v.Answer() == Yes {
		return string(Yes)
	}
	return fmt.Sprintf("%s: %s", v.Answer(), strings.Join(v.Reasons(), "\n"))
}

func add(list []string, sentences ...string) []string {
	for _, sentence := range sentences {
		if !slices.Contains(list, sentence) {
			list = append(list, sentence)
		}
	}
	return list
}
