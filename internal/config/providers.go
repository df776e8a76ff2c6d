package config

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/backends/azurekv"
	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/backends/gcpkms"
	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/backends/pkcs11"
	"github.com/kmsgateway/kms-gateway/backends/plugin"
	"github.com/kmsgateway/kms-gateway/backends/vault"
)

// Provider holds the settings of exactly one type of backend. It and choices
// are the one list of types.
type Provider struct {
	AWS    *awskms.Config  `yaml:"aws,omitempty"`
	Vault  *vault.Config   `yaml:"vault,omitempty"`
	GCP    *gcpkms.Config  `yaml:"gcp,omitempty"`
	Azure  *azurekv.Config `yaml:"azure,omitempty"`
	PKCS11 *pkcs11.Config  `yaml:"pkcs11,omitempty"`
	Plugin *plugin.Config  `yaml:"plugin,omitempty"`
	Local  *local.Config   `yaml:"local,omitempty"`
	Escrow *escrow.Config  `yaml:"escrow,omitempty"`
}

func (p Provider) choices() []choice {
	return []choice{
		choose("aws", p.AWS, awskms.New),
		choose("vault", p.Vault, vault.New),
		choose("gcp", p.GCP, gcpkms.New),
		choose("azure", p.Azure, azurekv.New),
		choose("pkcs11", p.PKCS11, pkcs11.New),
		choose("plugin", p.Plugin, plugin.New),
		choose("local", p.Local, local.New),
		choose("escrow", p.Escrow, escrow.New),
	}
}

// opener makes a backend.
type opener func() (backends.Backend, error)

// choice is a type of backend. Only the one that is set has more than a key.
type choice struct {
	key string
	// openUnread is open, but reads no file.
	open, openUnread opener
	// legacy is nil unless the settings have a say in the backend's legacy key.
	legacy legacyRule
}

// legacyRule is the settings of a type of backend that has a default, or a demand, for legacy.
type legacyRule interface {
	// Legacy returns its value, given what the file says, which may be nil.
	Legacy(written *bool) (bool, error)
}

func choose[C any](key string, settings *C, open func(C) (backends.Backend, error)) choice {
	if settings == nil {
		return choice{key: key}
	}
	c := choice{key: key, open: func() (backends.Backend, error) { return open(*settings) }}
	c.openUnread = c.open
	c.legacy, _ = any(settings).(legacyRule)
	if lazy, ok := any(settings).(interface {
		Unread() (backends.Backend, error)
	}); ok {
		c.openUnread = lazy.Unread
	}
	return c
}

func (p Provider) chosen() (choice, error) {
	var keys []string
	var set []choice
	for _, c := range p.choices() {
		keys = append(keys, c.key)
		if c.open != nil {
			set = append(set, c)
		}
	}
	if len(set) != 1 {
		return choice{}, fmt.Errorf("a backend needs exactly one of %s, and this has %d",
			strings.Join(keys, ", "), len(set))
	}
	return set[0], nil
}

// settingsID is a hash of the settings. They hold no secret, only paths to some.
func (p Provider) settingsID() string {
	text, _ := yaml.Marshal(p) // Keys that are not set are left out, so a later release agrees.
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:12])
}
