package flood

import (
	"sync"
	"sync/atomic"
)

// gRPC takes in a request before it tells anyone its size, and charging the largest size for each
// call would refuse a burst of small ones. So bytes are charged as they leave the socket, and past
// the share the connections that hold more than their part lose their unfinished requests.
const (
	partOfCalls = 8
	partOfBytes = MaxMessage
	// directReads is how many requests may be arriving with no way to give
	// them up, which saves each a goroutine.
	directReads = 64
)

// arrivals is one connection's part of Budget.arriving.
type arrivals struct {
	mu    sync.Mutex
	calls int64
	// bytes is what was read while calls were arriving, less their requests.
	bytes int64
	// giveUp, if any call waits on it, is closed to refuse those calls.
	giveUp chan struct{}
}

func errArriving() error { return Exceeded{arrivingShare, "whose requests are still arriving"} }

func (a *arrivals) afterRead(total *atomic.Int64, n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.calls == 0 {
		return
	}
	a.bytes += int64(n)
	if total.Add(int64(n)) > arrivingShare && a.bytes > partOfBytes && a.giveUp != nil {
		close(a.giveUp)
		a.giveUp = nil
	}
}

// Request is a call's request, not yet read.
type Request interface {
	// Read waits for the request and returns its size.
	Read() (size int, err error)
}

// Receive reads the call's request, or refuses it with Exceeded. After a refusal
// Read may still be running; the end of the call ends it.
func (c *Call) Receive(req Request) (err error) {
	var size int
	caller := c.caller
	giveUp, err := caller.arrivals.begin(&caller.budget.arriving)
	if err != nil {
		return err
	}
	caller.run(-1)
	if giveUp == nil {
		size, err = req.Read()
	} else {
		size, err = readUnless(giveUp, req)
	}
	c.size = int64(size)
	caller.run(1)
	caller.arrivals.end(&caller.budget.arriving, c.size)
	return err
}

func readUnless(giveUp <-chan struct{}, req Request) (int, error) {
	type result struct {
		size int
		err  error
	}
	done := make(chan result, 1)
	go func() {
		size, err := req.Read()
		done <- result{size, err}
	}()
	select {
	case r := <-done:
		return r.size, r.err
	case <-giveUp:
		return 0, errArriving()
	}
}

// begin counts a call. A direct read gets no channel.
func (a *arrivals) begin(total *atomic.Int64) (giveUp <-chan struct{}, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if total.Load() > arrivingShare && a.calls >= partOfCalls {
		return nil, errArriving()
	}
	a.calls++
	if total.Add(callCost) <= directReads*callCost {
		return nil, nil
	}
	if a.giveUp == nil {
		a.giveUp = make(chan struct{})
	}
	return a.giveUp, nil
}

func (a *arrivals) end(total *atomic.Int64, size int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.calls--
	// The count includes headers, and data that gRPC has dropped. The cap forgets those.
	left := min(max(a.bytes-size, 0), a.calls*MaxMessage)
	total.Add(left - a.bytes - callCost)
	a.bytes = left
}
