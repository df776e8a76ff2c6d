package plan

import (
	"errors"
	"fmt"
	"slices"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile/startup"
)

var errLeasesUnderKMS = errors.New("a wildcard puts Leases under a kms provider, and an earlier identity rule " +
	"could not read those that are stored, since the API server may refuse that provider's name in a second entry. " +
	"Replace the wildcard with the names of all that it covers, " + encryptionfile.Leases + " among them, " +
	`and run this again; or see "The Lease rule" in docs/install/agent.md. ` +
	"To go on with encrypted reports, leave out --encryption-config")

// ReadEncryption reads a file that the API server accepts. With no name, it returns one with no entries.
func ReadEncryption(name string) (*apiv1.EncryptionConfiguration, error) {
	return readEncryption(name, Layout{})
}

// LeaseSteps returns the two EncryptionConfigurations that take Leases out of encryption,
// or none if they are in the clear. Each step reads all that the one before and after it write.
func LeaseSteps(present *apiv1.EncryptionConfiguration) (Output, error) {
	at, encrypts := encryptionfile.EncryptsLeases(present)
	if !encrypts {
		return Output{}, nil
	}
	entry := present.Resources[at]
	identity := []apiv1.ProviderConfiguration{{Identity: &apiv1.IdentityConfiguration{}}}
	var read, write *apiv1.EncryptionConfiguration
	switch {
	case slices.Contains(entry.Resources, encryptionfile.Leases):
		// The API server joins the providers of all entries that name a resource.
		read, write = withLeaseRule(present, at+1, identity), withLeaseRule(present, at, identity)
	case slices.ContainsFunc(entry.Providers, func(p apiv1.ProviderConfiguration) bool { return p.KMS != nil }):
		return Output{}, errLeasesUnderKMS
	default:
		// A wildcard's providers are not joined, so the rule needs copies.
		keys := slices.DeleteFunc(slices.Clone(entry.Providers), func(p apiv1.ProviderConfiguration) bool {
			return p.Identity != nil
		})
		read = withLeaseRule(present, at, slices.Concat(keys, identity))
		write = withLeaseRule(present, at, slices.Concat(identity, keys))
	}
	first, err1 := leaseStep("encryption-config-1-read.yaml", "step 1: API servers learn to read plain Leases", read)
	second, err2 := leaseStep("encryption-config-2-write.yaml", "step 2: API servers write plain Leases", write)
	return Output{Files: []File{first, second}, Notes: []string{
		"The cluster encrypts Leases, which hold the reports. Put step 1 on every API server before step 2 goes " +
			"on any. Only the files named agent-* are for kubectl.",
	}}, errors.Join(err1, err2)
}

func withLeaseRule(
	c *apiv1.EncryptionConfiguration, at int, providers []apiv1.ProviderConfiguration,
) *apiv1.EncryptionConfiguration {
	c = c.DeepCopy()
	rule := apiv1.ResourceConfiguration{Resources: []string{encryptionfile.Leases}, Providers: providers}
	c.Resources = slices.Insert(c.Resources, at, rule)
	return c
}

// leaseStep makes a file that the API server's own loader accepts.
func leaseStep(name, purpose string, c *apiv1.EncryptionConfiguration) (File, error) {
	step, err := YAMLFile(name, purpose, c)
	if err != nil {
		return step, err
	}
	step.Secret = slices.ContainsFunc(c.Resources, holdsKeys)
	refusals, err := startup.Refusals(step.Data, false)
	if len(refusals) > 0 {
		return step, fmt.Errorf("kube-apiserver would not start with a rule for Leases: %s", refusals[0])
	}
	return step, err
}
