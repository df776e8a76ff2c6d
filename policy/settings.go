// Package policy says what a backend's failure means, as pure functions of
// results and time: its health, when a denial is confirmed, and when that locks
// a keyring or ends the process. Package breaker, below it, makes the calls.
package policy

import (
	"cmp"
	"time"
)

// Settings tune calls to a backend. A zero field takes its default.
type Settings struct {
	// AttemptTimeout is when an attempt is overdue, so that another may start
	// beside it; the default is 2 s. It goes on while its caller waits.
	AttemptTimeout time.Duration `yaml:"attemptTimeout,omitempty"`
	// HedgeAfter is how long to wait before also asking the next backend; the
	// default is 200 ms.
	HedgeAfter time.Duration `yaml:"hedgeAfter,omitempty"`
	// ProbeInterval separates the probes of a healthy backend; the default is 30 s.
	ProbeInterval time.Duration `yaml:"probeInterval,omitempty"`
	// RetryTokens is the size of the retry budget, 500 by default. A retry
	// takes RetryCost tokens, 5 by default, and successes put tokens back.
	RetryTokens int `yaml:"retryTokens,omitempty"`
	RetryCost   int `yaml:"-"`
}

// WithDefaults returns s with each zero field set to its default.
func (s Settings) WithDefaults() Settings {
	return Settings{
		AttemptTimeout: cmp.Or(s.AttemptTimeout, 2*time.Second),
		HedgeAfter:     cmp.Or(s.HedgeAfter, 200*time.Millisecond),
		ProbeInterval:  cmp.Or(s.ProbeInterval, 30*time.Second),
		RetryTokens:    cmp.Or(s.RetryTokens, 500),
		RetryCost:      cmp.Or(s.RetryCost, 5),
	}
}
