package drive

import (
	"cmp"
	"errors"
	"slices"
	"time"
)

// Result sums up a run. Percentiles are exact, and include failed pairs, since
// their callers waited too. PerSecond counts only good pairs.
type Result struct {
	Pairs      int           `json:"pairs"`
	Failed     int           `json:"failed"`
	Wrong      int           `json:"wrongPlaintexts"`
	FirstError string        `json:"firstError,omitempty"`
	PerSecond  float64       `json:"pairsPerSecond"`
	P50        time.Duration `json:"p50Ns"`
	P90        time.Duration `json:"p90Ns"`
	P99        time.Duration `json:"p99Ns"`
	P999       time.Duration `json:"p999Ns"`
	Max        time.Duration `json:"maxNs"`
}

// Tally holds every sample of one caller.
type Tally struct {
	samples       []time.Duration
	failed, wrong int
	firstError    string
}

// Add records one pair.
func (t *Tally) Add(took time.Duration, err error) {
	t.samples = append(t.samples, took)
	if err == nil {
		return
	}
	t.failed++
	if t.failed == 1 {
		t.firstError = err.Error()
	}
	if errors.Is(err, ErrWrongPlaintext) {
		t.wrong++
	}
}

// Summarize joins the tallies of one run.
func Summarize(elapsed time.Duration, tallies ...Tally) Result {
	var r Result
	var all []time.Duration
	for _, t := range tallies {
		all = append(all, t.samples...)
		r.Failed, r.Wrong, r.FirstError = r.Failed+t.failed, r.Wrong+t.wrong, cmp.Or(r.FirstError, t.firstError)
	}
	r.Pairs = len(all)
	if r.Pairs == 0 {
		return r
	}
	slices.Sort(all)
	rank := func(permille int) time.Duration { return all[(len(all)*permille+999)/1000-1] }
	r.P50, r.P90, r.P99, r.P999, r.Max = rank(500), rank(900), rank(990), rank(999), rank(1000)
	r.PerSecond = float64(r.Pairs-r.Failed) / max(elapsed, 1).Seconds()
	return r
}

// Combine joins one or more rounds: counts add up, Max is the largest, and each
// other figure is the median, so that one disturbed round does not show.
func Combine(rounds []Result) Result {
	c := Result{
		PerSecond: median(rounds, func(r Result) float64 { return r.PerSecond }),
		P50:       median(rounds, func(r Result) time.Duration { return r.P50 }),
		P90:       median(rounds, func(r Result) time.Duration { return r.P90 }),
		P99:       median(rounds, func(r Result) time.Duration { return r.P99 }),
		P999:      median(rounds, func(r Result) time.Duration { return r.P999 }),
	}
	for _, r := range rounds {
		c.Pairs, c.Failed, c.Wrong = c.Pairs+r.Pairs, c.Failed+r.Failed, c.Wrong+r.Wrong
		c.Max, c.FirstError = max(c.Max, r.Max), cmp.Or(c.FirstError, r.FirstError)
	}
	return c
}

func median[N float64 | time.Duration](rounds []Result, figure func(Result) N) N {
	values := make([]N, len(rounds))
	for i, r := range rounds {
		values[i] = figure(r)
	}
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
