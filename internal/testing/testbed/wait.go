package testbed

import (
	"testing"
	"time"
)

// Patience is how long a test waits for what has no stated bound.
const Patience = 60 * time.Second

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls check until it passes and returns how long that took. After
// Patience it ends the test with the last error.
func Eventually(t testing.TB, what string, check func() error) time.Duration {
	t.Helper()
	start := time.Now()
	for {
		err := check()
		if err == nil {
			return time.Since(start)
		}
		if time.Since(start) > Patience {
			t.Fatalf("%s: not after %s: %v", what, Patience, err)
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// Within is Eventually for a promised bound. It logs the time taken, and waits
// past the bound so that a miss says by how much.
func Within(t testing.TB, bound time.Duration, what string, check func() error) {
	t.Helper()
	Bound(t, bound, what, Eventually(t, what, check))
}

// Consistently ends the test unless check passes throughout a period.
func Consistently(t testing.TB, period time.Duration, what string, check func() error) {
	t.Helper()
	end := time.Now().Add(period)
	for time.Now().Before(end) {
		if err := check(); err != nil {
			t.Fatalf("%s: %v", what, err)
		}
		time.Sleep(50 * time.Millisecond)
	}
}
