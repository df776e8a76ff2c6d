package main

import (
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/agent"
)

func agentCommand() *cobra.Command {
	var o agent.Options
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Report on this node's gateway, and have it open the other nodes' keys",
		Long: "Publish a report on this node's gateway and API server, and have the gateway open the other nodes' " +
			"keys, so that it can read their data in an outage. It runs until it is stopped, and waits out any " +
			"failure.\n\n" + `"manifests agent" generates it as a DaemonSet.`,
		Example: `  kms-gatewayctl agent --socket /var/run/kmsplugin/socket.sock --node-server https://127.0.0.1:6443`,
		Args:    cobra.NoArgs,
	}
	f := cmd.Flags()
	f.SortFlags = false
	socket := socketFlag(cmd)
	targetFlags(cmd, &o.Target)
	f.StringVarP(&o.Namespace, "namespace", "n", cluster.DefaultNamespace, "the namespace of the reports")
	host, _ := os.Hostname() // An empty name is refused.
	f.StringVar(&o.Node, "node-name", host, "the host name, as this node's API server sees it")
	f.Lookup("node-name").DefValue = "this host's"
	f.StringVar(&o.NodeServer, "node-server", "",
		"the URL of this node's own API server, for its /metrics (default: the cluster's)")
	f.StringVar(&o.EncryptionConfig, "encryption-config", "",
		"the file that this node's API server reads; without it the cluster is never converged")
	f.BoolVar(&o.InPod, "in-pod", false, "the agent is in the API server's pod, whose name does not return")
	f.DurationVar(&o.Interval, "interval", agent.DefaultInterval, "time between reports while nothing changes")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		o.Socket, o.Log = *socket, workloadLog(cmd)
		a, err := agent.New(o)
		if err != nil {
			return err
		}
		a.Run(cmd.Context())
		return nil
	}
	return cmd
}

// workloadLog writes JSON lines, as the gateway does.
func workloadLog(cmd *cobra.Command) *slog.Logger {
	return slog.New(slog.NewJSONHandler(cmd.OutOrStdout(), nil))
}
