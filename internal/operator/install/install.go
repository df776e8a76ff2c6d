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

const hostedFlags = "key-cache role-arn namespace policy-arn kube2iam-role " +
	"agent kubeconfig-secret socket rewrap settle "

type target struct {
	name     string
	generate func(plan.Options) (plan.Output, error)
	// takes lists those of the target-specific flags that it reads.
	takes string
}

func all() []target {
	return []target{
		{"kops", kops.Generate, "key-cache cluster role-arn"},
		{"kubeadm", targets.Kubeadm, "key-cache cluster kubernetes-version node-encryption-config"},
		{"cluster-api", targets.ClusterAPI, "key-cache cluster"},
		{"talos", targets.Talos, "key-cache cluster"},
		{"static-pod", targets.StaticPod, "key-cache"},
		{"systemd", targets.Systemd, "key-cache"},
		{"sidecar", targets.Sidecar, hostedFlags + "encryption-volume node-server"},
		{"kamaji", targets.Kamaji, hostedFlags + "cluster"},
		{"iam", targets.IAM, "role-arn"},
		{rewrapJob, targets.RewrapJob, "namespace resource force server reports-namespace api-servers"},
		{agent, targets.Agent, "namespace resource server socket node-server node-encryption-config " +
			"rewrap settle api-servers"},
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
	t := all()[i]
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
		name  string
		given bool
	}{
		{"key-cache", o.KeyCache},
		{"cluster", o.ClusterFile != ""},
		{"role-arn", len(o.RoleARNs) > 0},
		{"kubernetes-version", o.KubernetesVersion != ""},
		{"namespace", o.Namespace != ""},
		{"policy-arn", len(o.PolicyARNs) > 0},
		{"kube2iam-role", o.Kube2IAMRole != ""},
		{"agent", o.Agent},
		{"kubeconfig-secret", o.KubeconfigSecret != ""},
		{"encryption-volume", o.EncryptionVolume != ""},
		{"resource", len(o.Resources) > 0},
		{"force", o.Force},
		{"server", o.Server != ""},
		{"socket", o.Socket != ""},
		{"node-server", o.NodeServer != ""},
		{"node-encryption-config", o.NodeEncryptionConfig != ""},
		{"reports-namespace", o.ReportsNamespace != ""},
		{"rewrap", o.Rewrap},
		{"settle", o.Settle != ""},
		{"api-servers", o.APIServers != 0},
	} {
		if flag.given && !slices.Contains(strings.Fields(t.takes), flag.name) {
			return plan.Output{}, fmt.Errorf("--%s does not apply to the %s target; remove it", flag.name, name)
		}
	}
	out, err := t.generate(o)
	out.Set = gatewaySet
	if slices.Contains([]string{"iam", rewrapJob, agent}, name) {
		out.Set = name
	}
	return out, err
}
