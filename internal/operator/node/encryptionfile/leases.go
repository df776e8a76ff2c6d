package encryptionfile

import (
	"slices"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
)

// Leases is the resource that holds the agents' reports.
const Leases = "leases.coordination.k8s.io"

// EncryptsLeases returns the index of the entry that writes Leases, if it encrypts them.
// The API server refuses a file in which a wildcard comes before a name that it covers.
func EncryptsLeases(c *apiv1.EncryptionConfiguration) (entry int, encrypts bool) {
	entry = slices.IndexFunc(c.Resources, func(r apiv1.ResourceConfiguration) bool {
		return slices.ContainsFunc(r.Resources, func(name string) bool {
			return name == Leases || name == "*.coordination.k8s.io" || name == "*.*"
		})
	})
	return entry, entry >= 0 && c.Resources[entry].Providers[0].Identity == nil
}
