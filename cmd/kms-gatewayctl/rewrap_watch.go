package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/autorewrap"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
)

// watchFlags are those of "rewrap --watch".
type watchFlags struct {
	on bool
	autorewrap.Options
}

func (w *watchFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.BoolVar(&w.on, "watch", false,
		"keep running, and rewrap whenever the agents' reports show that keys have changed")
	f.DurationVar(&w.Settle, "settle", autorewrap.DefaultSettle,
		"with --watch: how long the cluster must have been converged")
	f.DurationVar(&w.Interval, "interval", autorewrap.DefaultInterval,
		"with --watch: time between looks at the reports")
	f.StringVar(&w.MetricsAddress, "metrics-address", "", "with --watch: HOST:PORT for /metrics")
	for _, name := range []string{
		"socket", "encryption-config", "state", "wait", "allow-plaintext", "allow-other-provider",
	} {
		cmd.MarkFlagsMutuallyExclusive("watch", name)
	}
}

// check refuses the flags of --watch without it.
func (w *watchFlags) check(cmd *cobra.Command) error {
	for _, name := range []string{"settle", "interval", "metrics-address"} {
		if !w.on && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s needs --watch; remove it", name)
		}
	}
	return nil
}

func (w *watchFlags) run(cmd *cobra.Command, each rewrap.Options, evidence evidenceFlags) error {
	w.Target, w.APIServers = evidence.Target, evidence.apiServers
	w.Namespace, each.Namespace = cmp.Or(each.Namespace, evidence.namespace), ""
	w.Rewrap, w.Log = each, workloadLog(cmd)
	rewrapper, err := autorewrap.New(w.Options)
	if err != nil {
		return err
	}
	return failed(rewrapper.Run(cmd.Context()))
}
