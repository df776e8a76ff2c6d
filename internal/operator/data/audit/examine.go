package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
)

// examiner judges the records of one source.
type examiner struct {
	Options
	removal  *removal
	prefixes stored.Prefixes

	mu sync.Mutex
	// sampled counts the values that were tried, by provider and resource.
	sampled map[[2]string]int
}

// outcome is what one record adds to the report.
type outcome struct {
	resource, object string
	old              bool
	value            stored.Value
	// name is the KMS provider's, or the key's under another provider.
	name            string
	damaged, opened bool
	// tenant marks a value outside the given prefix.
	tenant bool
	// lost says why the object is unreadable, or would be.
	lost error
	dead []DeadSlot
}

// examine returns nil for what is not Kubernetes'.
func (e *examiner) examine(ctx context.Context, record etcdread.Record) *outcome {
	o := &outcome{old: record.Old}
	// Encrypted data counts wherever it is: another API server may share the etcd.
	o.resource, o.object = e.prefixes.Name(record.Key)
	if o.resource == "" {
		if !record.Damaged && !stored.IsEncrypted(record.Value) {
			return nil
		}
		o.resource, o.tenant = stored.OtherResource, e.Prefix != "" && !record.Damaged
	}
	o.value, o.lost = stored.Parse(record.Value)
	v := o.value
	if v.Header != nil && !v.Wrapped.V1 && v.Wrapped.KeyID != v.Header.KeyID {
		o.lost = errors.New("the value is damaged: its key_id is not the one in the envelope's header")
	}
	o.name, o.damaged = v.Name, o.lost != nil
	switch {
	case o.tenant:
		o.lost = e.examineTenant(ctx, record.Key, o)
	case o.damaged:
	case v.Provider == stored.Plaintext:
		_, o.lost = e.reach(o.resource, v)
	case v.KMS():
		e.removal.see(v.Slots()...)
		o.lost = e.examineKMS(ctx, record.Key, o)
	default:
		o.lost = e.examineStatic(ctx, record.Key, o)
	}
	return o
}

func (e *examiner) examineStatic(ctx context.Context, etcdKey string, o *outcome) error {
	v := o.value
	o.name = v.LikelyKeyName()
	keys, err := e.reach(o.resource, v)
	if err != nil || len(keys.Static) == 0 {
		return cmp.Or(err, e.removal.losesUnopened(v))
	}
	name, err := openStatic(ctx, keys.Static, etcdKey, v)
	if err != nil {
		return cmp.Or(err, e.removal.losesUnopened(v))
	}
	o.name, o.opened = name, true
	e.removal.see(staticSlot(v.Provider, name))
	return e.removal.losesStatic(ctx, keys.Static, etcdKey, v)
}

func (e *examiner) examineKMS(ctx context.Context, etcdKey string, o *outcome) error {
	if o.old {
		return nil
	}
	v := o.value
	keys, err := e.reach(o.resource, v)
	if err != nil {
		return err
	}
	if len(keys.Backends) > 0 && e.inSample(o) {
		_, err := keys.Open(ctx, etcdKey, v)
		if err != nil && len(keys.Backends) < len(e.Keys.Backends) {
			return fmt.Errorf("the keyring at the socket of its provider %q does not open it: %w", v.Name, err)
		} else if err != nil {
			return err
		}
		o.opened, o.dead = true, e.deadSlots(ctx, keys.Backends, etcdKey, v)
	}
	if len(e.Without) == 0 {
		return nil
	}
	return e.removal.loses(ctx, keys.Backends, etcdKey, v)
}

// inSample limits only KMS v1 data that is no envelope, which costs a call for each object.
func (e *examiner) inSample(o *outcome) bool {
	if e.Sample == 0 || o.value.Provider != stored.KMSv1 || o.value.Header != nil {
		return true
	}
	kind := [2]string{o.name, o.resource}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.sampled[kind]++
	return e.sampled[kind] <= e.Sample
}

// openSlot returns nil if one of these backends opens the slot at index.
func openSlot(ctx context.Context, among []*unlock.Backend, v stored.Value, index int) (asked bool, err error) {
	err = errNotConfigured
	for _, b := range among {
		if b.WrapOnly || !b.Holds(v.Header.Slots[index]) {
			continue
		}
		asked = true
		_, err = b.OpenSlot(ctx, v, index)
		if err == nil {
			break
		}
	}
	return asked, err
}

// examineTenant asks only whether the removal harms another cluster's value. Its keys and its file are not ours.
func (e *examiner) examineTenant(ctx context.Context, etcdKey string, o *outcome) error {
	v := o.value
	switch {
	case len(e.Without) == 0:
		return nil
	case o.damaged:
		return o.lost
	case !v.KMS():
		return e.removal.losesUnopened(v)
	}
	e.removal.see(v.Slots()...)
	if o.old || !e.removal.touches(ctx, v) {
		return nil
	}
	return e.removal.loses(ctx, e.Keys.Backends, etcdKey, v)
}

// deadSlots tries each slot, since one that opens hides the failure of the rest.
func (e *examiner) deadSlots(
	ctx context.Context, among []*unlock.Backend, etcdKey string, v stored.Value,
) (dead []DeadSlot) {
	if v.Header == nil {
		return nil
	}
	for i, slot := range v.Header.Slots {
		asked, err := openSlot(ctx, among, v, i)
		if !asked || err == nil {
			continue
		}
		d := DeadSlot{Key: readpath.Label(slot), Reason: err.Error()}
		for _, b := range among {
			if !b.Writes || !b.Holds(slot) || !e.removal.spares(b) {
				continue
			}
			if _, err := b.Open(ctx, etcdKey, v); err != nil {
				d.Writer = b.Name
			}
		}
		dead = append(dead, d)
	}
	return dead
}
