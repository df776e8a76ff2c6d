package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

const (
	recoveryLimit = 5 * time.Second
	coldReads     = 200
)

// coldStart restarts a plugin and reads what it stored, one by one as
// kube-apiserver does. Its samples are single Decrypt calls.
func (b *bench) coldStart(ctx context.Context) error {
	load := b.load(1, 0)
	plaintext := func(i int) []byte { return fmt.Appendf(nil, "%032d", i) }
	return b.each(append([]rig.Kind{rig.Floor}, b.plugins()...), func(r *rig.Rig) error {
		err := b.start(ctx, r)
		stored := make([]drive.Sealed, coldReads)
		for i := 0; err == nil && i < coldReads; i++ {
			bounded, cancel := context.WithTimeout(ctx, load.Timeout)
			stored[i], err = r.Client.Encrypt(bounded, plaintext(i))
			cancel()
		}
		if err != nil {
			return err
		}
		r.Stop()
		started := time.Now()
		if err := r.Start(); err != nil {
			return err
		}
		readFirst := func(ctx context.Context) error { return load.Open(ctx, r.Client, stored[0], plaintext(0)) }
		if err := r.Await(ctx, startLimit, readFirst); err != nil {
			return err
		}
		first := time.Since(started)
		var tally drive.Tally
		for i := 1; i < coldReads; i++ {
			asked := time.Now()
			err := load.Open(ctx, r.Client, stored[i], plaintext(i))
			tally.Add(time.Since(asked), err)
		}
		all := time.Since(started)
		result := drive.Summarize(all-first, tally)
		note := fmt.Sprintf("first read after %s, all %d after %s", report.Short(first), coldReads, report.Short(all))
		b.record(r, "reads only", result, note)
		return flawless(r.Kind, result)
	})
}

// outage offers a fixed rate while KMS has a fault, and then clears the fault.
func (b *bench) outage(ctx context.Context, fault fakeaws.Fault) error {
	load := b.load(256, 100)
	load.Duration = 2 * time.Second
	return b.each(b.plugins(), func(r *rig.Rig) error {
		if err := b.start(ctx, r); err != nil {
			return err
		}
		before := kmsCalls(r)
		r.AWS.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fault)
		result := drive.Run(ctx, r.Client, load)
		calls := kmsCalls(r) - before
		r.AWS.ClearFaults()
		note, err := recovery(ctx, r, b.pair(r))
		b.record(r, load.String(), result, fmt.Sprintf("%d KMS calls; %s", calls, note))
		return err
	})
}

// credentialRace starts a plugin before kube2iam: it gets the node's role, which
// KMS refuses, and only then does the metadata service offer the right one.
func (b *bench) credentialRace(ctx context.Context) error {
	return b.each(b.plugins(), func(r *rig.Rig) error {
		r.AWS.Deny(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt)
		if err := r.Start(); err != nil {
			return err
		}
		refused := func(ctx context.Context) error {
			err := b.load(1, 0).Pair(ctx, r.Client)
			if err == nil || kmsCalls(r) == 0 {
				return errors.New("KMS has not refused it yet")
			}
			return nil
		}
		if err := r.Await(ctx, startLimit, refused); err != nil {
			return err
		}
		r.AWS.SetInstanceRole("kms")
		note, err := recovery(ctx, r, b.pair(r))
		b.record(r, "1 caller", drive.Result{}, note)
		return err
	})
}

// recovery times the first good try. Not to recover is a finding, not an error.
func recovery(ctx context.Context, r *rig.Rig, try func(context.Context) error) (string, error) {
	mended := time.Now()
	err := r.Await(ctx, recoveryLimit, try)
	switch {
	case err == nil:
		return "serves " + report.Short(time.Since(mended)) + " after the fault ends", nil
	case errors.Is(err, drive.ErrWrongPlaintext) || time.Since(mended) < recoveryLimit:
		return "", err
	}
	return fmt.Sprintf("still fails %v after the fault ends", recoveryLimit), nil
}

func kmsCalls(r *rig.Rig) int {
	return r.AWS.Calls(fakeaws.Encrypt, fakeaws.AnyRegion) + r.AWS.Calls(fakeaws.Decrypt, fakeaws.AnyRegion)
}
