// Package drive puts load on a KMS plugin. Its unit of work is a pair: encrypt
// a fresh random plaintext, decrypt the result, and compare.
package drive

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// ErrWrongPlaintext means that a plugin decrypted to something else than it was given.
var ErrWrongPlaintext = errors.New("the plugin returned a wrong plaintext")

// Load says how hard and how long to drive.
type Load struct {
	// Callers is the most pairs in flight.
	Callers int
	// Rate, in pairs a second, opens the loop: each pair is due at a fixed time
	// and is timed from then, however long it waits for a free caller.
	Rate float64
	// The run ends after Pairs, or if that is zero, after Duration.
	Pairs    int
	Duration time.Duration
	// Size is that of a plaintext, and Timeout the deadline of a call.
	Size    int
	Timeout time.Duration
	// Progress, if set, is called once a second.
	Progress func(elapsed time.Duration, done, failed int64)
}

// Check refuses a load that cannot be run.
func (l Load) Check() error {
	switch {
	case l.Callers < 1 || l.Callers > 100_000:
		return fmt.Errorf("callers must be 1 to 100000, not %d", l.Callers)
	case l.Rate != 0 && !(l.Rate >= 0.001 && l.Rate <= 1e7):
		return fmt.Errorf("the rate must be 0.001 to 10000000 pairs a second, or 0 for a closed loop, not %v", l.Rate)
	case l.Pairs < 0 || l.Pairs == 0 && l.Duration <= 0:
		return errors.New("the run has no length; give a positive duration or number of pairs")
	case l.Size < 1 || l.Size > 1<<20:
		return fmt.Errorf("the size must be 1 to 1048576 bytes, not %d", l.Size)
	case l.Timeout <= 0:
		return fmt.Errorf("the timeout must be positive, not %v", l.Timeout)
	}
	return nil
}

func (l Load) String() string {
	switch {
	case l.Rate > 0:
		return fmt.Sprintf("%g/s", l.Rate)
	case l.Callers == 1:
		return "1 caller"
	}
	return fmt.Sprintf("%d callers", l.Callers)
}

// Pair encrypts and decrypts one random plaintext of the load's size.
func (l Load) Pair(ctx context.Context, p Plugin) error {
	plaintext := make([]byte, l.Size)
	rand.Read(plaintext)
	bounded, cancel := context.WithTimeout(ctx, l.Timeout)
	sealed, err := p.Encrypt(bounded, plaintext)
	cancel()
	if err != nil {
		return err
	}
	return l.Open(ctx, p, sealed, plaintext)
}

// Open decrypts and compares.
func (l Load) Open(ctx context.Context, p Plugin, sealed Sealed, want []byte) error {
	ctx, cancel := context.WithTimeout(ctx, l.Timeout)
	defer cancel()
	got, err := p.Decrypt(ctx, sealed)
	if err == nil && !bytes.Equal(got, want) {
		return ErrWrongPlaintext
	}
	return err
}

// Run drives p with a load that passed Check. If ctx ends first, the result
// covers the pairs that were done by then.
func Run(ctx context.Context, p Plugin, l Load) Result {
	var (
		next, done, failed atomic.Int64
		callers            sync.WaitGroup
		tallies            = make([]Tally, l.Callers)
		start              = time.Now()
	)
	for i := range tallies {
		callers.Go(func() {
			for {
				due, ok := l.await(ctx, start, next.Add(1)-1)
				if !ok {
					return
				}
				err := l.Pair(ctx, p)
				if ctx.Err() != nil && !errors.Is(err, ErrWrongPlaintext) {
					return
				}
				tallies[i].Add(time.Since(due), err)
				done.Add(1)
				if err != nil {
					failed.Add(1)
				}
			}
		})
	}
	finished := make(chan struct{})
	go func() { callers.Wait(); close(finished) }()
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-finished:
			return Summarize(time.Since(start), tallies...)
		case <-ticker.C:
			if l.Progress != nil {
				l.Progress(time.Since(start), done.Load(), failed.Load())
			}
		}
	}
}

// await returns when pair n is due, or reports that the run is over.
func (l Load) await(ctx context.Context, start time.Time, n int64) (due time.Time, ok bool) {
	due = time.Now()
	if l.Rate > 0 {
		due = start.Add(time.Duration(float64(n) / l.Rate * float64(time.Second)))
	}
	if l.Pairs > 0 && n >= int64(l.Pairs) || l.Pairs == 0 && due.Sub(start) >= l.Duration {
		return due, false
	}
	if wait := time.Until(due); wait > 0 {
		pause.For(ctx, wait)
	}
	return due, ctx.Err() == nil
}
