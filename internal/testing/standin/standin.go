// Package standin has what the stand-ins for key services have in common: servers
// on loopback, ways to answer a request, and key material.
package standin

import "sync"

// Must is for errors that only a bug in a stand-in can cause. It panics on one.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Mutex guards the state of a stand-in, which a test changes while requests are served.
type Mutex struct{ sync.Mutex }

// Do runs change under the lock.
func (m *Mutex) Do(change func()) {
	m.Lock()
	defer m.Unlock()
	change()
}

// Toggle turns something on until undo, each under the lock.
func (m *Mutex) Toggle(set func(on bool)) (undo func()) {
	m.Do(func() { set(true) })
	return func() { m.Do(func() { set(false) }) }
}
