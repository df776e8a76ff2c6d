package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/repair"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// repairFlags are those that only --repair takes, apart from etcd's.
type repairFlags struct {
	on, dryRun   bool
	socket, save string
}

func (f *repairFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.on, "repair", false, "put the snapshot's values in place of damaged ones in the running etcd")
	flags.BoolVar(&f.dryRun, "dry-run", false, "show what --repair would do, and write nothing")
	flags.StringVar(&f.socket, "socket", "",
		"the running gateway's socket, for --repair (default: as in --encryption-config, or "+config.DefaultSocket+")")
	flags.StringVar(&f.save, "save", "",
		"the new file in which --repair saves the old values (default repair-TIME.jsonl)")
	for _, other := range []string{"out", "to-snapshot", "config", "escrow-identity", "keep-owners"} {
		cmd.MarkFlagsMutuallyExclusive("repair", other)
	}
}

func (f *repairFlags) check(cmd *cobra.Command) error {
	for _, name := range []string{"dry-run", "socket", "save", "endpoints", "other-endpoints"} {
		if !f.on && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s goes only with --repair", name)
		}
	}
	return nil
}

func (c *recoverFlags) runRepair(cmd *cobra.Command) error {
	if len(c.sources.access.Endpoints) == 0 {
		l, err := lookAtNode(cmd, "--endpoints of the running etcd, with --cacert, --cert and --key")
		if err != nil {
			return err
		}
		l.fillEtcd(&c.sources)
		l.fill("encryption-config", l.server.EncryptionConfig)
		if len(l.gateways) == 1 && l.gateways[0].Socket != l.gateways[0].Endpoint {
			l.fill("socket", l.gateways[0].Socket)
		}
	}
	if len(c.sources.others) > 0 {
		cmd.PrintErrln("kms-gatewayctl: a backup is of one etcd, so only that of --endpoints is repaired")
	}
	clusters, err := c.sources.clusters()
	if err != nil {
		return err
	}
	if c.files.EncryptionConfig == "" {
		c.repair.socket = cmp.Or(c.repair.socket, config.DefaultSocket)
	}
	r := repair.Repair{Backup: c.Source, Prefix: c.Prefix, Named: c.objects}
	r.Gateway, err = repair.Connect(c.repair.socket, c.files.EncryptionConfig)
	if err != nil {
		return err
	}
	defer r.Gateway.Close()
	r.Etcd.Live, err = etcdread.Dial(clusters[0], c.update)
	if err != nil {
		return err
	}
	defer r.Etcd.Close()
	report, err := r.Plan(cmd.Context())
	c.finish()
	if errors.Is(err, etcdread.ErrUnreachable) || cmd.Context().Err() != nil {
		return failed(cmp.Or(err, cmd.Context().Err()))
	}
	if err == nil && !c.repair.dryRun {
		path := cmp.Or(c.repair.save, time.Now().UTC().Format("repair-20060102T150405.000Z.jsonl"))
		err = r.Apply(cmd.Context(), report, path)
	}
	if err != nil {
		return err
	}
	err = show(cmd, c.output, report, describeRepair)
	if err == nil && report.Verdict != verdict.Yes {
		return failed(errors.New("not everything was repaired"))
	}
	return err
}

func describeRepair(t *table, r *repair.Report) {
	if r.DryRun {
		describeAnswer(t, r.Verdict, "every object would open", r.Reasons)
	} else {
		describeAnswer(t, r.Verdict, "every object opens", r.Reasons)
	}
	for _, o := range r.Objects {
		t.row(fmt.Sprintf("%s: %s, %s", o.Name, o.State, o.Action))
		t.rowIf("  Cause:", o.Reason)
		t.rowIf("  Left because:", o.Why)
	}
	if r.DryRun {
		t.row(fmt.Sprintf("%d objects are intact, and %d would be replaced. Nothing was written.",
			r.Intact, r.Count(repair.Planned)))
		return
	}
	t.row(fmt.Sprintf("%d objects were intact, and %d were replaced.", r.Intact, r.Count(repair.Replaced)))
	if r.Saved != "" {
		t.row(fmt.Sprintf("What was replaced is as it was in the backup. The old values are in %s.", r.Saved))
	}
}
