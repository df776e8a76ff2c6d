package daemon

import (
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/config"
)

// logOutLimit bounds what logging out adds to an exit, even behind a reload that hangs.
const logOutLimit = time.Second

// logOut revokes the tokens that backends logged in for. It closes no backend, since an HSM's
// module may still be inside a call.
func (r *reloader) logOut() {
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.mu.Lock()
		defer r.mu.Unlock()
		var closing sync.WaitGroup
		for b := range config.Backends(append(r.lingering, r.current, r.tried)...) {
			if holder, ok := b.(backends.SessionHolder); ok {
				closing.Go(holder.LogOut)
			}
		}
		closing.Wait()
	}()
	select {
	case <-done:
	case <-time.After(logOutLimit):
	}
}
