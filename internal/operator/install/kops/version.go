package kops

import (
	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// allowKMSVersions makes sure that the cluster's API server will take the last step's providers.
func (s *spec) allowKMSVersions(p *plan.Plan) error {
	minor := s.minorVersion()
	if !minor.Has(kubeversion.KopsProbesLivez) {
		p.Notef("Take care: %s.", healthzProbed())
	}
	if minor == kubeversion.Unknown || len(p.Steps) == 0 {
		return nil
	}
	if err := p.CheckVersion(minor); err != nil {
		return err
	}
	if minor.Has(kubeversion.KMSv1Off) && p.Uses("v1") {
		server := ensure(s.cluster, "kubeAPIServer", yaml.MappingNode)
		gates := ensure(server, "featureGates", yaml.MappingNode)
		set(gates, "KMSv1", text("true"))
		p.Notef("The spec turns on the KMSv1 feature gate, without which the API server refuses a v1 provider.")
	}
	return nil
}

func (s *spec) minorVersion() kubeversion.Minor {
	return kubeversion.Parse(get(s.cluster, "kubernetesVersion").Value)
}

func healthzProbed() string {
	return "before Kubernetes " + kubeversion.KopsProbesLivez.String() + " kOps probes the API server at /healthz, " +
		"so a KMS outage restarts the API server"
}
