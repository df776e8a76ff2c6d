package main

import (
	"context"
	"encoding/json"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
)

func reloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Have a running gateway read its config file again",
		Long: "Have a running gateway read its config file again, and show its status. No call is dropped.\n\n" +
			"The exit status is 1 if the gateway refuses the file, as it does one that would strand data. " +
			"The old configuration then goes on.",
		Example: `  kms-gatewayctl reload --dry-run
  kms-gatewayctl reload --socket /var/run/kmsplugin/socket.sock`,
		Args: cobra.NoArgs,
	}
	socket, output := socketFlag(cmd), outputFlag(cmd)
	dryRun := cmd.Flags().Bool("dry-run", false, "try the file and its backends, and change nothing")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), adminTimeout)
		defer cancel()
		if err := admin.Reload(ctx, *socket, *dryRun); err != nil {
			return failure{err}
		}
		s, fields, err := readStatus(ctx, *socket)
		if err != nil {
			return failure{err}
		}
		fields["dryRun"], fields["stranded"] = strconv.AppendBool(nil, *dryRun), json.RawMessage("[]")
		return show(cmd, output, fields, func(t *table, _ map[string]json.RawMessage) {
			if *dryRun {
				t.row("The gateway would take the file. Nothing was changed.")
			} else {
				describeStatus(t, s)
			}
		})
	}
	return cmd
}
