package main

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/deploy"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/aep"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/starter"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
)

const keyCacheUsage = "also keep keys in the tmpfs " + config.UsualKeyCacheDir +
	", so that a gateway can restart during an outage"

func initCommand() *cobra.Command {
	o := starter.Options{Schema: deploy.ConfigSchema()}
	cmd := &cobra.Command{
		Use:   "init [--from-aep [-- AEP_COMMAND_LINE]]",
		Short: "Write a commented config, and make a local or escrow key",
		Long: "Write a commented config, and make a local or escrow key. " +
			"No file is ever overwritten, and no service is called.\n\n" +
			"Key flags may repeat; their order is the order of preference. " +
			"After a key, add any setting of the config\n" +
			"file as ,NAME=VALUE. Use a dot for a nested one, and repeat one that is a list.",
		Example: `  kms-gatewayctl init --key KEY_ARN --new-escrow-key escrow.key
  kms-gatewayctl init --key alias/k8s,region=us-east-1,encryptionContext.cluster=shop \
    --vault-key k8s,address=https://vault.example:8200,tokenFile=/etc/kms/token
  kms-gatewayctl init --from-aep --new-escrow-key escrow.key
  kms-gatewayctl init --new-local-key local.key --listen /tmp/kms.sock --state-dir state --out try.yaml`,
	}
	f := cmd.Flags()
	f.SortFlags = false
	for _, kind := range starter.Kinds() {
		f.Func(kind.Flag, kind.Usage, func(value string) error {
			o.Keys = append(o.Keys, starter.Key{Kind: kind, Value: value})
			return nil
		})
	}
	fromAEP := f.Bool("from-aep", false, "start from the keys, encryption contexts and sockets of this node's "+
		"aws-encryption-provider, or of the command line after --")
	f.StringVar(&o.Listen, "listen", config.DefaultSocket, "the gateway's socket, or @name for an abstract one")
	f.StringVar(&o.HealthAddress, "health-port", config.DefaultHealthAddress,
		"address for the health paths and /metrics")
	f.StringVar(&o.StateDir, "state-dir", config.DefaultStateDir,
		"where the gateway remembers which keys are in use; empty for nowhere")
	f.BoolVar(&o.KeyCache, "key-cache", false, keyCacheUsage)
	f.StringVar(&o.Out, "out", "config.yaml", "the config file to create")
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if *fromAEP {
			o.AEP, err = findAEP(cmd, args, o.Listen)
		} else {
			err = cobra.NoArgs(cmd, args)
		}
		if err != nil {
			return err
		}
		files, err := starter.Write(o)
		if errors.Is(err, starter.ErrWrite) {
			return failed(err)
		} else if err != nil {
			return err
		}
		type written struct {
			Files []starter.File `json:"files"`
		}
		return show(cmd, output, written{files}, func(t *table, w written) {
			t.row("FILE", "PURPOSE")
			for _, file := range w.Files {
				t.row(file.Path, file.Purpose)
			}
		})
	}
	return cmd
}

// runningAEP reads the command line of the aws-encryption-provider that runs here.
func runningAEP(cmd *cobra.Command) (node.Process, []aep.Socket, error) {
	process, err := node.FindAEP()
	if err != nil {
		return process, nil, fmt.Errorf("%w; give its command line after --", err)
	}
	cmd.PrintErrln("Found aws-encryption-provider, as process", process.PID)
	environment := process.CloudEnvironment()
	sockets, err := starter.ReadAEP(process.Args, cmp.Or(environment["AWS_REGION"], environment["AWS_DEFAULT_REGION"]))
	return process, sockets, err
}

// findAEP reads the given command line of aws-encryption-provider, or else that of the one that runs here.
func findAEP(cmd *cobra.Command, args []string, listen string) (sockets []aep.Socket, err error) {
	var process node.Process
	if len(args) == 0 {
		process, sockets, err = runningAEP(cmd)
	} else {
		sockets, err = starter.ReadAEP(args, "")
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("--from-aep: %w", err)
	case given(cmd, "listen") && len(sockets) > 1:
		return nil, errors.New("--listen names one socket, and aws-encryption-provider has several; " +
			"give its command line after --, with the host's paths")
	case given(cmd, "listen"):
		sockets[0].Listen = listen
		return sockets, nil
	}
	for _, s := range sockets {
		if process.Path(s.Listen) != s.Listen {
			return nil, fmt.Errorf("aws-encryption-provider's %q has another path on the host; "+
				"give that path as --listen", s.Listen)
		}
	}
	return sockets, nil
}
