package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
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
		Long: "Store objects again under the current key, through the Kubernetes API. Their content stays as it is.\n" +
			"It needs the verbs list and patch. It waits for the API server to learn the key, and does not\n" +
			"run while that would write in the clear, or while a gateway that it can see is short of slots.\n" +
			"KMS v1 needs --force.\n\n" +
			"The exit status is 1 unless every object is done. Running it again is always safe.",
		Example: `  kms-gatewayctl rewrap --kubeconfig /etc/kubernetes/admin.conf
  kms-gatewayctl rewrap --resource secrets --resource widgets.example.com --namespace shop
  kms-gatewayctl rewrap --force --state rewrap.json --rate 200
  kms-gatewayctl rewrap --watch --settle 3m`,
		Args: cobra.NoArgs,
	}
	f := cmd.Flags()
	f.SortFlags = false
	targetFlags(cmd, &o.Target)
	f.StringArrayVar(&o.Sockets, "socket", nil,
		`a gateway to watch; repeat for several, or give "" for none (default `+defaultSocket+", or those of kOps)")
	f.StringSliceVar(&o.Resources, "resource", []string{"secrets"},
		"resource, named as in the EncryptionConfiguration; repeat for several")
	f.StringVarP(&o.Namespace, "namespace", "n", "",
		"only this namespace (default: all); with --watch, the namespace of the reports (default kms-gateway)")
	f.BoolVar(&o.Force, "force", false, "also write objects that the API server does not find stale")
	f.BoolVar(&o.AllowMutation, "allow-mutation", false,
		"also write objects that an admission webhook or policy would change")
	f.BoolVar(&o.AllowPlaintext, "allow-plaintext", false,
		"go on although the API server writes through identity, which decrypts the objects")
	f.StringVar(&o.StateFile, "state", "", "file that keeps the place, so that an interrupted run goes on from there")
	f.Float64Var(&o.Rate, "rate", 50, "objects a second, at most")
	f.Int64Var(&o.PageSize, "page-size", 100, "objects in each list request")
	f.DurationVar(&o.Wait, "wait", rewrap.DefaultWait,
		"time for the API server to learn a new key_id; it ends once that is seen")
	completeWith(cmd, "resource", "secrets", "configmaps")
	var watch watchFlags
	watch.add(cmd)
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := watch.check(cmd); err != nil {
			return err
		}
		if watch.on {
			return watch.run(cmd, o)
		}
		if len(o.Sockets) == 0 {
			o.Sockets = findSockets(os.DirFS("/"))
			announceSockets(cmd, o.Sockets)
		}
		o.Sockets = watchedSockets(o.Sockets, defaultSocket)
		job, err := rewrap.New(o)
		if err != nil {
			return err
		}
		update, finish := progress(cmd, "rewrap")
		report, err := job.Run(cmd.Context(), rewrap.Observer{
			Progress: update, Waiting: func(reason string) { fmt.Fprintln(cmd.ErrOrStderr(), reason) },
		})
		finish()
		if err != nil {
			err = errors.New(text.Printable(err.Error()))
		}
		return cmp.Or(failed(err), show(cmd, output, report, describeRewrap))
	}
	return cmd
}

// targetFlags adds the flags that name a cluster.
func targetFlags(cmd *cobra.Command, target *kube.Target) {
	f := cmd.Flags()
	f.StringVar(&target.Kubeconfig, "kubeconfig", "",
		"kubeconfig file (default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount)")
	f.StringVar(&target.Context, "context", "", "the kubeconfig's context (default: its current one)")
	f.StringVar(&target.Server, "server", "", "the API server's URL, in place of the kubeconfig's")
}

// watchedSockets falls back on a socket unless it is known to be absent.
func watchedSockets(given []string, fallback string) []string {
	if len(given) > 0 {
		return slices.DeleteFunc(given, func(socket string) bool { return socket == "" })
	}
	if _, err := os.Stat(fallback); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return []string{fallback}
}

func describeRewrap(t *table, r rewrap.Report) {
	if len(r.Resources) > 0 {
		t.row("RESOURCE", "WRITTEN", "UNCHANGED", "DELETED", "FAILED")
	}
	for _, c := range r.Resources {
		t.row(c.Resource, fmt.Sprint(c.Written), fmt.Sprint(c.Unchanged), fmt.Sprint(c.Deleted), fmt.Sprint(c.Failed))
	}
	for _, f := range r.Failures {
		t.row("Failed: " + f.Object + ": " + f.Error)
	}
	for _, danger := range r.NotChecked {
		t.row("NOT CHECKED: " + danger)
	}
	for _, note := range r.Notes {
		t.row("Note: " + note)
	}
}
