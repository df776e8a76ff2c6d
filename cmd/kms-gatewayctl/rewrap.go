package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

func rewrapCommand() *cobra.Command {
	var o rewrap.Options
	cmd := &cobra.Command{
		Use:   "rewrap",
		Short: "Store objects again under the current key, through the Kubernetes API",
		Long: "Store all that the API server encrypts again, under the current key. The content stays as it is.\n" +
			"It needs the verbs list and patch. It writes only once it knows that each object lands under the\n" +
			"gateway with every slot: from this node, or from the agents' reports.\n\n" +
			"The exit status is 1 unless every object has moved. Running it again is always safe.",
		Example: `  kms-gatewayctl rewrap
  kms-gatewayctl rewrap --resource secrets --resource widgets.example.com --namespace shop
  kms-gatewayctl rewrap --state rewrap.json --rate 200
  kms-gatewayctl rewrap --watch --settle 3m`,
		Args: cobra.NoArgs,
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringSliceVar(&o.Resources, "resource", nil,
		"only this resource or wildcard, named as in the EncryptionConfiguration; repeat for several")
	f.StringVarP(&o.Namespace, "namespace", "n", "",
		"only this namespace (default: all); with --watch, the namespace of the reports")
	f.BoolVar(&o.Force, "force", false, "also write objects that are under the current key")
	f.BoolVar(&o.AllowMutation, "allow-mutation", false,
		"also write objects that an admission webhook or policy would change")
	f.BoolVar(&o.AllowPlaintext, "allow-plaintext", false,
		"go on although the API server writes through identity, which decrypts the objects")
	f.BoolVar(&o.AllowOtherProvider, "allow-other-provider", false,
		"go on although the API server writes through a key of its own, or another plugin")
	f.StringVar(&o.StateFile, "state", "", "file that keeps the place, so that an interrupted run goes on from there")
	f.Float64Var(&o.Rate, "rate", 50, "objects a second, at most")
	f.IntVar(&o.Workers, "workers", 16, "objects that are written at once")
	f.Int64Var(&o.PageSize, "page-size", 100, "objects in each list request")
	f.DurationVar(&o.Wait, "wait", rewrap.DefaultWait, "how long the API server may take to learn a new key_id or file")
	completeWith(cmd, "resource", "secrets", "configmaps")
	var evidence evidenceFlags
	evidence.add(cmd)
	var watch watchFlags
	watch.add(cmd)
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if given(cmd, "resource") && len(o.Resources) == 0 {
			return errors.New("give a --resource such as secrets, or leave the flag out")
		}
		if err := cmp.Or(o.Check(), watch.check(cmd)); err != nil {
			return err
		}
		if watch.on {
			return watch.run(cmd, o, evidence)
		}
		job := &rewrap.Job{Options: o}
		if err := job.LoadState(); err != nil {
			return err
		}
		job.API, job.Witness, err = evidence.find(cmd)
		if err != nil {
			return err
		}
		update, finish := progress(cmd, "rewrap")
		job.Progress, job.Say = update, sayTo(cmd)
		report, v := job.Run(cmd.Context())
		finish()
		return cmp.Or(show(cmd, output, report, describeRewrap), failed(v.Err()))
	}
	return cmd
}

func sayTo(cmd *cobra.Command) func(news string) {
	return func(news string) { cmd.PrintErrln(text.Printable(news)) }
}

// targetFlags adds the flags that name a cluster.
func targetFlags(cmd *cobra.Command, target *kube.Target) {
	f := cmd.Flags()
	f.StringVar(&target.Kubeconfig, "kubeconfig", "",
		"kubeconfig file (default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount)")
	f.StringVar(&target.Context, "context", "", "the kubeconfig's context (default: its current one)")
	f.StringVar(&target.Server, "server", "", "the API server's URL, in place of the kubeconfig's")
}

func describeRewrap(t *table, r rewrap.Report) {
	t.row("Rewrapped: " + string(r.Answer))
	counts := slices.DeleteFunc(r.Resources, func(c rewrap.Count) bool {
		return c == rewrap.Count{Resource: c.Resource, Provider: c.Provider}
	})
	if len(counts) > 0 {
		t.row("RESOURCE", "WRITTEN", "UNCHANGED", "DELETED", "FAILED", "PROVIDER")
	}
	for _, c := range counts {
		t.row(c.Resource, fmt.Sprint(c.Written), fmt.Sprint(c.Unchanged), fmt.Sprint(c.Deleted), fmt.Sprint(c.Failed),
			c.Provider)
	}
	for _, f := range r.Failures {
		t.row("Failed: " + f.Object + ": " + f.Error)
	}
	for _, note := range r.Notes {
		t.row("Note: " + note)
	}
}
