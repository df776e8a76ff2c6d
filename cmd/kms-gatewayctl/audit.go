package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
)

const foundPrefixUsage = "the API server's --etcd-prefix; by default it is found from the data"

func auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Count what protects the objects in etcd, and tell whether a key may be deleted",
		Long: "Count the objects in etcd by resource, provider and key, and tell whether a key may be deleted. " +
			"It only reads.\n" +
			"Backups need the keys that they were written under, so give every snapshot that you may restore.\n\n" +
			"The exit status is 1 if an object cannot be read, if one would be lost --without-key, " +
			"or if that key is unknown.",
		Example: `  kms-gatewayctl audit --snapshot today.db
  kms-gatewayctl audit --snapshot today.db --snapshot monday.db --config config.yaml --without-key retired
  kms-gatewayctl audit --endpoints https://127.0.0.1:2379 --cacert ca.crt --cert client.crt --key client.key`,
		Args: cobra.NoArgs,
	}
	var (
		o     audit.Options
		files unlock.Files
		from  sourceFlags
	)
	flags, output := cmd.Flags(), outputFlag(cmd)
	from.add(cmd)
	flags.StringArrayVar(&o.Without, "without-key", nil,
		"ask whether a key may be deleted: its name, its label in the table, or its backend in --config; repeatable")
	flags.IntVar(&o.MaxNames, "max-names", 1000, "how many lost objects to name for each source")
	flags.StringVar(&files.Config, "config", "", "the gateway's config file, whose backends decrypt the objects")
	flags.StringVar(&files.EncryptionConfig, "encryption-config", "",
		"the API server's EncryptionConfiguration, which must read every object")
	flags.StringVar((*string)(&o.Prefix), "etcd-prefix", "", foundPrefixUsage)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		switch {
		case !from.given():
			return errors.New("give --snapshot FILE, --endpoints URL, or both")
		case slices.ContainsFunc(o.Without, func(key string) bool { return strings.TrimSpace(key) == "" }):
			return errors.New("--without-key is empty; name a key")
		case flags.Changed("config") && files.Config == "":
			return errors.New("--config is empty; name the gateway's config file")
		case flags.Changed("encryption-config") && files.EncryptionConfig == "":
			return errors.New("--encryption-config is empty; name the API server's file")
		case o.MaxNames < 0:
			return errors.New("--max-names must be at least 0")
		}
		o.Keys, err = unlock.Load(files)
		if err != nil {
			return err
		}
		defer o.Keys.Close()
		// A backend that is left out might hide which slots are its key's.
		if err := errors.Join(o.Keys.Faults...); err != nil {
			return err
		}
		report, err := runAudit(cmd, o, &from)
		if err != nil {
			return err
		}
		return cmp.Or(show(cmd, output, report, describeAudit), failed(report.Fault()))
	}
	return cmd
}

// runAudit takes an etcd that does not answer for a failure, and any other error for bad input.
func runAudit(cmd *cobra.Command, o audit.Options, from *sourceFlags) (*audit.Report, error) {
	report, err := auditSources(cmd, o, from)
	if errors.Is(err, etcdread.ErrUnreachable) || cmd.Context().Err() != nil {
		return nil, failed(cmp.Or(cmd.Context().Err(), err))
	}
	return report, err
}

func auditSources(cmd *cobra.Command, o audit.Options, from *sourceFlags) (*audit.Report, error) {
	update, finish := progress(cmd, "auditing")
	defer finish()
	sources, closeAll, err := from.open(cmd, update)
	if err != nil {
		return nil, err
	}
	defer closeAll()
	return audit.Run(cmd.Context(), o, sources...)
}

func describeAudit(t *table, r *audit.Report) {
	for _, s := range r.Sources {
		t.row(fmt.Sprintf("%s: %d objects, %d decrypted as proof, %s, %d old revisions with plaintext",
			s.Name, s.Objects, s.Opened, describeSlots(s), s.OldPlaintext))
		t.row("RESOURCE", "OBJECTS", "OLD", "PROVIDER", "FORMAT", "KEYS")
		for _, g := range s.Groups {
			describeGroup(t, g)
		}
		t.row()
		for _, d := range s.DeadSlots {
			t.row(fmt.Sprintf("The slot of %s does not open in %d objects: %s", d.Key, d.Objects, d.Reason))
		}
		describeProblems(t, "LOST", s.LostObjects)
		if more := s.Lost - len(s.LostObjects); more > 0 {
			t.row(fmt.Sprintf("and %d more; raise --max-names to see them", more))
		}
	}
	for _, m := range r.WithoutKeys {
		t.row(fmt.Sprintf("Without %s, which matches %s.", m.Key, cmp.Or(strings.Join(m.Matches, ", "), "nothing")))
	}
	if r.OK && len(r.WithoutKeys) > 0 && r.Verdict == audit.Proven {
		t.row("No object in these sources would be lost.")
	} else if r.OK && len(r.WithoutKeys) > 0 {
		t.row("No object in these sources would be lost, if what is assumed below holds.")
	}
	for _, note := range r.Notes {
		t.row(note)
	}
	t.row()
	describeGrounds(t, "Proven:", r.Proven)
	describeGrounds(t, "Assumed:", r.Assumed)
	describeGrounds(t, "Not checked:", r.NotChecked)
	t.row("Verdict:", string(r.Verdict))
}

func describeGrounds(t *table, heading string, sentences []string) {
	for _, sentence := range sentences {
		t.row(heading, sentence)
	}
}

func describeSlots(s audit.Source) string {
	switch {
	case s.SlotsChecked:
		return fmt.Sprintf("%d short of slots", s.ShortOfSlots)
	case s.ShortOfSlots > 0:
		return fmt.Sprintf("at least %d short of slots", s.ShortOfSlots)
	}
	return "slots not checked"
}

func describeGroup(t *table, g audit.Group) {
	var keys []string
	for _, key := range g.Keys {
		if key.Version != "" {
			key.Label += " (version " + key.Version + ")"
		}
		keys = append(keys, key.Label)
	}
	switch {
	case len(keys) > 0:
	case g.KeyID != "":
		keys = []string{"not named (key_id " + g.KeyID + ")"}
	case g.Format != "":
		keys = []string{"not named"}
	default:
		keys = []string{"-"}
	}
	if g.ShortOfSlots {
		g.Format += " (short)"
	}
	t.row(g.Resource, strconv.Itoa(g.Objects), strconv.Itoa(g.OldRevisions),
		strings.TrimSpace(string(g.Provider)+" "+g.Name), cmp.Or(g.Format, "-"), keys[0])
	for _, key := range keys[1:] {
		t.row("", "", "", "", "", key)
	}
}

func describeProblems(t *table, heading string, problems []stored.Problem) {
	if len(problems) == 0 {
		return
	}
	t.row(heading, "WHY")
	for _, p := range problems {
		t.row(p.Object, p.Reason)
	}
	t.row()
}
