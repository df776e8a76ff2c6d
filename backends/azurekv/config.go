// Package azurekv wraps with an RSA key of Azure Key Vault or Managed HSM, and
// also reads what Azure/kubernetes-kms stored.
package azurekv

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
)

// Config selects an RSA key and one way to log in: exactly one of
// ManagedIdentity, WorkloadIdentity, ClientSecret and Certificate.
type Config struct {
	// Key is the key's URL, without a version.
	Key string `yaml:"key"`
	// Endpoint is where to connect instead of the host in Key, such as a
	// private endpoint's address. The certificate must still be that host's.
	Endpoint string `yaml:"endpoint"`
	// AuthorityHost is Microsoft Entra's URL; by default that of Key's cloud.
	AuthorityHost string `yaml:"authorityHost"`
	// CAFile holds PEM certificates that replace the system's roots.
	CAFile string `yaml:"caFile"`

	// LegacyVersions are the key versions under which Azure/kubernetes-kms
	// wrote through KMS v2.
	LegacyVersions []string `yaml:"legacyVersions"`
	// LegacyV1Version is the one under which it wrote through KMS v1. That data
	// is read with RSA1_5, so the backend then neither writes nor opens slots.
	LegacyV1Version string `yaml:"legacyV1Version"`

	ManagedIdentity  *ManagedIdentity  `yaml:"managedIdentity"`
	WorkloadIdentity *WorkloadIdentity `yaml:"workloadIdentity"`
	ClientSecret     *ClientSecret     `yaml:"clientSecret"`
	Certificate      *Certificate      `yaml:"certificate"`
}

// ManagedIdentity logs in as the machine.
type ManagedIdentity struct {
	// ClientID selects a user-assigned identity.
	ClientID string `yaml:"clientId"`
	// Endpoint replaces the scheme and host of the metadata service.
	Endpoint string `yaml:"endpoint"`
}

// WorkloadIdentity logs in with a federated token. The defaults are
// AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_FEDERATED_TOKEN_FILE.
type WorkloadIdentity struct {
	TenantID  string `yaml:"tenantId"`
	ClientID  string `yaml:"clientId"`
	TokenFile string `yaml:"tokenFile"`
}

// ClientSecret logs in with an application's secret.
type ClientSecret struct {
	TenantID   string `yaml:"tenantId"`
	ClientID   string `yaml:"clientId"`
	SecretFile string `yaml:"secretFile"`
}

// Certificate logs in with an application's PEM certificate and RSA key.
type Certificate struct {
	TenantID string `yaml:"tenantId"`
	ClientID string `yaml:"clientId"`
	CertFile string `yaml:"certFile"`
	// KeyFile is CertFile by default.
	KeyFile string `yaml:"keyFile"`
}

// checked returns a copy that shares nothing with c and has its defaults filled in.
func (c Config) checked(key keyRef) (Config, error) {
	c.AuthorityHost = cmp.Or(c.AuthorityHost, key.authorityHost())
	problems := []error{
		checkOrigin("endpoint", c.Endpoint, "https"), checkOrigin("authorityHost", c.AuthorityHost, "https"),
	}
	if c.AuthorityHost == "" && c.ManagedIdentity == nil {
		problems = append(problems, fmt.Errorf("%s is in no Azure cloud that is known here; "+
			"check key, or set authorityHost", key.host))
	}
	c.LegacyVersions = slices.Clone(c.LegacyVersions)
	for i := range c.LegacyVersions {
		problems = append(problems, cleanVersion("legacyVersions", &c.LegacyVersions[i]))
	}
	if c.LegacyV1Version != "" {
		problems = append(problems, cleanVersion("legacyV1Version", &c.LegacyV1Version))
	}

	var logins []string
	if m := c.ManagedIdentity; m != nil {
		c.ManagedIdentity, logins = new(*m), append(logins, "managedIdentity")
		problems = append(problems, checkOrigin("managedIdentity.endpoint", m.Endpoint, "http", "https"),
			checkID("managedIdentity.clientId", m.ClientID))
	}
	if w := c.WorkloadIdentity; w != nil {
		c.WorkloadIdentity, logins = new(*w), append(logins, "workloadIdentity")
		problems = append(problems, checkID("workloadIdentity.tenantId", w.TenantID),
			checkID("workloadIdentity.clientId", w.ClientID))
	}
	if s := c.ClientSecret; s != nil {
		c.ClientSecret, logins = new(*s), append(logins, "clientSecret")
		problems = append(problems,
			checkApplication("clientSecret", s.TenantID, s.ClientID, "secretFile", s.SecretFile))
	}
	if p := c.Certificate; p != nil {
		c.Certificate, logins = new(*p), append(logins, "certificate")
		c.Certificate.KeyFile = cmp.Or(p.KeyFile, p.CertFile)
		problems = append(problems, checkApplication("certificate", p.TenantID, p.ClientID, "certFile", p.CertFile))
	}
	if len(logins) != 1 {
		problems = append(problems, fmt.Errorf("give exactly one of managedIdentity (which may be {}), "+
			"workloadIdentity, clientSecret and certificate; found %s",
			cmp.Or(strings.Join(logins, " and "), "none")))
	}
	return c, cmp.Or(problems...)
}

func checkApplication(login, tenantID, clientID, fileSetting, file string) error {
	if tenantID == "" || clientID == "" || file == "" {
		return errors.New(login + " needs tenantId, clientId and " + fileSetting)
	}
	return cmp.Or(checkID(login+".tenantId", tenantID), checkID(login+".clientId", clientID))
}

// checkID does not quote the value, which may be a secret in the wrong place.
func checkID(setting, id string) error {
	if id != "" && !isHost(id) {
		return errors.New(setting + " must be a GUID, or for a tenant its domain name")
	}
	return nil
}

func checkOrigin(setting, text string, schemes ...string) error {
	u, err := url.Parse(text)
	isOrigin := err == nil && u.Hostname() != "" && slices.Contains(schemes, u.Scheme) &&
		strings.TrimSuffix(text, "/") == u.Scheme+"://"+u.Host
	if text == "" || isOrigin {
		return nil
	}
	return fmt.Errorf("%s must be %s://HOST or %[2]s://HOST:PORT, with no user name, path or query",
		setting, schemes[0])
}

func cleanVersion(setting string, version *string) error {
	*version = strings.ToLower(*version)
	if !isVersion(*version) {
		return fmt.Errorf("%s: %.80q is not a key version; give the 32 hex digits of the plugin's --key-version",
			setting, *version)
	}
	return nil
}

// Legacy must be true just if versions are named, since that data does not say which one wrote it.
func (c Config) Legacy(written *bool) (bool, error) {
	legacy := written != nil && *written
	if legacy != (len(c.LegacyVersions) > 0 || c.LegacyV1Version != "") {
		return false, errors.New("for Azure, legacy: true goes with legacyVersions or legacyV1Version; " +
			"set both, or neither")
	}
	return legacy, nil
}
