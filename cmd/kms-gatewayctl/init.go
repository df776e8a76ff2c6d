package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/deploy"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/starter"
)

const keyCacheUsage = "also keep keys in the tmpfs " + config.UsualKeyCacheDir +
	", so that a gateway can restart during an outage"

func initCommand() *cobra.Command {
	o := starter.Options{Schema: deploy.ConfigSchema()}
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a commented config, and make a local or escrow key",
		Long: "Write a commented config, and make a local or escrow key. " +
			"No file is ever overwritten, and no service is called.\n\n" +
			"Key flags may repeat; their order is the order of preference. " +
			"After a key, add any setting of the config\n" +
			"file as ,NAME=VALUE. Use a dot for a nested one, and repeat one that is a list.",
		Example: `  kms-gatewayctl init --key KEY_ARN --new-escrow-key escrow.key
  kms-gatewayctl init --key alias/k8s,region=us-east-1,encryptionContext.cluster=shop \
    --vault-key k8s,address=https://vault.example:8200,tokenFile=/etc/kms/token
  kms-gatewayctl init --new-local-key local.key --listen /tmp/kms.sock --state-dir state --out try.yaml`,
		Args: cobra.NoArgs,
	}
	f := cmd.Flags()
	f.SortFlags = false
	for _, kind := range starter.Kinds() {
		f.Func(kind.Flag, kind.Usage, func(value string) error {
			o.Keys = append(o.Keys, starter.Key{Kind: kind, Value: value})
			return nil
		})
	}
	f.StringVar(&o.Listen, "listen", defaultSocket, "the gateway's socket, or @name for an abstract one")
	f.StringVar(&o.HealthAddress, "health-port", "127.0.0.1:8083", "address for the health paths and /metrics")
	f.StringVar(&o.StateDir, "state-dir", config.DefaultStateDir,
		"where the gateway remembers which keys are in use; empty for nowhere")
	f.BoolVar(&o.KeyCache, "key-cache", false, keyCacheUsage)
	f.StringVar(&o.Out, "out", "config.yaml", "the config file to create")
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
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
