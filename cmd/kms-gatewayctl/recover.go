package main

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

func recoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Decrypt the objects in an etcd snapshot, with no cluster",
		Long: "Decrypt the objects in an etcd snapshot, with no cluster, through any one backend or the escrow key.\n" +
			"It verifies every object and shows no content, unless --object or --out asks for that.\n" +
			"With --to-snapshot it writes the same snapshot under new keys, and no plaintext.\n\n" +
			"The exit status is 1 if the snapshot or an object is damaged or cannot be decrypted; " +
			"the rest still go on.",
		Example: `  kms-gatewayctl recover --snapshot backup.db --config config.yaml
  kms-gatewayctl recover --snapshot backup.db --config config.yaml --object secrets/default/db | kubectl create -f -
  kms-gatewayctl recover --snapshot backup.db --escrow-identity escrow.key --out recovered
  kms-gatewayctl recover --snapshot backup.db --escrow-identity escrow.key --to-snapshot new.db --new-config new.yaml`,
		Args: cobra.NoArgs,
	}
	var (
		r     recovery.Recovery
		files unlock.Files
		to    recovery.Target
	)
	flags, output := cmd.Flags(), outputFlag(cmd)
	paths := flags.StringArray("snapshot", nil, "the etcd snapshot")
	object := flags.String("object", "",
		"print this object as YAML, values included: RESOURCE/NAMESPACE/NAME or RESOURCE/NAME")
	dir := flags.String("out", "", "write every object as YAML to this new folder, values included")
	flags.StringVar(&files.EscrowIdentity, "escrow-identity", "", "the file with the escrow's private key")
	flags.BoolVar(&r.KeepOwners, "keep-owners", false,
		"keep ownerReferences, for objects that go back to the same cluster")
	flags.StringVar(&files.Config, "config", "", "the gateway's config file, whose backends decrypt the objects")
	flags.StringVar(&files.EncryptionConfig, "encryption-config", "",
		"the API server's EncryptionConfiguration, for aescbc, aesgcm and secretbox keys, or several keyrings")
	flags.StringVar((*string)(&r.Prefix), "etcd-prefix", "",
		"the API server's --etcd-prefix; by default it is found from the data")
	toSnapshotFlags(cmd, &to)
	cmd.MarkFlagsMutuallyExclusive("object", "out", "to-snapshot")
	cmd.MarkFlagsMutuallyExclusive("etcd-prefix", "to-snapshot")
	cobra.CheckErr(cmd.MarkFlagDirname("out"))
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		switch {
		case len(*paths) != 1:
			return errors.New("give one --snapshot FILE")
		case flags.Changed("object") && !strings.Contains(*object, "/"):
			return errors.New("--object is RESOURCE/NAMESPACE/NAME, such as secrets/default/db, or RESOURCE/NAME")
		case flags.Changed("out") && *dir == "":
			return errors.New("--out is empty; name a new folder")
		}
		if err := checkToSnapshot(cmd, to); err != nil {
			return err
		}
		if flags.Changed("etcd-prefix") {
			r.Prefix = cmp.Or(r.Prefix, "/")
		}
		r.Keys, err = unlock.Load(files)
		if err != nil {
			return err
		}
		defer r.Keys.Close()
		for _, fault := range r.Keys.Faults {
			cmd.PrintErrln("kms-gatewayctl: going on without a backend:", fault)
		}
		update, finish := progress(cmd, "recovering")
		defer finish()
		r.Source, err = etcdread.OpenSnapshot((*paths)[0], update)
		if err != nil {
			return err
		}
		defer r.Source.Close()
		if to.Path != "" {
			to.Keys.EncryptionConfig = files.EncryptionConfig
			return recoverToSnapshot(cmd, r, to, output, finish)
		} else if *object != "" {
			return failed(recoverOne(cmd, r, *object, output, finish))
		}
		return recoverAll(cmd, r, *dir, output, finish)
	}
	return cmd
}

func recoverOne(cmd *cobra.Command, r recovery.Recovery, name string, output *format, finish func()) error {
	object, err := r.One(cmd.Context(), name)
	finish()
	if err != nil {
		return errors.Join(errors.New(text.Printable(err.Error())), r.Source.Damage())
	}
	if *output == formatJSON {
		return cmp.Or(show(cmd, output, object, nil), r.Source.Damage())
	}
	text, err := recovery.YAML(object)
	if err == nil {
		_, err = cmd.OutOrStdout().Write(text)
	}
	return cmp.Or(err, r.Source.Damage())
}

func recoverAll(cmd *cobra.Command, r recovery.Recovery, dir string, output *format, finish func()) (err error) {
	var folder *recovery.Folder
	if dir != "" {
		folder, err = recovery.NewFolder(dir)
		if err != nil {
			return err
		}
		defer folder.Close()
	}
	report, err := r.All(cmd.Context(), folder)
	finish()
	if err != nil {
		return cmp.Or(failed(cmd.Context().Err()), err)
	}
	err = show(cmd, output, report, func(t *table, report *recovery.Report) {
		t.row("RESOURCE", "ENCRYPTED", "RECOVERED", "FAILED")
		for _, one := range report.Resources {
			t.row(one.Name, strconv.Itoa(one.Encrypted), strconv.Itoa(one.Recovered), strconv.Itoa(one.Failed))
		}
		t.row()
		describeCauses(t, "FAILED", report.Causes)
		if folder == nil {
			t.row(fmt.Sprintf("Verified %d objects. Nothing was written; give --out or --object for that.",
				report.Recovered))
		} else {
			t.row(fmt.Sprintf("Wrote %d objects to %s, in the clear. Delete the folder when you are done.",
				report.Recovered, dir))
		}
	})
	if err == nil && !report.OK {
		return failure{errors.New("not everything was recovered")}
	}
	return err
}

// describeCauses gives each reason once, with the objects below it.
func describeCauses(t *table, heading string, causes []recovery.Cause) {
	const maxNames = 20
	for _, cause := range causes {
		t.row(fmt.Sprintf("%s (%d): %s", heading, len(cause.Objects), cause.Reason))
		for _, object := range cause.Objects[:min(len(cause.Objects), maxNames)] {
			t.row("  " + object)
		}
		if more := len(cause.Objects) - maxNames; more > 0 {
			t.row(fmt.Sprintf("  and %d more; --output json names them all", more))
		}
		if cause.Example != "" {
			t.row("  Of the first: " + cause.Example)
		}
		t.row()
	}
}
