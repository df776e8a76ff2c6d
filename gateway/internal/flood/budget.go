package flood

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"
)

// The budget is in bytes. A call is charged as its first frame is read, before any work, and
// its request as the bytes leave the socket. When it is short:
//
//   - A call that needs only CPU time is never refused. Its connection is read more slowly, which leaves a
//     flood in the peer's memory.
//   - One that must wait, for its request or for a backend, is refused if its kind has used up its share.
//     So what waits can never crowd out what can be answered now.
const (
	// MaxMessage is the size of the largest request.
	MaxMessage = 128 << 10
	// callCost is about what a call takes beside its request: a stack and a stream.
	callCost = 16 << 10
	// calmShare is what the calls that need only CPU time may hold before connections are slowed.
	calmShare = 4 << 20
	// arrivingShare is for calls whose requests have not arrived, and waitingShare for those that wait for a backend.
	arrivingShare = 16 << 20
	waitingShare  = 24 << 20
)

// Budget is the memory that all calls of a process may hold. The zero value is ready for use.
type Budget struct {
	running, arriving, waiting atomic.Int64
}

// Exceeded is the error of a refused call. It names the limit.
type Exceeded struct {
	share int64
	of    string
}

func (e Exceeded) Error() string {
	return fmt.Sprintf("too many calls: the limit is %d MiB of calls %s, for the whole process", e.share>>20, e.of)
}

// Account is one keyring's part of the share for waiting. The zero value is ready for use.
type Account struct{ waiting atomic.Int64 }

// Call is one call's charge to a Budget.
type Call struct {
	caller *Caller
	size   int64
}

// Start charges a call. It is for the connection's reader, before it starts a handler. End must follow.
func (c *Caller) Start() Call {
	// gRPC holds a lock here that its writer needs, so only the handlers can be waited for.
	c.pace(math.MaxInt64)
	c.run(1)
	c.calls.Add(1)
	c.lastCall.Store(int64(time.Since(c.opened)) + 1)
	return Call{caller: c}
}

// End undoes Start.
func (c *Call) End() {
	c.caller.unsent.Add(1)
	c.caller.calls.Add(-1)
	c.caller.run(-1)
}

// Wait moves a call to the share for waiting, or refuses it. A keyring may hold four times what is
// left of that share, so one whose backend hangs leaves room for each of the others.
func (c *Call) Wait(a *Account) (resume, release func(), err error) {
	budget, cost := c.caller.budget, callCost+2*c.size
	release = func() {
		a.waiting.Add(-cost)
		budget.waiting.Add(-cost)
	}
	if a.waiting.Add(cost) > 4*(waitingShare-budget.waiting.Add(cost)) {
		release()
		return nil, nil, Exceeded{waitingShare, "that wait for a backend"}
	}
	c.caller.run(-1)
	return func() { c.caller.run(1) }, release, nil
}

const (
	// mostRunning and mostUnsent are for one connection, while the budget is short.
	mostRunning = 4
	mostUnsent  = 16
	// paceLimit is for calls that gRPC answers itself, which never reach End, and for those that their
	// caller has canceled, for which nothing is written. It must outlast the wait for a core on a busy machine.
	paceLimit = time.Second
)

// run counts calls that need only CPU time.
func (c *Caller) run(calls int64) {
	c.budget.running.Add(calls * callCost)
	if c.running.Add(calls) < mostRunning && c.paused.Load() {
		c.caughtUp.Raise()
	}
}

func (c *Caller) isAhead(unsent int64) bool {
	b := c.budget
	short := b.running.Load()+b.arriving.Load()+b.waiting.Load() > calmShare
	return short && (c.running.Load() >= mostRunning || c.unsent.Load() > unsent)
}

// pace keeps a reader from outrunning its handlers and, by more than unsent replies, its writer.
func (c *Caller) pace(unsent int64) {
	if !c.isAhead(unsent) {
		return
	}
	c.paused.Store(true)
	defer c.paused.Store(false)
	for c.isAhead(unsent) {
		began := time.Now()
		c.caughtUp.Wait(context.Background(), paceLimit)
		if time.Since(began) >= paceLimit {
			c.unsent.Store(0)
			return
		}
	}
}
