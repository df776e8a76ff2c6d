// Package install generates the files that install the gateway. It touches no
// cluster and calls no cloud.
package install

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/kops"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/targets"
)

// These targets install no gateway.
const (
	rewrapJob = "rewrap-job"
	agent     = "agent"
)

type target struct {
	name     string
	generate func(plan.Options) (plan.Output, error)
}

func all() []target {
	return []target{
		{"kops", kops.Generate},
		{"kubeadm", targets.Kubeadm},
		{"cluster-api", targets.ClusterAPI},
		{"talos", targets.Talos},
		{"static-pod", targets.StaticPod},
		{"systemd", targets.Systemd},
		{"sidecar", targets.Sidecar},
		{"kamaji", targets.Kamaji},
		{"iam", targets.IAM},
		{rewrapJob, targets.RewrapJob},
		{agent, targets.Agent},
	}
}

// Targets lists the names that Generate takes.
func Targets() (names []string) {
	for _, t := range all() {
		names = append(names, t.name)
	}
	return names
}

// describesGateway reports whether o has a flag that matters only where a gateway is installed.
func describesGateway(o plan.Options) bool {
	given := cmp.Or(o.Key, o.Format, strings.Join(o.Encrypt, ""), o.OTLPEndpoint, o.MetricsAddress,
		o.OIDCProvider, o.ServiceAccount)
	return given != "" || len(o.EncryptionContext) > 0 || (o.KMSVersion != "" && o.KMSVersion != "v2")
}

// Generate returns a target's files. Every error is a fault in the input.
func Generate(name string, o plan.Options) (plan.Output, error) {
	i := slices.Index(Targets(), name)
	if i < 0 {
		return plan.Output{}, fmt.Errorf("there is no target %q; choose from %s", name, strings.Join(Targets(), ", "))
	}
	if name == rewrapJob && (describesGateway(o) || o.ConfigFile != "") {
		return plan.Output{}, errors.New("the rewrap-job target takes only --image, --namespace, --resource, " +
			"--encryption-config, --reports-namespace, --api-servers, --server and --force; remove the other flags")
	}
	if name == agent && describesGateway(o) {
		return plan.Output{}, errors.New("the agent target installs no gateway; remove --key, --encryption-context, " +
			"--format, --encrypt, --kms-version, --otlp-endpoint, " +
			"--metrics-address, --oidc-provider and --service-account")
	}
	if name != "sidecar" && name != "kamaji" && (o.OIDCProvider != "" || o.ServiceAccount != "") {
		return plan.Output{}, errors.New("IRSA works only with the sidecar and kamaji targets: " +
			"a static pod or a host unit cannot have a ServiceAccount, " +
			"and its token would come from the API server that waits for the gateway. " +
			"Use the instance profile, with assumeRole for a role of its own")
	}
	for _, flag := range []struct {
		name    string
		given   bool
		targets string
	}{
		{"key-cache", o.KeyCache, "kops kubeadm cluster-api talos static-pod systemd sidecar kamaji"},
		{"cluster", o.ClusterFile != "", "kops kubeadm cluster-api talos kamaji"},
		{"role-arn", len(o.RoleARNs) > 0, "kops sidecar kamaji iam"},
		{"kubernetes-version", o.KubernetesVersion != "", "kubeadm"},
		{"namespace", o.Namespace != "", "sidecar kamaji rewrap-job agent"},
		{"policy-arn", len(o.PolicyARNs) > 0, "sidecar kamaji"},
		{"kube2iam-role", o.Kube2IAMRole != "", "sidecar kamaji"},
		{"agent", o.Agent, "sidecar kamaji"},
		{"kubeconfig-secret", o.KubeconfigSecret != "", "sidecar kamaji"},
		{"encryption-volume", o.EncryptionVolume != "", "sidecar"},
		{"resource", len(o.Resources) > 0, "rewrap-job agent"},
		{"force", o.Force, "rewrap-job"},
		{"server", o.Server != "", "rewrap-job agent"},
		{"socket", o.Socket != "", "sidecar kamaji agent"},
		{"node-server", o.NodeServer != "", "sidecar agent"},
		{"node-encryption-config", o.NodeEncryptionConfig != "", "kubeadm agent"},
		{"reports-namespace", o.ReportsNamespace != "", "rewrap-job"},
		{"rewrap", o.Rewrap, "sidecar kamaji agent"},
		{"settle", o.Settle != "", "sidecar kamaji agent"},
		{"api-servers", o.APIServers != 0, "rewrap-job agent"},
	} {
		if flag.given && !slices.Contains(strings.Fields(flag.targets), name) {
			return plan.Output{}, fmt.Errorf("--%s does not apply to the %s target; remove it", flag.name, name)
		}
	}
	out, err := all()[i].generate(o)
	out.Set = gatewaySet
	if slices.Contains([]string{"iam", rewrapJob, agent}, name) {
		out.Set = name
	}
	return out, err
}
