// Package repeats keeps a fault that recurs from flooding the log.
package repeats

import (
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// maxTopics bounds the memory that callers can make a Filter hold.
const maxTopics = 64

// Filter lets each topic through once an interval.
type Filter struct {
	interval time.Duration
	mu       sync.Mutex
	topics   *simplelru.LRU[string, mention]
}

type mention struct {
	at      time.Time
	skipped int
}

// New returns a Filter that has let nothing through.
func New(interval time.Duration) *Filter {
	topics, _ := simplelru.NewLRU[string, mention](maxTopics, nil) // The size is positive.
	return &Filter{interval: interval, topics: topics}
}

// Due reports whether topic is to be logged now, and how often it was not.
func (f *Filter) Due(topic string) (skipped int, due bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	last, _ := f.topics.Get(topic)
	if time.Since(last.at) < f.interval {
		f.topics.Add(topic, mention{last.at, last.skipped + 1})
		return 0, false
	}
	f.topics.Add(topic, mention{at: time.Now()})
	return last.skipped, true
}
