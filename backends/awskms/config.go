package awskms

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/kmsgateway/kms-gateway/backends/internal/digest"
	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// Config selects a key and the identity that uses it. Only Key is required.
type Config struct {
	// Key is a key id, key ARN, alias name or alias ARN.
	Key string `yaml:"key"`
	// Region defaults to that of the key's ARN, then to the SDK's chain, then
	// to the metadata service.
	Region string `yaml:"region"`
	// Endpoint replaces the SDK's KMS endpoint.
	Endpoint          string            `yaml:"endpoint"`
	EncryptionContext map[string]string `yaml:"encryptionContext"`
	// ReplicaRegions lists further regions of a multi-Region key.
	ReplicaRegions []string `yaml:"replicaRegions"`
	// ReplicaEndpoints maps a replica region to its KMS endpoint. By default a
	// replica shares Endpoint, unless that names the home region.
	ReplicaEndpoints map[string]string `yaml:"replicaEndpoints"`
	// AssumeRole is the ARN of a role to assume with the ambient credentials.
	AssumeRole string `yaml:"assumeRole"`
	// AllowedRoles lists, by name, ARN or pattern, the roles that may be used.
	AllowedRoles []string `yaml:"allowedRoles"`
	// SourceARN is sent to KMS for confused-deputy conditions.
	SourceARN string `yaml:"sourceArn"`
}

func (c *Config) check(key keyRef) error {
	if c.Region != "" && !isRegion(c.Region) {
		return fmt.Errorf("region %q is not a region name such as us-east-1", c.Region)
	}
	if err := checkEndpoint(c.Endpoint); err != nil {
		return err
	}
	if c.AssumeRole != "" {
		if a, err := arn.Parse(c.AssumeRole); err != nil || !strings.HasPrefix(a.Resource, "role/") {
			return fmt.Errorf("the role to assume, %q, must be an ARN such as arn:aws:iam::111122223333:role/NAME",
				c.AssumeRole)
		}
	}
	if c.SourceARN != "" {
		if _, err := arn.Parse(c.SourceARN); err != nil || !transport.IsWord(c.SourceARN) {
			return fmt.Errorf("the source ARN, %q, must be an ARN such as "+
				"arn:aws:eks:us-east-1:111122223333:cluster/NAME", c.SourceARN)
		}
	}
	return c.checkReplicas(key)
}

func (c *Config) checkReplicas(key keyRef) error {
	if len(c.ReplicaRegions) > 0 && !key.multiRegion() {
		return errors.New("replicaRegions needs a multi-Region key named by its mrk- id or key ARN; " +
			"an alias may point at another key in each region")
	}
	seen := []string{c.homeRegion(key)}
	for _, region := range c.ReplicaRegions {
		if !isRegion(region) {
			return fmt.Errorf("replica region %q is not a region name such as us-west-2", region)
		}
		if slices.Contains(seen, region) {
			return fmt.Errorf("region %s is listed twice; replicaRegions names each further region once", region)
		}
		seen = append(seen, region)
	}
	for region, endpoint := range c.ReplicaEndpoints {
		if !slices.Contains(c.ReplicaRegions, region) {
			return fmt.Errorf("replicaEndpoints names %q; add it to replicaRegions", region)
		}
		if err := checkEndpoint(endpoint); err != nil {
			return err
		}
	}
	return nil
}

// homeRegion is empty if the region is left to the SDK's chain.
func (c *Config) homeRegion(key keyRef) string { return cmp.Or(c.Region, key.region) }

func (c *Config) contextHash() string {
	if len(c.EncryptionContext) == 0 {
		return ""
	}
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(c.EncryptionContext)) {
		parts = append(parts, name, c.EncryptionContext[name])
	}
	return digest.Short(parts...)
}

func checkEndpoint(endpoint string) error {
	if endpoint == "" {
		return nil
	}
	u, err := url.Parse(endpoint)
	if err != nil || u.Host == "" || u.User != nil || (u.Scheme != "https" && u.Scheme != "http") {
		return errors.New("a KMS endpoint must be a URL with no user name, such as https://kms.us-east-1.amazonaws.com")
	}
	return nil
}

func isRegion(s string) bool {
	return s != "" && strings.Trim(s, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

// Legacy is true unless the file says otherwise, since the direct format is AWS's.
func (Config) Legacy(written *bool) (bool, error) { return written == nil || *written, nil }
