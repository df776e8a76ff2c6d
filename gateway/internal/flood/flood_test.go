package flood

import (
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// pipes is a listener with a connection always waiting.
type pipes struct {
	net.Listener
	left int
}

func (p *pipes) Accept() (net.Conn, error) {
	p.left--
	if p.left < 0 {
		return nil, net.ErrClosed
	}
	ours, _ := net.Pipe()
	return ours, nil
}

func TestWhichConnectionMakesRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := Listener(&pipes{left: MaxConnections + 3}, new(Budget), func() {})
		var all []net.Conn
		accept := func() error {
			time.Sleep(time.Second)
			c, err := l.Accept()
			if err == nil {
				all = append(all, c)
			}
			return err
		}
		caller := func(i int) *Caller { return all[i].RemoteAddr().(*Caller) }
		wantClosed := func(want int) {
			t.Helper()
			testbed.Must(t, accept())
			closed := all[want].SetDeadline(time.Time{}) != nil
			if !closed || len(l.(*listener).open) != MaxConnections {
				t.Fatalf("connection %d did not make room", want)
			}
		}
		for i := range MaxConnections {
			if err := accept(); err != nil {
				t.Fatal(err)
			}
			if i != 7 {
				caller(i).Start()
			}
		}
		(&Call{caller: caller(3)}).End()
		(&Call{caller: caller(5)}).End()
		wantClosed(7) // It never made a call.
		caller(MaxConnections).Start()
		wantClosed(3) // It has been idle the longest.
		caller(MaxConnections + 1).Start()
		caller(5).Start()
		if err := accept(); !errors.Is(err, net.ErrClosed) {
			t.Errorf("with every connection busy, a new one gave %v", err)
		}
	})
}
