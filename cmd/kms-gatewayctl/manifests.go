package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/check/doctor"
	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

func manifestsCommand() *cobra.Command {
	var o plan.Options
	var dir string
	targets := strings.Join(install.Targets(), ", ")
	cmd := &cobra.Command{
		Use:   "manifests TARGET [--key KEY | --config FILE]",
		Short: "Generate the files that install the gateway",
		Long: "Generate the files that install the gateway. No cluster is touched.\n\nTargets: " + targets +
			".\n\nAll but rewrap-job and agent need --key or --config. On a control-plane node, kubeadm, static-pod " +
			"and systemd\nfind what the cluster encrypts today. Otherwise an install needs --encryption-config.",
		Example: `  kms-gatewayctl manifests kubeadm --key KEY_ARN --image IMAGE --encryption-config none --out kms
  kms-gatewayctl manifests systemd --config config.yaml --encryption-config present.yaml --out kms
  kms-gatewayctl manifests iam --key KEY_ARN --role-arn ROLE_ARN
  kms-gatewayctl manifests rewrap-job --image IMAGE --namespace shop | kubectl apply -f -
  kms-gatewayctl manifests agent --image IMAGE --rewrap --encryption-config present.yaml --out agent`,
		ValidArgs: install.Targets(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one target: " + targets)
			}
			findPresent(cmd, args[0], &o)
			out, err := install.Generate(args[0], o)
			if err != nil {
				return err
			}
			if err := doctor.Review(out); err != nil {
				return err
			}
			err = emit(cmd, dir, out)
			if errors.Is(err, install.ErrHoldsKeys) || errors.Is(err, install.ErrInTheWay) {
				return err
			}
			return failed(err)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&o.Key, "key", "", "AWS KMS key: an id, ARN or alias")
	f.StringVar(&o.Format, "format", "",
		"format of --key: envelope or direct (default: envelope, but direct in place of another plugin)")
	f.Func("encryption-context", "encryption context of --key, as `k=v,k=v`", func(value string) (err error) {
		// The daemon pairs repeats with keys by position, so merging them would give another context.
		if f.Changed("encryption-context") {
			return errors.New("give it once, with all of the key's pairs, as in a=b,c=d")
		}
		o.EncryptionContext, err = config.ParseContext(value)
		return err
	})
	f.StringVar(&o.ConfigFile, "config", "", "gateway config file, in place of --key")
	f.BoolVar(&o.KeyCache, "key-cache", false, keyCacheUsage)
	f.StringVar(&o.Image, "image", "", "the gateway's container image")
	f.StringVar(&dir, "out", "", "directory to write the files to (default: print them)")
	f.StringVar(&o.EncryptionConfigFile, "encryption-config", "",
		"the cluster's present EncryptionConfiguration, all of which is kept, or none (default: this node's)")
	f.StringSliceVar(&o.Encrypt, "encrypt", nil,
		"for a cluster that encrypts nothing yet: resources to encrypt beside secrets, or '*.*' for all")
	f.StringVar(&o.KMSVersion, "kms-version", "v2", "KMS API that writes: v2, or v1 for old clusters")
	f.StringVar(&o.OTLPEndpoint, "otlp-endpoint", "", "URL that receives traces and metrics by OTLP")
	f.StringVar(&o.MetricsAddress, "metrics-address", "",
		"HOST:PORT for health and /metrics; :8083 lets Prometheus scrape it (default 127.0.0.1:8083)")
	f.StringVar(&o.ClusterFile, "cluster", "",
		"kops, kubeadm, talos: the present spec, to merge into; cluster-api, kamaji: the control plane's object")
	f.StringArrayVar(&o.RoleARNs, "role-arn", nil,
		"kops, sidecar, iam: IAM role that the gateway runs as; repeat for several")
	f.StringVar(&o.KubernetesVersion, "kubernetes-version", "", "kubeadm: the cluster's version, such as v1.34.3")
	f.StringVar(&o.Namespace, "namespace", "",
		"sidecar: namespace of the hosted control plane; rewrap-job: the only namespace to rewrap; "+
			"agent: its own (default kms-gateway)")
	f.StringVar(&o.ServiceAccount, "service-account", "", "sidecar: name of its ServiceAccount (default kms-gateway)")
	f.StringVar(&o.OIDCProvider, "oidc-provider", "",
		"sidecar: ARN of the management cluster's IAM OIDC provider, for IRSA")
	f.StringArrayVar(&o.PolicyARNs, "policy-arn", nil,
		"sidecar: managed policy for kOps to attach instead of an inline one; repeat for several")
	f.StringVar(&o.Kube2IAMRole, "kube2iam-role", "", "sidecar: role for kube2iam to provide, instead of IRSA")
	f.BoolVar(&o.Agent, "agent", false, "sidecar, kamaji: add the agent to the API server's pod")
	f.StringVar(&o.KubeconfigSecret, "kubeconfig-secret", "",
		"with --agent: the `SECRET/KEY` that holds a kubeconfig of the hosted cluster (default: Kamaji's)")
	f.StringVar(&o.EncryptionVolume, "encryption-volume", "",
		"sidecar, with --agent: the pod's `VOLUME/FILE` that holds the EncryptionConfiguration")
	f.StringSliceVar(&o.Resources, "resource", nil,
		"rewrap-job, agent: resource or wildcard to rewrap; repeat for several "+
			"(default: those of --encryption-config, or secrets)")
	f.StringVar(&o.ReportsNamespace, "reports-namespace", "",
		"rewrap-job: the namespace of the agents' reports (default kms-gateway)")
	f.BoolVar(&o.Force, "force", false, "rewrap-job: also write objects that are under the current key")
	f.StringVar(&o.Server, "server", "",
		"rewrap-job, agent: the API server's URL, put in a kubeconfig so that KUBERNETES_SERVICE_HOST is not needed")
	f.StringVar(&o.Socket, "socket", "",
		"agent: the gateway's socket (default: that of --config or --encryption-config, or the usual one)")
	f.StringVar(&o.NodeServer, "node-server", "",
		"agent: the URL of each node's own API server (default https://127.0.0.1:6443)")
	f.StringVar(&o.NodeEncryptionConfig, "node-encryption-config", "",
		"agent, kubeadm: the EncryptionConfiguration's path on each node (default: --encryption-config if that is "+
			"under /etc, /srv or /var/lib, or else /etc/kubernetes/encryption/config.yaml)")
	f.BoolVar(&o.Rewrap, "rewrap", false, `agent, or with --agent: add the rewrapper, which runs "rewrap --watch"`)
	f.StringVar(&o.Settle, "settle", "", "agent: how long the cluster must be converged before a rewrap (default 3m)")
	f.IntVar(&o.APIServers, "api-servers", 0,
		"rewrap-job, agent: the number of API servers, where they hold no identity Leases")
	return cmd
}

// emit prints the files, or writes them to dir. Notes go to standard error.
func emit(cmd *cobra.Command, dir string, out plan.Output) error {
	if dir == "" {
		if err := install.Print(cmd.OutOrStdout(), out); err != nil {
			return err
		}
	} else {
		if err := install.Write(dir, out); err != nil {
			return err
		}
		for _, f := range out.Files {
			fmt.Fprintf(cmd.OutOrStdout(), "%s: %s\n", filepath.Join(dir, f.Name), f.Purpose)
		}
	}
	for _, note := range out.Notes {
		fmt.Fprintln(cmd.ErrOrStderr(), "Note:", note)
	}
	return nil
}
