package doctor

import (
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/resources"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

func (c *cluster) checkEncryption() {
	const check = "encryption-config"
	c.checkStart()
	providers := encryptionfile.KMSProviders(c.encryption)
	if len(providers) == 0 {
		c.fail(check, "", "there is no kms provider, so the gateway is never asked",
			`add one; "kms-gatewayctl manifests --encryption-config" keeps the rest`)
	}
	if !slices.ContainsFunc(c.encryption.Resources, encryptionfile.CoversSecrets) {
		c.fail(check, "", "no entry covers Secrets, so they are stored in the clear",
			"add secrets to the resources of the kms provider")
	}
	for _, kms := range providers {
		// The API server starts with such an endpoint, and then dials another path than was meant.
		if !isUnix(kms) && len(c.refusals) == 0 {
			c.fail(check, kms.Name, fmt.Sprintf("the endpoint %q names no Unix socket", kms.Endpoint),
				"write unix:///PATH, with three slashes")
		}
		c.checkVersion(kms)
	}
	for name, fault := range plan.Misspelt(c.encryption) {
		c.fail("resource-name", name, fault, plan.MendName)
	}
	for _, r := range c.encryption.Resources {
		c.checkOrder(r)
	}
}

// checkStart passes on the verdict of the API server's own loader.
func (c *cluster) checkStart() {
	if len(c.refusals) == 0 {
		c.ok("encryption-config", "", "kube-apiserver's own loader accepts it")
	}
	for _, refusal := range c.refusals {
		check := "encryption-config"
		if strings.HasSuffix(refusal.Field, ".kms.apiVersion") || strings.HasSuffix(refusal.Field, ".kms.cachesize") {
			check = "api-version"
		}
		c.fail(check, "", "kube-apiserver would not start: "+refusal.String(),
			"mend that, but keep each provider and key that data is stored under, with its name")
	}
}

func isUnix(kms *apiv1.KMSConfiguration) bool {
	u, err := url.Parse(kms.Endpoint)
	return err == nil && u.Scheme == "unix" && u.Host == "" && u.Path != ""
}

func (c *cluster) checkVersion(kms *apiv1.KMSConfiguration) {
	const check = "api-version"
	gateOn, _ := strconv.ParseBool(c.v1Gate)
	allowed := gateOn || c.v1Gate == "" && !c.minor.Has(kubeversion.KMSv1Off)
	const gate = "from Kubernetes 1.29 the API server does not start with KMS v1 unless the KMSv1 feature gate is on"
	switch {
	case kms.APIVersion == "v2" && !c.minor.Has(kubeversion.KMSv2):
		c.fail(check, kms.Name, fmt.Sprintf("KMS v2 is on by default only from Kubernetes %s, and this is %s",
			kubeversion.KMSv2, c.minor), `upgrade Kubernetes, or give "kms-gatewayctl manifests" --kms-version v1`)
	case kms.APIVersion == "":
		result, detail := verdict.Fail, "apiVersion is omitted, which means v1; "+gate
		if allowed {
			result, detail = verdict.Warn, "apiVersion is omitted, which means the deprecated v1"
		}
		c.add(result, check, kms.Name, detail,
			"write apiVersion: v2 if nothing is stored under this provider; "+
				"otherwise write v1, since v2 cannot read its data, and add a v2 provider with another name")
	case kms.APIVersion == "v1" && !allowed:
		result := verdict.Fail
		if c.minor == 0 && c.server == nil {
			result = verdict.Warn // Nothing here shows the server's flags.
		}
		c.add(result, check, kms.Name, gate, "give it --feature-gates=KMSv1=true until all data has moved to v2")
	case len(c.refusals) == 0:
		c.ok(check, kms.Name, "KMS "+kms.APIVersion)
	}
}

// checkOrder looks at the first provider, which is the one that writes.
func (c *cluster) checkOrder(r apiv1.ResourceConfiguration) {
	const check = "provider-order"
	const cure = "put the kms provider first; if this is the read-first step of a roll, say so with --read-first"
	effective := slices.DeleteFunc(slices.Clone(r.Resources), func(name string) bool {
		_, wrong := resources.Misspelt(name)
		return wrong
	})
	first, names := r.Providers[0], strings.Join(effective, ",")
	reads := slices.ContainsFunc(r.Providers, func(p apiv1.ProviderConfiguration) bool { return p.KMS != nil })
	switch {
	case names == "":
	case first.KMS != nil:
		c.ok(check, names, "written through "+first.KMS.Name)
	case !reads && !encryptionfile.CoversSecrets(r): // These are kept from the KMS on purpose.
	case reads && c.readFirst:
		c.ok(check, names, "read through the KMS, and not yet written")
	case first.Identity != nil:
		c.fail(check, names, "identity is first, so they are written in the clear", cure)
	default:
		c.warn(check, names, "they are written under a key in this file, and not through the KMS", cure)
	}
}
