package doctor

import (
	"fmt"
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// checkOldLivez judges a probe of an API server whose /livez checks the KMS.
func (c *cluster) checkOldLivez(detail string, excluded []string) {
	checks := c.kmsChecks()
	if !slices.ContainsFunc(checks, func(name string) bool { return !slices.Contains(excluded, name) }) {
		c.ok("liveness", c.server.Name, detail)
		return
	}
	c.warn("liveness", c.server.Name,
		fmt.Sprintf("%s, which checks the KMS before Kubernetes %s, so a KMS outage restarts the API server",
			detail, kubeversion.LivezWithoutKMS),
		"probe /livez?exclude="+strings.Join(checks, "&exclude="))
}

// kmsChecks names the API server's health checks of its KMS providers.
func (c *cluster) kmsChecks() (names []string) {
	if c.encryption == nil {
		return []string{"kms-provider-0", "kms-providers"}
	}
	providers := encryptionfile.KMSProviders(c.encryption)
	isV1 := func(kms *apiv1.KMSConfiguration) bool { return kms.APIVersion != "v2" }
	if c.serverReloads() || !slices.ContainsFunc(providers, isV1) {
		return []string{"kms-providers"}
	}
	for i := range providers {
		names = append(names, fmt.Sprint("kms-provider-", i))
	}
	return names
}

// checkServerFlags looks for flags that this version does not know.
func (c *cluster) checkServerFlags() {
	exits := "kube-apiserver " + c.minor.String() + " would not start: it has no "
	if c.v1Gate != "" && !c.minor.Has(kubeversion.KMSv1Gate) {
		c.fail("api-version", "", exits+"KMSv1 feature gate", "remove the gate; KMS v1 is on without it")
	}
	const reload = "--encryption-provider-config-automatic-reload"
	isReload := func(word string) bool { return word == reload || strings.HasPrefix(word, reload+"=") }
	if slices.ContainsFunc(c.server.words(), isReload) && !c.minor.Has(kubeversion.AutomaticReload) {
		c.fail("encryption-flag", "", exits+reload, "remove the flag")
	}
}
