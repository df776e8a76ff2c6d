package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// recoverFlags is one run of recover.
type recoverFlags struct {
	recovery.Recovery
	sources sourceFlags
	files   unlock.Files
	to      recovery.Target
	repair  repairFlags
	objects []string
	dir     string
	output  *format
	update  etcdread.Progress
	finish  func()
}

func recoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Decrypt an etcd snapshot with no cluster, or repair a cluster from one",
		Long: "Decrypt the objects in an etcd snapshot, with no cluster, through any one backend or the escrow key.\n" +
			"It proves every object and every given key, and shows no content, unless --object or --out asks.\n" +
			"With --to-snapshot it writes the same snapshot under new keys, and no plaintext.\n" +
			"With --repair it puts the snapshot's values in place of damaged ones in the running etcd.\n\n" +
			"The exit status is 1 if the snapshot or an object is damaged or cannot be decrypted; " +
			"the rest still go on.",
		Example: `  kms-gatewayctl recover --snapshot backup.db --config config.yaml
  kms-gatewayctl recover --snapshot backup.db --config config.yaml --object secrets/default/db | kubectl create -f -
  kms-gatewayctl recover --snapshot backup.db --escrow-identity escrow.key --out recovered
  kms-gatewayctl recover --snapshot backup.db --escrow-identity escrow.key.1 --escrow-identity escrow.key.3
  kms-gatewayctl recover --snapshot backup.db --escrow-identity escrow.key --to-snapshot new.db --new-config new.yaml
  kms-gatewayctl recover --snapshot backup.db --repair --dry-run`,
		Args: cobra.NoArgs,
	}
	c := &recoverFlags{output: outputFlag(cmd)}
	flags := cmd.Flags()
	c.sources.add(cmd)
	flags.Lookup("snapshot").Usage = "the etcd snapshot"
	flags.Lookup("endpoints").Usage = "the members of the running etcd cluster, for --repair"
	cobra.CheckErr(flags.MarkHidden("other-endpoints"))
	flags.StringArrayVar(&c.objects, "object", nil, "print this object as YAML, values included: "+
		"RESOURCE/NAMESPACE/NAME or RESOURCE/NAME; with --repair, replace it even if it may only lack a key")
	flags.StringVar(&c.dir, "out", "", "write every object as YAML to this new folder, values included")
	flags.StringArrayVar(&c.files.EscrowIdentities, "escrow-identity", nil,
		"a `FILE` with the escrow's private key, a share of it, or an age plugin's identity; may repeat")
	flags.BoolVar(&c.KeepOwners, "keep-owners", false,
		"keep ownerReferences, for objects that go back to the same cluster")
	flags.StringVar(&c.files.Config, "config", "", "the gateway's config file, whose backends decrypt the objects")
	flags.StringVar(&c.files.EncryptionConfig, "encryption-config", "",
		"the API server's EncryptionConfiguration, for aescbc, aesgcm and secretbox keys, or several keyrings")
	flags.StringVar((*string)(&c.Prefix), "etcd-prefix", "", foundPrefixUsage)
	flags.StringVar(&c.to.Path, "to-snapshot", "",
		"write the snapshot to this new file, under the keys of --new-config")
	flags.StringVar(&c.to.Keys.Config, "new-config", "", "the gateway's config file with the new keys")
	flags.BoolVar(&c.to.KeepUnreadable, "keep-unreadable", false,
		"write --to-snapshot even if objects cannot be decrypted; they are copied as they are")
	c.repair.add(cmd)
	cmd.MarkFlagsMutuallyExclusive("object", "out", "to-snapshot")
	cmd.MarkFlagsMutuallyExclusive("etcd-prefix", "to-snapshot")
	cobra.CheckErr(cmd.MarkFlagDirname("out"))
	cmd.RunE = c.run
	return cmd
}

func (c *recoverFlags) check(cmd *cobra.Command) error {
	toSnapshot := given(cmd, "to-snapshot", "new-config") || c.to.KeepUnreadable
	switch {
	case len(c.sources.snapshots) != 1:
		return errors.New("give one --snapshot FILE")
	case slices.ContainsFunc(c.objects, func(name string) bool { return !strings.Contains(name, "/") }):
		return errors.New("--object is RESOURCE/NAMESPACE/NAME, such as secrets/default/db, or RESOURCE/NAME")
	case len(c.objects) > 1 && !c.repair.on:
		return errors.New("give one --object, or --out for them all")
	case cmd.Flags().Changed("out") && c.dir == "":
		return errors.New("--out is empty; name a new folder")
	case c.sources.access.Timeout <= 0:
		return errors.New("--command-timeout must be above 0")
	case toSnapshot && (c.to.Path == "" || c.to.Keys.Config == ""):
		return errors.New("give both --to-snapshot FILE and --new-config FILE")
	}
	return cmp.Or(c.repair.check(cmd), unlock.CheckFIPSMode())
}

