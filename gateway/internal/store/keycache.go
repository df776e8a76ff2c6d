package store

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// KeyCache is one keyring's part of keyCacheDir: a file for each KEK.
//
// After a failure it writes nothing until Repair, and Problem says why.
type KeyCache struct {
	folder
	// id is the [Keyring.CacheID] of its files.
	id      string
	problem error
	// stale says that a file may hold a KEK which has been dropped.
	stale bool
}

// CachedKey is a KEK and when a backend last opened it.
type CachedKey struct {
	Header string
	Secret envelope.Secret
	Opened time.Time
}

// keyRecord measures time from the boot, which no one can set back.
type keyRecord struct {
	CacheID         string        `json:"cacheId"`
	Boot            string        `json:"boot"`
	OpenedAfterBoot time.Duration `json:"openedAfterBoot"`
	Header          []byte        `json:"header"`
	KEK             []byte        `json:"kek"`
}

var errNotLoaded = errors.New("it has not been read yet")

// NewKeyCache returns the key cache of the keyring on socket. It touches no file.
func NewKeyCache(root, socket string) *KeyCache {
	return &KeyCache{folder: newFolder(root, socket), problem: errNotLoaded}
}

func keyFile(header string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(header))) }

// checkUsable proves that KEKs can be put in the folder, and taken out again.
func (c *KeyCache) checkUsable() error {
	if err := checkTmpfs(c.root); err != nil {
		return err
	}
	return c.checkWritable()
}

// Load returns the KEKs of this boot that bear id, and removes every other file.
// It returns none from a folder that it cannot write, since a revocation could
// not have removed them. damage is about files that were passed over.
func (c *KeyCache) Load(id string) (keys []CachedKey, damage error) {
	c.id, c.problem = id, c.checkUsable()
	if c.problem != nil {
		c.stale = true
		return nil, nil
	}
	c.problem = c.removeAll(func(name string) bool {
		key, err := c.read(name)
		if err == nil {
			keys = append(keys, key)
		} else if !errors.Is(err, errVoid) {
			damage = err
		}
		return err != nil
	})
	return keys, damage
}

var errVoid = errors.New("the file is of another boot or state")

func (c *KeyCache) read(name string) (CachedKey, error) {
	records, err := readRecords[keyRecord](&c.folder, name)
	if err != nil {
		return CachedKey{}, err
	}
	record := records[0]
	defer clear(record.KEK)
	boot, uptime, err := bootClock()
	if err != nil {
		return CachedKey{}, err
	}
	if record.CacheID != c.id || record.Boot != boot || record.OpenedAfterBoot > uptime {
		return CachedKey{}, errVoid
	}
	key := CachedKey{Header: string(record.Header), Opened: time.Now().Add(record.OpenedAfterBoot - uptime)}
	copy(key.Secret[:], record.KEK)
	header, err := envelope.ParseHeader(record.Header)
	if err == nil {
		_, err = header.Restore(key.Secret)
	}
	// Under another name, Remove would not find it.
	if err != nil || name != keyFile(key.Header) {
		return CachedKey{}, fmt.Errorf("a file in %s %w", c.path, ErrDamaged)
	}
	return key, nil
}

// Put stores a KEK, or the renewal of its lease.
func (c *KeyCache) Put(key CachedKey) {
	if c.problem == nil && !c.isClaimed() {
		// Whatever is in its place now may not be a tmpfs.
		c.problem = fmt.Errorf("%s: %w", c.path, os.ErrNotExist)
	}
	if c.problem != nil {
		return
	}
	// In this order, a pause between the two readings shortens the lease.
	boot, uptime, err := bootClock()
	record := keyRecord{
		CacheID: c.id, Boot: boot, OpenedAfterBoot: uptime - time.Since(key.Opened),
		Header: []byte(key.Header), KEK: key.Secret[:],
	}
	if err == nil {
		err = writeRecords(&c.folder, keyFile(key.Header), record)
	}
	c.problem = err
}

// Remove takes a KEK out. If it cannot, the id must be changed: see Stale.
func (c *KeyCache) Remove(header string) {
	if !c.isClaimed() {
		// The folder may have been moved away, and may come back.
		c.stale = true
	} else if err := c.remove(keyFile(header)); err != nil {
		c.stale, c.problem = true, err
	}
}

// Stale reports whether files that bear id may hold a KEK which has been dropped.
func (c *KeyCache) Stale(id string) bool {
	return c.stale && c.id == id
}

// Problem says why KEKs are not being stored, or is nil.
func (c *KeyCache) Problem() error {
	return c.problem
}

// Repair looks at the folder. If it was broken and works again, or id is new,
// Repair clears out what is void and returns true. The caller then puts every KEK again.
func (c *KeyCache) Repair(id string) (refill bool) {
	whole := c.problem == nil && c.isClaimed() && c.id == id
	c.problem = c.checkUsable()
	if whole || c.problem != nil {
		return false
	}
	if c.id == id && !c.stale {
		// Its files are good, though some are missing.
		return true
	}
	c.problem = c.removeAll(func(string) bool { return true })
	if c.problem == nil {
		c.id, c.stale = id, false
	}
	return c.problem == nil
}

// Release also stops Put, until the folder is read again.
func (c *KeyCache) Release() {
	c.folder.Release()
	c.problem = errNotLoaded
}
