package main

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/reseal"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

func (c *recoverFlags) runToSnapshot(cmd *cobra.Command) error {
	report, err := c.ToSnapshot(cmd.Context(), c.to)
	c.finish()
	if errors.Is(err, reseal.ErrNotServing) || errors.Is(err, recovery.ErrNotWritten) {
		return failed(errors.New(text.Printable(err.Error())))
	} else if err != nil {
		return cmp.Or(failed(cmd.Context().Err()), err)
	}
	err = show(cmd, c.output, report, func(t *table, r *recovery.SnapshotReport) {
		describeSnapshot(t, r)
		if r.Written != "" {
			t.row(restoreAdvice(c.to.Keys.Config))
		}
	})
	switch {
	case err != nil || report.OK:
		return err
	case report.Written == "":
		return failed(fmt.Errorf("%s was not written, since %d objects stay under the old keys; "+
			"mend that, or give --keep-unreadable to do without them", c.to.Path, report.Failures))
	}
	return failed(fmt.Errorf("%d objects stay under the old keys, and each fails every list of its resource; "+
		"after the restore, remove them with \"etcdctl del KEY\"", report.Failures))
}

// restoreAdvice is for nodes that remember having written under the former keys.
func restoreAdvice(newConfig string) string {
	dir := config.DefaultStateDir
	if file, err := config.ReadFile(newConfig); err == nil {
		dir = cmp.Or(file.EffectiveStateDir(), dir)
	}
	return fmt.Sprintf("After the restore, on each node that ran with the old keys, move the folders in stateDir (%s) "+
		"aside before the gateway starts, or it exits with status 78.", dir)
}

func describeSnapshot(t *table, r *recovery.SnapshotReport) {
	describeCauses(t, "FAILED", r.Causes)
	if r.Written == "" {
		return
	}
	describeCauses(t, "OLD REVISIONS LEFT UNDER THE OLD KEYS", r.OldUnreadable)
	t.row("KEYRING", "KEY_ID", "SLOTS")
	for _, k := range r.Keyrings {
		t.row(k.Listen, k.KeyID, fmt.Sprint(k.Slots))
	}
	t.row()
	t.row(fmt.Sprintf("Wrote %s. It has %d values under the new keys, old revisions included, and each was read back.",
		r.Written, r.Encrypted))
	if r.Static > 0 {
		t.row(fmt.Sprintf("%d values of aescbc, aesgcm or secretbox were copied unchecked, and need their old keys.",
			r.Static))
	}
}
