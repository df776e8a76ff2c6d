package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/admin"
)

// reloadResult is the gateway's status after a reload, or after a dry run.
type reloadResult struct {
	admin.Status
	DryRun   bool             `json:"dryRun"`
	Stranded []admin.Stranded `json:"stranded"`
}

func reloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Have a running gateway read its config file again",
		Long: "Have a running gateway read its config file again, and show its status. No call is dropped. " +
			"Known keys that the file leaves with no backend are listed.\n\n" +
			"The exit status is 1 if the gateway refuses the file; the old configuration then goes on. " +
			"With --dry-run it is also 1 if a known key would be left with no backend.",
		Example: `  kms-gatewayctl reload --dry-run
  kms-gatewayctl reload --socket /var/run/kmsplugin/socket.sock`,
		Args: cobra.NoArgs,
	}
	socket, output := socketFlag(cmd), outputFlag(cmd)
	dryRun := cmd.Flags().Bool("dry-run", false, "try the file and its backends, and change nothing")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), adminTimeout)
		defer cancel()
		result, err := reload(ctx, *socket, *dryRun)
		if err != nil {
			return failure{err}
		}
		if err := show(cmd, output, result, describeReload); err != nil {
			return err
		}
		if result.DryRun && len(result.Stranded) > 0 {
			return failure{errors.New("the file leaves known keys with no backend; " +
				"keep them as decryptOnly, unless audit --without-key shows that nothing needs them")}
		}
		return nil
	}
	return cmd
}

func reload(ctx context.Context, socket string, dryRun bool) (reloadResult, error) {
	stranded, err := admin.Reload(ctx, socket, dryRun)
	if err != nil {
		return reloadResult{}, err
	}
	status, err := admin.GetStatus(ctx, socket)
	return reloadResult{Status: status, DryRun: dryRun, Stranded: stranded}, err
}

func describeReload(t *table, r reloadResult) {
	if r.DryRun {
		t.row("The gateway would take the file. Nothing was changed.")
		t.row("Only keys that this gateway has opened were tried; audit checks all stored data.")
	} else {
		describeStatus(t, r.Status)
	}
	for _, s := range r.Stranded {
		verdict := "STRANDED: the file has no backend for"
		if s.Unproven {
			verdict = "UNPROVEN: no backend of the file answered for"
		}
		t.row()
		t.row(fmt.Sprintf("%s %s (keyring %s, %d known KEKs): %s", verdict, s.Key, s.Listen, s.KEKs, s.Cause))
	}
}
