package plan

import (
	"fmt"
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile/startup"
)

// Uses reports whether the steps hold a provider of a KMS API, "v1" or "v2", if only for reading.
func (p *Plan) Uses(api string) bool {
	return slices.ContainsFunc(encryptionfile.KMSProviders(p.final), func(kms *apiv1.KMSConfiguration) bool {
		return kms.APIVersion == api
	})
}

// CheckVersion refuses steps that an API server of this version would not start with.
func (p *Plan) CheckVersion(minor kubeversion.Minor) error {
	isWildcard := func(name string) bool { return strings.HasPrefix(name, "*") }
	if !minor.Has(kubeversion.Wildcards) && slices.ContainsFunc(p.Encrypt, isWildcard) {
		return fmt.Errorf("wildcards need Kubernetes %s, and this cluster runs %s; name each resource in --encrypt",
			kubeversion.Wildcards, minor)
	}
	if minor.Has(kubeversion.KMSv2) || !p.Uses("v2") {
		return nil
	}
	return fmt.Errorf("KMS v2 is on by default only from Kubernetes %s, and this cluster runs %s; "+
		"give --kms-version v1, and no --encryption-config that has a v2 provider", kubeversion.KMSv2, minor)
}

// Reloadable reports whether the steps meet the stricter rules of an API server that reloads them.
func (p *Plan) Reloadable() (bool, error) {
	text, err := YAML(p.final)
	if err != nil {
		return false, err
	}
	refusals, err := startup.Refusals(text, true)
	return len(refusals) == 0, err
}
