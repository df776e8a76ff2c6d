package keyring

import "sync/atomic"

// messageBlock is how many messages are reserved at a time. A restart gives
// up what is left of a block.
const messageBlock = 1 << 16

// messageCount counts what a KEK has sealed, such that no restart takes it for less worn than it is.
type messageCount struct {
	sealed atomic.Uint64
	// reserved is the count that stateDir has, and onDisk says that it has one.
	reserved atomic.Uint64
	onDisk   atomic.Bool
	// uncounted says that messages go on past reserved, since there is no disk that works.
	uncounted atomic.Bool
}

// nextReservation returns the count to store.
func (c *messageCount) nextReservation() uint64 {
	sealed, reserved := c.sealed.Load(), c.reserved.Load()
	if sealed+messageBlock/2 <= reserved {
		return reserved
	}
	return sealed + messageBlock
}

// countTo records that a count is on disk.
func (c *messageCount) countTo(reserved uint64) {
	c.reserved.Store(reserved)
	c.uncounted.Store(false)
	c.onDisk.Store(true)
}

func (c *messageCount) miscounted() bool { return c.onDisk.Load() && c.uncounted.Load() }

// reserve returns once message number n is counted on disk, or cannot be.
func (k *Keyring) reserve(c *messageCount, n uint64) {
	if n+messageBlock/2 <= c.reserved.Load() || c.uncounted.Load() {
		return
	}
	k.mu.Lock()
	stored := k.disk.recordChanged()
	k.mu.Unlock()
	if n > c.reserved.Load() {
		stored.wait()
	}
	if n > c.reserved.Load() {
		c.uncounted.Store(true)
	}
}
