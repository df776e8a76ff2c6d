package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const foundPrefixUsage = "the API server's --etcd-prefix; by default it is found from the data"

func auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Count what protects the objects in etcd, and tell whether a key may be deleted",
		Long: "Count the objects in etcd by resource, provider and key, and tell whether a key may be deleted. " +
			"It only reads. On a control-plane node it needs no flag.\n" +
			"Backups need the keys that they were written under, so give every snapshot that you may restore.\n\n" +
			"The report begins with its question and the verdict: yes, no or unknown. Only yes exits 0.",
		Example: `  kms-gatewayctl audit
  kms-gatewayctl audit --without-key old
  kms-gatewayctl audit --max-age 90d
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
		"ask whether a key may be deleted: its name, its label in the table or its backend in --config; "+
			"or whether the data would survive the loss of a region; repeatable")
	flags.Func("max-age", "ask whether every live object's KEK is at most this `age`, such as 90d",
		func(value string) (err error) {
			o.MaxAge, err = text.ParseDuration(value)
			if err != nil || o.MaxAge <= 0 {
				return errors.New("give an age above zero, such as 90d")
			}
			return nil
		})
	cmd.MarkFlagsMutuallyExclusive("without-key", "max-age")
	flags.IntVar(&o.MaxNames, "max-names", 1000, "how many lost objects to name for each source")
	flags.StringVar(&files.Config, "config", "", "the gateway's config file, whose backends decrypt the objects")
	flags.StringVar(&files.EncryptionConfig, "encryption-config", "",
		"the API server's EncryptionConfiguration, which must read every object")
	flags.StringVar((*string)(&o.Prefix), "etcd-prefix", "", foundPrefixUsage)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		switch {
		case slices.ContainsFunc(o.Without, func(key string) bool { return strings.TrimSpace(key) == "" }):
			return errors.New("--without-key is empty; name a key")
		case flags.Changed("config") && files.Config == "":
			return errors.New("--config is empty; name the gateway's config file")
		case flags.Changed("encryption-config") && files.EncryptionConfig == "":
			return errors.New("--encryption-config is empty; name the API server's file")
		case o.MaxNames < 0:
			return errors.New("--max-names must be at least 0")
		}
		if err := unlock.CheckFIPSMode(); err != nil {
			return err
		}
		gatewayArgs, err := lookForAudit(cmd, &o, &from)
		if err != nil {
			return err
		}
		o.Keys, err = loadKeys(files, gatewayArgs)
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

// lookForAudit fills in what is left out. A plain audit of a given source, which may be another cluster's,
// takes nothing from the node. It returns the command line of a gateway that has no config file.
func lookForAudit(cmd *cobra.Command, o *audit.Options, from *sourceFlags) (gatewayArgs []string, err error) {
	filesGiven := given(cmd, "config", "encryption-config")
	if from.given() && (filesGiven || !given(cmd, "without-key", "max-age")) {
		return nil, nil
	}
	l, err := lookAtNode(cmd, "--snapshot FILE, --endpoints URL, or both")
	switch {
	case err != nil && from.given():
		return nil, nil //nolint:nilerr // The report names the files that are missing.
	case err != nil:
		return nil, err
	case !from.given():
		l.fillEtcd(from)
	}
	if !filesGiven {
		o.InForce = new(l.inForce())
	}
	l.fill("encryption-config", l.server.EncryptionConfig)
	return l.fillGateway()
}

// loadKeys takes the backends from a gateway's command line, if there is one.
func loadKeys(files unlock.Files, gatewayArgs []string) (*unlock.Keys, error) {
	if gatewayArgs == nil {
		return unlock.Load(files)
	}
	set := pflag.NewFlagSet("kms-gateway", pflag.ContinueOnError)
	set.ParseErrorsAllowlist.UnknownFlags = true
	flags := config.AddFlags(set)
	if err := set.Parse(config.Normalize(set, gatewayArgs)); err != nil {
		return nil, err
	}
	loaded, err := flags.Load()
	if err != nil {
		return nil, err
	}
	return unlock.Served(loaded.Keyrings, files.EncryptionConfig)
}

// runAudit takes an etcd that does not answer for a failure, and any other error for bad input.
func runAudit(cmd *cobra.Command, o audit.Options, from *sourceFlags) (report *audit.Report, err error) {
	update, finish := progress(cmd, "auditing")
	defer finish()
	sources, err := from.open(update)
	for _, source := range sources {
		defer source.Close()
	}
	if err == nil {
		report, err = audit.Run(cmd.Context(), o, sources...)
	}
	if errors.Is(err, etcdread.ErrUnreachable) || cmd.Context().Err() != nil {
		return nil, failed(cmp.Or(cmd.Context().Err(), err))
	}
	return report, err
}

func describeGrounds(t *table, heading string, sentences []string) {
	for _, sentence := range sentences {
		t.row(heading, sentence)
	}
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

func describeAudit(t *table, r *audit.Report) {
	t.row("Verdict:", string(r.Answer))
	t.row("Question:", r.Question)
	describeGrounds(t, "Why:", r.Reasons)
	for _, m := range r.WithoutKeys {
		t.row("Without:", m.Key+", which matches "+cmp.Or(strings.Join(m.Matches, ", "), "nothing"))
	}
	describeGrounds(t, "Seen:", r.Proven)
	describeGrounds(t, "Not asked:", r.Assumed)
	describeGrounds(t, "Not checked:", r.NotChecked)
	describeGrounds(t, "Note:", r.Notes)
	for _, s := range r.Sources {
		t.row()
		describeSource(t, s)
	}
}

func describeSource(t *table, s audit.Source) {
	t.row(describeCounts(s))
	shown := slices.DeleteFunc(slices.Clone(s.Groups), func(g audit.Group) bool { return !g.Sensitive })
	if len(shown) > 0 {
		t.row("RESOURCE", "OBJECTS", "OLD", "PROVIDER", "FORMAT", "KEYS")
	}
	for _, g := range shown {
		describeGroup(t, g)
	}
	if len(shown) < len(s.Groups) {
		t.row(fmt.Sprintf("%d other resources are in the clear; --output json lists them.", len(s.Groups)-len(shown)))
	}
	describeAges(t, s.KEKAges)
	for _, d := range s.DeadSlots {
		t.row(fmt.Sprintf("The slot of %s does not open in %d objects: %s", d.Key, d.Objects, d.Reason))
	}
	if len(s.LostObjects) > 0 {
		t.row()
		t.row("LOST", "WHY")
		for _, p := range s.LostObjects {
			t.row(p.Object, p.Reason)
		}
		t.row()
	}
	if s.Lost > len(s.LostObjects) {
		t.row(fmt.Sprintf("and %d more; raise --max-names to see them", s.Lost-len(s.LostObjects)))
	}
}

func describeAges(t *table, ages []audit.KEKAge) {
	if len(ages) == 0 {
		return
	}
	t.row()
	t.row("KEY_ID", "OBJECTS", "KEK AGE")
	for _, a := range ages {
		t.row(a.KeyID, strconv.Itoa(a.Objects), describeAge(a.Created))
	}
}

// describeCounts leaves out the figures that are 0.
func describeCounts(s audit.Source) string {
	line := fmt.Sprintf("%s: %d objects", s.Name, s.Objects)
	add := func(format string, count int) {
		if count > 0 {
			line += fmt.Sprintf(format, count)
		}
	}
	add(", %d decrypted as proof", s.Opened)
	if s.SlotsChecked {
		add(", %d short of slots", s.ShortOfSlots)
	} else {
		add(", at least %d short of slots", s.ShortOfSlots)
	}
	add(", %d in the clear", s.InTheClear)
	add(", %d old revisions with plaintext", s.OldPlaintext)
	return line
}
