// Package encryptionfile reads kube-apiserver's EncryptionConfiguration.
package encryptionfile

import (
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	kmsutil "k8s.io/kms/pkg/util"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// Providers returns a resource's providers, of which the first writes, or nil if no entry covers it.
// As in the API server, its own name counts first, then its group's wildcard, and then *.*.
func Providers(c *apiv1.EncryptionConfiguration, resource string) (providers []apiv1.ProviderConfiguration) {
	for _, name := range NamesCovering(resource) {
		for _, entry := range c.Resources {
			if slices.Contains(entry.Resources, name) {
				providers = append(providers, entry.Providers...)
			}
		}
		if providers != nil {
			break
		}
	}
	return providers
}

// NamesCovering lists the names under which a file may cover a resource, in order of precedence.
func NamesCovering(resource string) []string {
	name := schema.ParseGroupResource(resource)
	return []string{name.String(), name.Resource + "." + name.Group, "*." + name.Group, "*.*"}
}

// Encrypts reports whether a resource is written through a provider other than identity.
func Encrypts(c *apiv1.EncryptionConfiguration, resource string) bool {
	providers := Providers(c, resource)
	return len(providers) > 0 && providers[0].Identity == nil
}

// KMSProviders lists the KMS providers of all resources, in order.
func KMSProviders(c *apiv1.EncryptionConfiguration) (providers []*apiv1.KMSConfiguration) {
	for _, r := range c.Resources {
		for _, p := range r.Providers {
			if p.KMS != nil {
				providers = append(providers, p.KMS)
			}
		}
	}
	return providers
}

// Sockets lists the socket of each KMS provider.
func Sockets(c *apiv1.EncryptionConfiguration) (sockets []string) {
	for _, kms := range KMSProviders(c) {
		sockets = append(sockets, Socket(kms))
	}
	return sockets
}

// Socket reads an endpoint as the API server does, as a URL.
func Socket(kms *apiv1.KMSConfiguration) string {
	if address, err := kmsutil.ParseEndpoint(kms.Endpoint); err == nil {
		return SocketOf(address)
	}
	return kms.Endpoint
}

// SocketOf returns the clean path, or the @name, of a listen setting.
func SocketOf(address string) string {
	address = kmsclient.Address(address)
	if path.IsAbs(address) {
		return path.Clean(address)
	}
	return address
}

// CoversSecrets reports whether an entry applies to Secrets.
func CoversSecrets(r apiv1.ResourceConfiguration) bool {
	covering := NamesCovering("secrets")
	return slices.ContainsFunc(r.Resources, func(name string) bool { return slices.Contains(covering, name) })
}

// Name returns the one spelling of a resource or a wildcard. The core group may be written with a final dot.
func Name(written string) string {
	if written == "*." {
		return written
	}
	return strings.TrimSuffix(written, ".")
}
