package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/check/doctor"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

func doctorCommand() *cobra.Command {
	var o doctor.Options
	// The daemon has a --key of its own.
	from := sourceFlags{namePrefix: "etcd-"}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check a node's keys and its API server's files before a roll",
		Long: "Check a node's keys and its API server's files before a roll. Nothing is changed.\n\n" +
			"With no flag it checks what runs on this control-plane node, and the data in its etcd.\n" +
			"For other files, give --config, or the daemon's own flags, " +
			"and run it on the node with the gateway's user and environment.\n" +
			"With neither, only the other files are checked, which works anywhere.\n" +
			"Give --snapshot or --endpoints as well, to learn whether these files read the stored data.\n\n" +
			"The exit status is 1 if a check fails, and 78 if a file cannot be loaded.",
		Example: `  kms-gatewayctl doctor
  kms-gatewayctl doctor --config /etc/kms-gateway/config.yaml
  kms-gatewayctl doctor --snapshot now.db --config config.yaml --encryption-config encryption.yaml
  kms-gatewayctl doctor --key KEY_ARN --health-port :8083
  kms-gatewayctl doctor --config /etc/kms-gateway/config.yaml \
    --encryption-config /etc/kubernetes/encryption/config.yaml \
    --apiserver-manifest /etc/kubernetes/manifests/kube-apiserver.yaml
  kms-gatewayctl doctor --cluster cluster.yaml --encryption-config encryptionconfig.yaml`,
		Args: cobra.NoArgs,
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&o.EncryptionConfig, "encryption-config", "", "the API server's EncryptionConfiguration")
	f.BoolVar(&o.ReadFirst, "read-first", false,
		"that file is the first step of a roll, in which the kms provider only reads")
	f.StringVar(&o.APIServerManifest, "apiserver-manifest", "", "the API server's pod or workload")
	f.StringVar(&o.GatewayManifest, "gateway-manifest", "",
		"the gateway's pod, unless it is a sidecar or runs on the host")
	f.StringVar(&o.Cluster, "cluster", "", "a kOps spec")
	f.DurationVar(&o.Timeout, "timeout", 10*time.Second, "limit on each call to a backend")
	from.add(cmd)
	prefix := f.String("etcd-prefix", "", foundPrefixUsage)
	output := outputFlag(cmd)
	o.Flags = config.AddFlags(f)
	// The daemon's other flags, so that its command line can be pasted.
	f.Bool("debug", false, "")
	f.Bool("access-log", false, "")
	f.String("termination-log", "", "")
	for _, name := range []string{"debug", "access-log", "termination-log"} {
		f.Lookup(name).Hidden = true
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var running []verdict.Finding
		if !o.Flags.Given() && !from.given() &&
			!given(cmd, "encryption-config", "apiserver-manifest", "gateway-manifest", "cluster") {
			var err error
			running, err = lookForDoctor(cmd, &from)
			if err != nil {
				return err
			}
		}
		if from.given() && !o.Flags.Given() && o.EncryptionConfig == "" {
			return errors.New("give the files that are to read the data: --config or the daemon's flags, " +
				"and --encryption-config")
		}
		var finish func()
		o.Progress, finish = progress(cmd, "backends")
		findings, err := doctor.Run(cmd.Context(), o)
		finish()
		if err != nil {
			return err
		}
		data, err := checkStoredData(cmd, o, &from, stored.Prefix(*prefix))
		if err != nil {
			return err
		}
		findings = slices.Concat(running, findings, data)
		if *output == formatTable {
			fmt.Fprintf(cmd.OutOrStdout(), "%s\n\n", headline(findings))
		}
		return showFindings(cmd, output, findings)
	}
	return cmd
}

// lookForDoctor fills in the flags from the node, and checks what only running programs show.
func lookForDoctor(cmd *cobra.Command, from *sourceFlags) (findings []verdict.Finding, err error) {
	l, err := lookAtNode(cmd, "--config or the daemon's flags, --encryption-config, --apiserver-manifest or --cluster")
	if err != nil {
		return nil, fmt.Errorf("there is nothing to check: %w", err)
	}
	if l.file == nil {
		return nil, failed(errors.New(`the API server encrypts nothing; see "kms-gatewayctl manifests --help"`))
	}
	l.fillEtcd(from)
	l.fill("encryption-config", l.server.EncryptionConfig)
	gatewayArgs, err := l.fillGateway()
	if err != nil {
		return nil, err
	}
	inForce := verdict.Finding{Check: "in-force", Result: verdict.OK, Detail: "the node runs these files"}
	if v := l.inForce(); v.Err() != nil {
		inForce.Result = verdict.Fail
		inForce.Detail, inForce.Cure, _ = strings.Cut(v.Reasons()[0], "; ")
	}
	findings = append(findings, inForce)
	for _, g := range l.gateways {
		f := verdict.Finding{Check: "gateway", Subject: g.Endpoint, Result: verdict.OK, Detail: g.Status.GetPhase()}
		if faults := g.Status.Faults(); len(faults) > 0 {
			f.Result, f.Detail, f.Cure = verdict.Fail, strings.Join(faults, "; "), `run "kms-gatewayctl status"`
		}
		findings = append(findings, f)
	}
	return findings, cmd.Flags().Parse(config.Normalize(cmd.Flags(), gatewayArgs))
}

// headline is the verdict on all findings.
func headline(findings []verdict.Finding) string {
	count := map[verdict.Result]int{}
	for _, f := range findings {
		count[f.Result]++
	}
	answer := "Passed"
	if verdict.Failed(findings) {
		answer = "Failed"
	}
	return fmt.Sprintf("%s: %d fail, %d warn, %d ok",
		answer, count[verdict.Fail], count[verdict.Warn], count[verdict.OK])
}

// doctorSample bounds the calls for KMS v1 data, of which each object has a wrapped key of its own.
const doctorSample = 20

func checkStoredData(
	cmd *cobra.Command, o doctor.Options, from *sourceFlags, prefix stored.Prefix,
) ([]verdict.Finding, error) {
	if !from.given() {
		return []verdict.Finding{audit.NoData()}, nil
	}
	var keyrings []gateway.Keyring
	if o.Flags.Given() {
		loaded, err := o.Flags.Load()
		if err != nil {
			return nil, err
		}
		keyrings = loaded.Keyrings
	}
	keys, err := unlock.Served(keyrings, o.EncryptionConfig)
	if err != nil {
		return nil, err
	}
	defer keys.Close()
	report, err := runAudit(cmd, audit.Options{Prefix: prefix, Keys: keys, Sample: doctorSample}, from)
	if err != nil {
		return nil, err
	}
	return report.Findings(), nil
}
