// Package flood bounds the connections, calls and bytes that peers can make the process hold.
package flood

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// MaxConnections is how many connections a listener keeps.
const MaxConnections = 128

// Caller is one connection. It is that connection's RemoteAddr, which is the
// way in which servers hand it to a call.
type Caller struct {
	net.Addr
	// Polled and Begun are for the server, which notes in them what the peer has asked.
	Polled, Begun atomic.Bool

	opened time.Time
	calls  atomic.Int32
	// lastCall is a time since opened, or 0 before the first call.
	lastCall atomic.Int64
	// closed is set once the connection has ended, and hungUp if the peer ended it.
	closed atomic.Bool
	hungUp atomic.Pointer[time.Time]

	budget   *Budget
	arrivals arrivals
	// running counts its calls that need only CPU time, and unsent those that have ended since
	// it was last written to. gRPC keeps each of these in memory until then.
	running, unsent atomic.Int64
	// caughtUp wakes a reader that is paused.
	paused   atomic.Bool
	caughtUp pause.Signal
}

func newCaller(addr net.Addr, budget *Budget) *Caller {
	return &Caller{Addr: addr, opened: time.Now(), budget: budget, caughtUp: pause.NewSignal()}
}

// Life returns when the connection opened, whether it has ended, and when the peer hung up, if it did.
func (c *Caller) Life() (opened time.Time, ended bool, hungUp time.Time) {
	if at := c.hungUp.Load(); at != nil {
		return c.opened, true, *at
	}
	return c.opened, c.closed.Load(), time.Time{}
}

// lessUseful puts connections that never made a call first, and then goes by age.
func (c *Caller) lessUseful(other *Caller) bool {
	ours, theirs := time.Duration(c.lastCall.Load()), time.Duration(other.lastCall.Load())
	if (ours == 0) != (theirs == 0) {
		return ours == 0
	}
	return c.opened.Add(ours).Before(other.opened.Add(theirs))
}

type listener struct {
	net.Listener
	budget *Budget
	full   func()
	mu     sync.Mutex
	open   map[*conn]bool
}

// Listener bounds inner's connections. Past the limit it closes the idle one
// of least use, since refusing new ones would let idlers shut everyone out. It
// then calls full.
func Listener(inner net.Listener, budget *Budget, full func()) net.Listener {
	return &listener{Listener: inner, budget: budget, full: full, open: map[*conn]bool{}}
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		inner, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		c := &conn{Conn: inner, caller: newCaller(inner.RemoteAddr(), l.budget), listener: l}
		victim := l.add(c)
		if victim != nil {
			_ = victim.Close()
			l.full()
		}
		if victim != c {
			return c, nil
		}
	}
}

// add returns the connection to close, if any: c itself if all others are busy.
func (l *listener) add(c *conn) (victim *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) >= MaxConnections {
		for other := range l.open {
			if other.caller.calls.Load() == 0 && (victim == nil || other.caller.lessUseful(victim.caller)) {
				victim = other
			}
		}
		if victim == nil {
			return c
		}
	}
	l.open[c] = true
	return victim
}

type conn struct {
	net.Conn
	caller   *Caller
	listener *listener
}

func (c *conn) RemoteAddr() net.Addr { return c.caller }

func (c *conn) Read(p []byte) (int, error) {
	c.caller.pace(mostUnsent)
	n, err := c.Conn.Read(p)
	c.caller.arrivals.afterRead(&c.caller.budget.arriving, n)
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
		c.caller.hungUp.Store(new(time.Now()))
	}
	return n, err
}

func (c *conn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if c.caller.unsent.Swap(0) > mostUnsent && c.caller.paused.Load() {
		c.caller.caughtUp.Raise()
	}
	return n, err
}

func (c *conn) Close() error {
	c.caller.closed.Store(true)
	c.listener.mu.Lock()
	delete(c.listener.open, c)
	c.listener.mu.Unlock()
	return c.Conn.Close()
}
