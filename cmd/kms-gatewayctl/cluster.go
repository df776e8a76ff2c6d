package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const waitInterval = time.Second

func clusterCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cluster",
		Short: "See every node's gateway, or wait until it is safe to go on",
		Long:  "Read the agents' reports and the record of rewraps, from anywhere that has a kubeconfig.",
		Example: `  kms-gatewayctl cluster status
  kms-gatewayctl cluster wait --for converged --config config.yaml`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return errors.New("give status or wait") },
	}
	cmd.AddCommand(clusterStatusCommand(), clusterWaitCommand())
	return cmd
}

// clusterFlags are what both subcommands take.
type clusterFlags struct {
	kube.Target
	namespace, config string
	demand            cluster.Demand
	output            *format
}

func (c *clusterFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.StringVar(&c.config, "config", "", "the gateway config file that every node must run")
	targetFlags(cmd, &c.Target)
	f.StringVarP(&c.namespace, "namespace", "n", cluster.DefaultNamespace, "the namespace of the reports")
	apiServersFlag(cmd, &c.demand.APIServers)
	c.output = outputFlag(cmd)
}

func apiServersFlag(cmd *cobra.Command, count *int) {
	cmd.Flags().IntVar(count, "api-servers", 0, "the number of API servers, where they hold no identity Leases")
}

func (c *clusterFlags) connect() (*cluster.Client, error) {
	if c.demand.APIServers < 0 {
		return nil, errors.New("--api-servers must not be negative")
	}
	if c.config != "" {
		file, err := config.ReadFile(c.config)
		if err != nil {
			return nil, err
		}
		c.demand.ConfigHash = file.Hash()
	}
	return c.Reports("kms-gatewayctl", c.namespace)
}

func clusterStatusCommand() *cobra.Command {
	var c clusterFlags
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each node's report, and the state of the rewrap",
		Long: "Show each node's report, and the state of the rewrap.\n\n" +
			"The exit status is 1 unless the cluster is converged.",
		Example: `  kms-gatewayctl cluster status --kubeconfig /etc/kubernetes/admin.conf`,
		Args:    cobra.NoArgs,
	}
	c.add(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return c.run(cmd, cluster.State.IsConverged, 0) }
	return cmd
}

func clusterWaitCommand() *cobra.Command {
	var c clusterFlags
	cmd := &cobra.Command{
		Use:   "wait --for converged|rewrapped --config FILE",
		Short: "Wait until it is safe to go on with a change of keys",
		Long: "Wait until every node runs the config file and can read what the others write (converged), " +
			"or until the stored objects are also under its keys (rewrapped).\n\n" +
			"The exit status is 1 if that has not happened in time. Each node that is in the way is named.",
		Example: `  kms-gatewayctl cluster wait --for converged --config config.yaml
  kms-gatewayctl cluster wait --for rewrapped --config config.yaml --timeout 2h`,
		Args: cobra.NoArgs,
	}
	goal := cmd.Flags().String("for", "", "converged or rewrapped")
	completeWith(cmd, "for", "converged", "rewrapped")
	timeout := cmd.Flags().Duration("timeout", 30*time.Minute, "how long to wait; 0 looks once")
	c.add(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		switch {
		case *goal != "converged" && *goal != "rewrapped":
			return errors.New("give --for converged or --for rewrapped")
		case c.config == "":
			return errors.New("give --config with the file that you installed; " +
				"without it, a cluster that has not seen the change yet would pass")
		case *timeout < 0:
			return errors.New("--timeout must not be negative")
		case *goal == "rewrapped":
			return c.run(cmd, cluster.State.IsRewrapped, *timeout)
		}
		return c.run(cmd, cluster.State.IsConverged, *timeout)
	}
	return cmd
}

type clusterGate func(cluster.State) verdict.Verdict

// await returns the last state, and says what it is waiting for whenever that changes.
func await(
	cmd *cobra.Command, client *cluster.Client, demand cluster.Demand, gate clusterGate, timeout time.Duration,
) cluster.State {
	// Only the pauses end with it: a look that is cut short would hide the real cause.
	patience, cancel := context.WithTimeout(cmd.Context(), timeout)
	defer cancel()
	said := ""
	for {
		state := client.Look(cmd.Context(), demand)
		v := gate(state)
		if v.Err() == nil || !pause.For(patience, waitInterval) {
			return state
		}
		if v.Reasons()[0] != said {
			said = v.Reasons()[0]
			cmd.PrintErrln("Waiting:", text.Printable(said))
		}
	}
}

// run shows the cluster once the gate says yes, or the timeout has passed.
func (c *clusterFlags) run(cmd *cobra.Command, gate clusterGate, timeout time.Duration) error {
	client, err := c.connect()
	if err != nil {
		return err
	}
	state := await(cmd, client, c.demand, gate, timeout)
	type answered struct {
		Answer verdict.Answer `json:"answer"`
		cluster.State
	}
	v := gate(state)
	err = show(cmd, c.output, answered{v.Answer(), state}, func(t *table, _ answered) { describeCluster(t, state) })
	return cmp.Or(err, failed(v.Err()))
}

func describeCluster(t *table, v cluster.State) {
	t.row("Converged:", string(v.IsConverged().Answer()))
	if v.Rewrapped {
		run := v.Rewrap.Complete
		t.row("Rewrapped:", fmt.Sprintf("yes: %d objects of %s, at %s",
			run.Done, strings.Join(run.Resources, ", "), run.Ended.UTC().Format(time.RFC3339)))
	} else if v.Converged {
		t.row("Rewrapped:", v.IsRewrapped().String())
	}
	t.row()
	t.row("NODE", "PHASE", "SLOTS", "KEY_ID", "CONFIG", "KMS", "RELEASE", "REPORTED")
	for _, r := range v.Nodes {
		g := r.Gateway
		t.row(r.Node, cmp.Or(g.Phase, "-"), fmt.Sprintf("%d/%d", g.Slots, g.ConfiguredSlots), cmp.Or(g.KeyID, "-"),
			fmt.Sprintf("%.19s", cmp.Or(g.ConfigHash, "-")), cmp.Or(r.Server.API, "-"), cmp.Or(g.Release, "-"),
			ago(r.At).String()+" ago")
	}
	t.row()
	for _, r := range v.Nodes {
		if r.Gateway.Trouble != "" && r.Gateway.Phase == "serving" {
			t.row("Note: node " + r.Node + ": " + r.Gateway.Trouble)
		}
		for _, key := range r.Gateway.Unreadable {
			t.row("UNREADABLE: node " + r.Node + " has failed to open data under " + key)
		}
	}
}
