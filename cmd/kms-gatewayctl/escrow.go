package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/starter"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const escrowExample = `  kms-gatewayctl escrow new --out escrow.key
  kms-gatewayctl escrow new --out escrow.key --shares 5 --threshold 3`

func escrowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "escrow",
		Short:   "Make an escrow key, whole or in shares",
		Example: escrowExample,
		Args:    cobra.NoArgs,
		RunE:    func(*cobra.Command, []string) error { return errors.New(`give "escrow new"`) },
	}
	cmd.AddCommand(escrowNewCommand())
	return cmd
}

func escrowNewCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "new --out FILE",
		Short: "Make an escrow key, and print its recipient",
		Long: "Make an escrow key, and print its public half, which is the recipient for a config. " +
			"No file is ever overwritten.\nWith --shares, the whole key is written nowhere.",
		Example: escrowExample,
		Args:    cobra.NoArgs,
	}
	out := cmd.Flags().String("out", "", "the new `FILE` for the private key")
	shares := cmd.Flags().Uint("shares", 0, "write only `N` shares of the key, as FILE.1 to FILE.N")
	threshold := cmd.Flags().Uint("threshold", 0, "any `K` shares make the key, and fewer tell nothing of it")
	cmd.MarkFlagsRequiredTogether("shares", "threshold")
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		var key starter.Escrow
		switch {
		case *out == "" || strings.HasSuffix(*out, "/"):
			err = errors.New("give --out with the name of a new file")
		case cmd.Flags().Changed("shares"):
			key, err = starter.WriteEscrowShares(*out, *shares, *threshold)
		default:
			key, err = starter.WriteEscrowKey(*out)
		}
		if errors.Is(err, starter.ErrWrite) {
			return failed(err)
		} else if err != nil {
			return err
		}
		return show(cmd, output, key, func(t *table, key starter.Escrow) {
			for _, file := range key.Files {
				cmd.PrintErrln(text.Printable("Wrote " + file.Path + ": " + file.Purpose))
			}
			t.row(key.Recipient)
		})
	}
	return cmd
}
