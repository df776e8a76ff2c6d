package gateway

import (
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway/internal/socket"
)

// life is a connection, with its times in seconds. One that has ended with no hungUp was closed by the gateway.
type life struct {
	opened, hungUp int64
	ended          bool
}

func (l *life) Life() (opened time.Time, ended bool, hungUp time.Time) {
	if l.hungUp != 0 {
		hungUp = time.Unix(l.hungUp, 0)
	}
	return time.Unix(l.opened, 0), l.ended, hungUp
}

func TestWhenTheAPIServersHaveSurelyStarted(t *testing.T) {
	t.Parallel()
	const boot = 1
	hidden := socket.Process{StartedAfter: time.Unix(boot, 0)}
	named := socket.Process{Name: "kube-apiserver", StartedAfter: time.Unix(190, 0)}
	gone := &life{opened: 10, hungUp: 100, ended: true}
	for name, c := range map[string]struct {
		former       *life
		caller       socket.Process
		begins       bool
		startedAfter int64
		asksAll      bool
	}{
		"the first, in a pod":           {nil, hidden, true, boot, true},
		"a new one after the former":    {gone, hidden, true, 100, true},
		"one that only reconnects":      {gone, hidden, false, boot, false},
		"one that reloads its config":   {&life{opened: 10}, hidden, true, boot, false},
		"after a short-lived tool":      {&life{opened: 95, hungUp: 100, ended: true}, hidden, true, boot, true},
		"after the gateway has hung up": {&life{opened: 10, ended: true}, hidden, true, boot, true},
		"a visible process":             {gone, named, false, 190, false},
		"a visible one beside an older": {&life{opened: 10}, named, true, boot, false},
	} {
		var s servers
		if c.former != nil {
			former := &life{opened: c.former.opened}
			s.note(former, hidden, true)
			*former = *c.former
		}
		startedAfter, asksAll, isServer := s.note(&life{opened: 200}, c.caller, c.begins)
		if startedAfter.Unix() != c.startedAfter || asksAll != c.asksAll || !isServer || !s.anyIsConnected() {
			t.Errorf("%s: started after %d, asks all: %t, is a server: %t",
				name, startedAfter.Unix(), asksAll, isServer)
		}
	}
}

func TestAVisibleToolIsNoAPIServer(t *testing.T) {
	t.Parallel()
	var s servers
	if _, _, isServer := s.note(&life{}, socket.Process{Name: "grpcurl"}, true); isServer || s.anyIsConnected() {
		t.Error("it counts as one")
	}
}
