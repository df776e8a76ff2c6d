package gateway

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway/internal/socket"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// An API server asks for nothing that it has cached, so its silence proves something only since
// its start. This file finds a time after which every API server that calls has surely started.

// leastServerLife tells an API server that has ended from a tool that has.
const leastServerLife = 10 * time.Second

// connection is what is known of the life of one.
type connection interface {
	Life() (opened time.Time, ended bool, hungUp time.Time)
}

// servers is the API servers that are connected to one socket.
type servers struct {
	mu        sync.Mutex
	connected map[connection]*socket.Process
	// vacantSince is when the last of them hung up.
	vacantSince time.Time
}

// noteServer is for Status, and for the calls with which an API server begins: Version
// under KMS v1, and the Encrypt of its seed under v2.
func (e *endpoint) noteServer(ctx context.Context, begins bool) {
	caller := callerOf(ctx)
	seen := &caller.Polled
	if begins {
		seen = &caller.Begun
	}
	if seen.Load() || seen.Swap(true) || kmsclient.IsOurs(ctx) {
		return
	}
	if startedAfter, asksAll, ok := e.servers.note(caller, socket.ProcessOf(caller.Addr), begins); ok {
		e.ring.ServerSeen(startedAfter, asksAll)
	}
}

// note returns a time after which all that are connected have started. asksAll says that the
// caller has begun, and that nothing shows it to be an old one.
func (s *servers) note(c connection, p socket.Process, begins bool) (startedAfter time.Time, asksAll, isServer bool) {
	hidden := p.Name == ""
	if !hidden && !isAPIServer(p.Name) {
		return time.Time{}, false, false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropEnded()
	this := cmp.Or(s.connected[c], &p)
	s.connected[c] = this
	// In a pod the peer's process is hidden. A server that reconnects does not begin again, and one
	// that reloads its config begins while its former connection is still open.
	if hidden && begins && len(s.connected) == 1 {
		asksAll = true
		if s.vacantSince.After(this.StartedAfter) {
			this.StartedAfter = s.vacantSince
		}
	}
	startedAfter = this.StartedAfter
	for _, other := range s.connected {
		if other.StartedAfter.Before(startedAfter) {
			startedAfter = other.StartedAfter
		}
	}
	return startedAfter, asksAll, true
}

func (s *servers) dropEnded() {
	if s.connected == nil {
		s.connected = map[connection]*socket.Process{}
	}
	var last time.Time
	certain := true
	for c := range s.connected {
		opened, ended, hungUp := c.Life()
		if ended {
			delete(s.connected, c)
		}
		certain = certain && !hungUp.IsZero()
		if hungUp.Sub(opened) >= leastServerLife && hungUp.After(last) {
			last = hungUp
		}
	}
	switch {
	case !certain:
		s.vacantSince = time.Time{}
	case !last.IsZero():
		s.vacantSince = last
	}
}

func (s *servers) anyIsConnected() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropEnded()
	return len(s.connected) > 0
}

// isAPIServer knows kube-apiserver, and the programs that distributions build it into.
func isAPIServer(process string) bool {
	parts := []string{"kube", "apiserver", "k3s", "microshift"}
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(process, part) })
}
