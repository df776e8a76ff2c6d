// Package vault wraps with a key of the Transit engine of Vault or OpenBao.
package vault

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// Config selects a Transit key and one way to log in: exactly one of TokenFile,
// AppRole, Cert and JWT.
type Config struct {
	// Address is the server's URL.
	Address string `yaml:"address"`
	// Key is the Transit key's name.
	Key string `yaml:"key"`
	// Mount is the Transit engine's path; by default "transit".
	Mount string `yaml:"mount"`
	// Namespace holds both the engine and the login's mount.
	Namespace string `yaml:"namespace"`
	// CAFile holds PEM certificates that replace the system's roots.
	CAFile string `yaml:"caFile"`

	// TokenFile holds a token that something else keeps alive.
	TokenFile string   `yaml:"tokenFile"`
	AppRole   *AppRole `yaml:"appRole"`
	Cert      *Cert    `yaml:"cert"`
	JWT       *JWT     `yaml:"jwt"`
}

// AppRole logs in with a role id and a secret id.
type AppRole struct {
	RoleID       string `yaml:"roleId"`
	SecretIDFile string `yaml:"secretIdFile"`
	// Mount is "approle" by default.
	Mount string `yaml:"mount"`
}

// Cert logs in with a TLS client certificate.
type Cert struct {
	CertFile string `yaml:"certFile"`
	KeyFile  string `yaml:"keyFile"`
	// Role is by default any that matches the certificate.
	Role string `yaml:"role"`
	// Mount is "cert" by default.
	Mount string `yaml:"mount"`
}

// JWT logs in with a signed token.
type JWT struct {
	// Role is by default the mount's default role.
	Role      string `yaml:"role"`
	TokenFile string `yaml:"tokenFile"`
	// Mount is "jwt" by default.
	Mount string `yaml:"mount"`
}

// checked returns a copy that shares nothing with c and has its defaults filled in.
func (c Config) checked() (Config, error) {
	scheme := transport.Scheme(c.Address)
	if scheme == "" {
		return c, errors.New("address must be a URL with no user name or query, such as https://vault.example:8200")
	}
	if scheme != "https" && (c.CAFile != "" || c.Cert != nil) {
		return c, errors.New("caFile and cert need an https address")
	}
	if !isName(c.Key) {
		return c, fmt.Errorf("key %q must be a Transit key's name, of letters, digits and _-. alone; "+
			"its engine's path goes in mount", c.Key)
	}
	problems := []error{cleanPath("mount", &c.Mount, "transit")}
	if c.Namespace != "" {
		problems = append(problems, cleanPath("namespace", &c.Namespace, ""))
	}
	var logins []string
	if c.TokenFile != "" {
		logins = append(logins, "tokenFile")
	}
	if c.AppRole != nil {
		c.AppRole, logins = new(*c.AppRole), append(logins, "appRole")
		problems = append(problems, cleanPath("appRole.mount", &c.AppRole.Mount, "approle"),
			required("appRole.roleId", c.AppRole.RoleID), required("appRole.secretIdFile", c.AppRole.SecretIDFile))
	}
	if c.Cert != nil {
		c.Cert, logins = new(*c.Cert), append(logins, "cert")
		problems = append(problems, cleanPath("cert.mount", &c.Cert.Mount, "cert"),
			required("cert.certFile", c.Cert.CertFile), required("cert.keyFile", c.Cert.KeyFile))
	}
	if c.JWT != nil {
		c.JWT, logins = new(*c.JWT), append(logins, "jwt")
		problems = append(problems, cleanPath("jwt.mount", &c.JWT.Mount, "jwt"),
			required("jwt.tokenFile", c.JWT.TokenFile))
	}
	if len(logins) != 1 {
		return c, fmt.Errorf("give exactly one of tokenFile, appRole, cert and jwt; found %s",
			cmp.Or(strings.Join(logins, " and "), "none"))
	}
	return c, cmp.Or(problems...)
}

func required(setting, value string) error {
	if value == "" {
		return errors.New(setting + " is required")
	}
	return nil
}

// cleanPath drops the outer slashes that Vault's own listings show.
func cleanPath(setting string, path *string, fallback string) error {
	clean := strings.Trim(cmp.Or(*path, fallback), "/")
	if slices.ContainsFunc(strings.Split(clean, "/"), func(part string) bool { return !isName(part) }) {
		return fmt.Errorf("%s %q must be names of letters, digits and _-. joined by /, with no .. in it",
			setting, *path)
	}
	*path = clean
	return nil
}

// isName reports whether s stands for itself in a URL's path and in a header.
func isName(s string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
	return s != "" && s != "." && !strings.Contains(s, "..") && strings.Trim(s, allowed) == ""
}
