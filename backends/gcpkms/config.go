// Package gcpkms wraps with a symmetric key of Google Cloud KMS.
package gcpkms

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/internal/transport"
)

// Config selects a key and the identity that uses it. Only Key is required.
type Config struct {
	// Key is projects/P/locations/L/keyRings/R/cryptoKeys/K.
	Key string `yaml:"key"`
	// Endpoint replaces https://cloudkms.googleapis.com.
	Endpoint string `yaml:"endpoint"`
	// CredentialsFile holds a service account's key or a workload identity
	// federation config. By default, application default credentials are used.
	CredentialsFile string `yaml:"credentialsFile"`
}

const versionsPart = "/cryptoKeyVersions/"

func (c Config) check() error {
	if key, _, ok := strings.Cut(c.Key, versionsPart); ok && isKeyName(key) {
		return fmt.Errorf("key %q names a version; give %s, whose primary version is followed", c.Key, key)
	}
	if !isKeyName(c.Key) {
		return fmt.Errorf("key %.400q must be a key's resource name: "+
			"projects/PROJECT/locations/LOCATION/keyRings/RING/cryptoKeys/KEY", c.Key)
	}
	if c.Endpoint != "" && transport.Scheme(c.Endpoint) == "" {
		return errors.New("endpoint must be a URL with no user name or query, such as https://cloudkms.googleapis.com")
	}
	// No option stops the client from then looking for a device certificate,
	// which may start a program.
	if strings.EqualFold(os.Getenv("GOOGLE_API_USE_CLIENT_CERTIFICATE"), "true") {
		return errors.New("the gateway shows Cloud KMS no client certificate; unset GOOGLE_API_USE_CLIENT_CERTIFICATE")
	}
	return nil
}

// isKeyName also makes sure that name stands for itself in a URL's path.
func isKeyName(name string) bool {
	const maxID, allowed = 128, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
	p := strings.SplitN(name, "/", 9)
	if len(p) != 8 || p[0] != "projects" || p[2] != "locations" || p[4] != "keyRings" || p[6] != "cryptoKeys" {
		return false
	}
	// An old project's id may start with a domain, as in example.com:name.
	ids := strings.Split(strings.ReplaceAll(p[1], ":", "."), ".")
	return !slices.ContainsFunc(append(ids, p[3], p[5], p[7]), func(id string) bool {
		return id == "" || len(id) > maxID || strings.Trim(id, allowed) != ""
	})
}

// sameKey compares names but for the project, which Google may spell by its id
// or by its number.
func sameKey(a, b string) bool {
	_, inA, ok := strings.Cut(a, "/locations/")
	_, inB, _ := strings.Cut(b, "/locations/")
	return ok && inA == inB
}

// versionOf returns the number in the resource name of a version of key, or "".
func versionOf(name, key string) string {
	owner, version, _ := strings.Cut(name, versionsPart)
	if !sameKey(owner, key) || len(version) > 20 || strings.Trim(version, "0123456789") != "" {
		return ""
	}
	return version
}
