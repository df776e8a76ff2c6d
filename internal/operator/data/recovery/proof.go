package recovery

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Key is what one given key did by itself in a drill. Scripts read it as JSON.
type Key struct {
	Name string `json:"name"`
	// Key is the label that audit shows.
	Key string `json:"key"`
	// PublicKey is an escrow key's public half, as a config's recipient has it. A plugin does not tell it.
	PublicKey string `json:"publicKey,omitempty"`
	Opened    int    `json:"opened"`
	// Failed counts the objects whose slot for this key does not open. Error is the reason for one.
	Failed int    `json:"failed"`
	Error  string `json:"error,omitempty"`

	backend *unlock.Backend
	escrow  bool
}

// proof tries every given key on each object that some key has opened. It is safe for concurrent use.
type proof struct {
	mu   sync.Mutex
	keys []*Key
	// beyondEscrow counts the envelopes that no given escrow key opens.
	beyondEscrow int
}

func newProof(keys *unlock.Keys) *proof {
	p := &proof{keys: []*Key{}}
	for _, b := range keys.Backends {
		key := Key{Name: b.Name, Key: b.Type + ":" + b.Key, backend: b, escrow: b.Escrow != nil}
		if key.escrow {
			key.PublicKey = b.Escrow.Recipient()
		}
		if !b.WrapOnly {
			p.keys = append(p.keys, &key)
		}
	}
	return p
}

func (p *proof) try(ctx context.Context, etcdKey string, v stored.Value) {
	if p == nil || !v.KMS() {
		return
	}
	escrowed := false
	for _, key := range p.keys {
		if v.Header == nil {
			p.note(key, p.opensLegacy(ctx, key, etcdKey, v), nil)
			continue
		}
		opened, err := p.opensSlot(ctx, key, v)
		p.note(key, opened, err)
		escrowed = escrowed || opened && key.escrow
	}
	if v.Header != nil && !escrowed {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.beyondEscrow++
	}
}

// opensSlot gives no error if the envelope has no slot for the key. Local keys all go by one name, so a slot that
// another key opens is not held against this one.
func (p *proof) opensSlot(ctx context.Context, key *Key, v stored.Value) (opened bool, fault error) {
	for i := range v.Header.Slots {
		opened, err := key.opens(ctx, v, i)
		if opened {
			return true, nil
		}
		byOther := func(other *Key) bool {
			opened, _ := other.opens(ctx, v, i)
			return opened
		}
		if err != nil && (key.escrow || !slices.ContainsFunc(p.keys, byOther)) {
			fault = err
		}
	}
	return false, fault
}

func (k *Key) opens(ctx context.Context, v stored.Value, index int) (bool, error) {
	if !k.backend.Claims(ctx, v, index) {
		return false, nil
	}
	_, err := k.backend.OpenSlot(ctx, v, index)
	return err == nil, err
}

// opensLegacy never blames a key, since such a value does not say whose it is. AWS opens the data of any key that
// the caller may use, so one object must first be shown to be this key's own.
func (p *proof) opensLegacy(ctx context.Context, key *Key, etcdKey string, v stored.Value) bool {
	if _, err := key.backend.Open(ctx, etcdKey, v); err != nil {
		return false
	}
	p.mu.Lock()
	proved := key.Opened > 0
	p.mu.Unlock()
	if _, direct := v.Direct(); proved || !direct || key.backend.Type != stored.DirectType {
		return true
	}
	_, err := key.backend.Owns(ctx, v)
	return err == nil
}

func (p *proof) note(key *Key, opened bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if opened {
		key.Opened++
	} else if err != nil {
		key.Failed++
		key.Error = err.Error()
	}
}

func (p *proof) weigh(v *verdict.Verdict) {
	for _, key := range p.keys {
		switch {
		case key.Failed > 0:
			v.Refute(fmt.Sprintf("%s fails on %d objects that have a slot for it: %s", key.Name, key.Failed, key.Error))
		case key.escrow && key.Opened == 0:
			v.Refute(fmt.Sprintf("%s (%s) opens no object; give the escrow key that this snapshot was written for",
				key.Name, key.Key))
		case key.escrow && p.beyondEscrow > 0:
			v.Refute(fmt.Sprintf("%d objects have no slot that %s opens; rewrap, and take a new backup",
				p.beyondEscrow, key.Name))
		case key.Opened == 0 && key.backend.Writes:
			v.Doubt(fmt.Sprintf("%s opened no object, so it is not proved; give a backup that was written under it",
				key.Name))
		}
	}
}
