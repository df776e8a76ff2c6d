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

	backlog  backlog
	arrivals arrivals
	replies  replies
	// paceTimeout is the reader's. Under load it is needed for most calls, so it is made once.
	paceTimeout *time.Timer
}

// NewCaller returns the Caller of a connection that has just opened.
func NewCaller(addr net.Addr) *Caller {
	return &Caller{
		Addr:        addr,
		opened:      time.Now(),
		backlog:     make(backlog, maxBacklog),
		paceTimeout: time.NewTimer(backlogTimeout),
		replies:     replies{sent: pause.NewSignal()},
	}
}

// Begin keeps the connection from being closed until End.
func (c *Caller) Begin() {
	c.calls.Add(1)
	c.lastCall.Store(int64(time.Since(c.opened)) + 1)
}

// End undoes Begin.
func (c *Caller) End() { c.calls.Add(-1) }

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
	full func()
	mu   sync.Mutex
	open map[*conn]bool
}

// Listener bounds inner's connections. Past the limit it closes the idle one
// of least use, since refusing new ones would let idlers shut everyone out. It
// then calls full.
func Listener(inner net.Listener, full func()) net.Listener {
	return &listener{Listener: inner, full: full, open: map[*conn]bool{}}
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		inner, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		c := &conn{Conn: inner, caller: NewCaller(inner.RemoteAddr()), listener: l}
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

// ReadBuffer is the size for a server's read buffer. A read that fills it means that more is waiting.
const ReadBuffer = 4 << 10

type conn struct {
	net.Conn
	caller   *Caller
	listener *listener
	// behind says that the last read filled the buffer.
	behind bool
}

func (c *conn) RemoteAddr() net.Addr { return c.caller }

func (c *conn) Read(p []byte) (int, error) {
	if c.behind {
		// Only the bytes of calls whose handlers have started are counted.
		c.caller.awaitHandlers()
		c.caller.replies.awaitWriter()
	}
	n, err := c.Conn.Read(p)
	c.caller.arrivals.afterRead(n)
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) {
		c.caller.hungUp.Store(new(time.Now()))
	}
	c.behind = n >= ReadBuffer
	return n, err
}

func (c *conn) Write(p []byte) (int, error) {
	defer c.caller.replies.afterWrite()
	return c.Conn.Write(p)
}

func (c *conn) Close() error {
	c.caller.closed.Store(true)
	c.listener.mu.Lock()
	delete(c.listener.open, c)
	c.listener.mu.Unlock()
	return c.Conn.Close()
}