func (c *recoverFlags) run(cmd *cobra.Command, _ []string) (err error) {
	if err := c.check(cmd); err != nil {
		return err
	}
	if cmd.Flags().Changed("etcd-prefix") {
		c.Prefix = cmp.Or(c.Prefix, "/")
	}
	c.update, c.finish = progress(cmd, "recovering")
	defer c.finish()
	c.Source, err = etcdread.OpenSnapshot(c.sources.snapshots[0], c.update)
	if err != nil {
		return err
	}
	defer c.Source.Close()
	if c.repair.on {
		return c.runRepair(cmd)
	}
	c.files.Tell = sayTo(cmd)
	c.Keys, err = unlock.Load(c.files)
	if err != nil {
		return err
	}
	defer c.Keys.Close()
	for _, fault := range c.Keys.Faults {
		cmd.PrintErrln("kms-gatewayctl: going on without a backend:", fault)
	}
	switch {
	case c.to.Path != "":
		c.to.Keys.EncryptionConfig = c.files.EncryptionConfig
		return c.runToSnapshot(cmd)
	case len(c.objects) > 0:
		return failed(c.runOne(cmd, c.objects[0]))
	}
	return c.runAll(cmd)
}

func (c *recoverFlags) runOne(cmd *cobra.Command, name string) error {
	object, err := c.One(cmd.Context(), name, func(warning error) {
		c.finish()
		cmd.PrintErrln(text.Printable(fmt.Sprintf("kms-gatewayctl: warning: %s: %v", name, warning)))
	})
	c.finish()
	if err != nil {
		return errors.Join(errors.New(text.Printable(err.Error())), c.Source.Damage())
	}
	if *c.output == formatJSON {
		return cmp.Or(show(cmd, c.output, object, nil), c.Source.Damage())
	}
	text, err := recovery.YAML(object)
	if err == nil {
		_, err = cmd.OutOrStdout().Write(text)
	}
	return cmp.Or(err, c.Source.Damage())
}

func (c *recoverFlags) runAll(cmd *cobra.Command) (err error) {
	var folder *recovery.Folder
	if c.dir != "" {
		folder, err = recovery.NewFolder(c.dir)
		if err != nil {
			return err
		}
		defer folder.Close()
	}
	report, err := c.All(cmd.Context(), folder)
	c.finish()
	if err != nil {
		return cmp.Or(failed(cmd.Context().Err()), err)
	}
	err = show(cmd, c.output, report, func(t *table, report *recovery.Report) { describeRecovery(t, report, c.dir) })
	if err == nil && !report.OK {
		return failed(fmt.Errorf("the verdict is %s", report.Verdict))
	}
	return err
}

// describeAnswer leads a report.
func describeAnswer(t *table, answer verdict.Answer, ifYes string, reasons []string) {
	if answer == verdict.Yes {
		reasons = []string{ifYes}
	}
	t.row(fmt.Sprintf("Verdict: %s", answer))
	for _, reason := range reasons {
		t.row("  " + reason)
	}
	t.row()
}

func describeRecovery(t *table, r *recovery.Report, dir string) {
	ifYes := "every object was recovered"
	if len(r.Keys) > 0 {
		ifYes = "every object opens, and the keys work as shown below"
	}
	describeAnswer(t, r.Verdict, ifYes, r.Reasons)
	t.row("Time:", r.Time.Format(time.RFC3339))
	t.row("Snapshot:", fmt.Sprintf("%s, at revision %d", r.Snapshot.Name, r.Snapshot.Revision))
	t.row("SHA-256:", r.Snapshot.SHA256)
	for _, key := range r.Keys {
		t.row("Key:", fmt.Sprintf("%s (%s) opened %d objects", key.Name, key.Key, key.Opened))
		t.rowIf("  Public half:", key.PublicKey)
	}
	t.row()
	t.row("RESOURCE", "ENCRYPTED", "RECOVERED", "FAILED")
	for _, one := range r.Resources {
		if one.Encrypted+one.Failed > 0 || dir != "" {
			t.row(one.Name, strconv.Itoa(one.Encrypted), strconv.Itoa(one.Recovered), strconv.Itoa(one.Failed))
		}
	}
	t.row()
	describeCauses(t, "FAILED", r.Causes)
	describeCauses(t, "WARNING", r.Warnings)
	switch {
	case dir != "":
		t.row(fmt.Sprintf("Wrote %d objects to %s, in the clear. Delete the folder when you are done.",
			r.Recovered, dir))
	case r.OK:
		t.row(fmt.Sprintf("Verified %d objects. Nothing was written; give --out or --object for that.", r.Recovered))
	default:
		t.row(fmt.Sprintf("%d objects open. Nothing was written; give --out or --object for that.", r.Recovered))
	}
}

// describeCauses gives each reason once, with the objects below it.
func describeCauses(t *table, heading string, causes []recovery.Cause) {
	for _, cause := range causes {
		t.row(fmt.Sprintf("%s (%d): %s", heading, cause.Count, cause.Reason))
		for _, object := range cause.Objects[:min(len(cause.Objects), recovery.FewNames)] {
			t.row("  " + object)
		}
		if more := cause.Count - recovery.FewNames; more > 0 {
			t.row(fmt.Sprintf("  and %d more; --output json names up to %d", more, recovery.MaxNames))
		}
		if cause.Example != "" {
			t.row("  For example: " + cause.Example)
		}
		t.row()
	}
}
