package config

import (
	"maps"
	"net/url"
	"slices"
	"strings"
)

// Need is a sign that a backend works only while a cluster is up. If that is the cluster which
// the gateway guards, neither can start before the other.
type Need struct {
	Backend, Detail, Cure string
}

// Needs goes by the settings alone, so it cannot find every such backend.
func (f *File) Needs() (needs []Need) {
	for _, b := range f.Backends() {
		needs = append(needs, b.needs()...)
	}
	return needs
}

func (b Backend) needs() (needs []Need) {
	for _, address := range b.addresses() {
		if host := hostOf(address); strings.HasSuffix(host, ".svc") || strings.HasSuffix(host, ".cluster.local") {
			needs = append(needs, Need{
				Backend: b.Name,
				Detail:  host + " is a name of cluster DNS, which a node does not use and which needs the API server",
				Cure:    "use a service outside this cluster, by a name that the node itself resolves",
			})
		}
	}
	if b.usesServiceAccount() {
		needs = append(needs, Need{
			Backend: b.Name,
			Detail: "it seems to log in as a ServiceAccount, whose token an API server issues or checks; " +
				"after a cold start that server waits for the gateway",
			Cure: "unless the token is another cluster's, use a login that needs no Kubernetes, such as a certificate",
		})
	}
	return needs
}

func (p Provider) addresses() []string {
	switch {
	case p.AWS != nil:
		return append(slices.Sorted(maps.Values(p.AWS.ReplicaEndpoints)), p.AWS.Endpoint)
	case p.Vault != nil:
		return []string{p.Vault.Address}
	case p.GCP != nil:
		return []string{p.GCP.Endpoint}
	case p.Azure != nil && p.Azure.ManagedIdentity != nil:
		return []string{p.Azure.Endpoint, p.Azure.ManagedIdentity.Endpoint}
	case p.Azure != nil:
		return []string{p.Azure.Endpoint, p.Azure.AuthorityHost}
	}
	return nil
}

func (p Provider) usesServiceAccount() bool {
	if p.Vault != nil && p.Vault.JWT != nil {
		mount, file := strings.ToLower(p.Vault.JWT.Mount), p.Vault.JWT.TokenFile
		return strings.Contains(mount, "kubernetes") || strings.Contains(mount, "k8s") ||
			strings.Contains(file, "/serviceaccount/") || strings.Contains(file, "/run/secrets/tokens/")
	}
	return p.Azure != nil && p.Azure.WorkloadIdentity != nil
}

// hostOf takes a URL or HOST:PORT.
func hostOf(address string) string {
	if !strings.Contains(address, "//") {
		address = "//" + address
	}
	u, err := url.Parse(address)
	if err != nil {
		return ""
	}
	return strings.TrimSuffix(strings.ToLower(u.Hostname()), ".")
}
