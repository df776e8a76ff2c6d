package policy

import (
	"cmp"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
)

// Format is how a keyring stores data. Both formats are always read.
type Format string

const (
	// Envelope encrypts locally, under a key that any one backend can unwrap.
	Envelope Format = "envelope"
	// Direct sends each call to the backend, and stores what aws-encryption-provider does.
	Direct Format = "direct"
)

// Terms are a keyring's settings, from the config file down to the keyring itself.
// A zero field takes its default.
type Terms struct {
	Format         Format        `yaml:"format,omitempty"`
	MinBackends    int           `yaml:"minBackends,omitempty"`
	OutageLease    time.Duration `yaml:"outageLease,omitempty"`
	Generation     uint64        `yaml:"generation,omitempty"`
	RotationPeriod time.Duration `yaml:"rotationPeriod,omitempty"`
	StatusVersion  string        `yaml:"statusVersion,omitempty"`
	Settings       `yaml:",inline"`
}

// WithDefaults returns t with each zero field set to its default.
func (t Terms) WithDefaults() Terms {
	t.Format = cmp.Or(t.Format, Envelope)
	t.MinBackends = cmp.Or(t.MinBackends, 1)
	t.OutageLease = cmp.Or(t.OutageLease, 24*time.Hour)
	t.StatusVersion = cmp.Or(t.StatusVersion, "v2beta1")
	t.Settings = t.Settings.WithDefaults()
	return t
}

// Member is a backend and its part in a keyring.
type Member struct {
	// Name labels logs and metrics. It is never stored with data.
	Name string
	// Backend must be comparable, as a pointer is. The gateway does not close it.
	Backend     backends.Backend
	DecryptOnly bool
	// Retired is DecryptOnly, and says that nothing live should need the key.
	Retired bool
	// Legacy offers the backend any ciphertext that is not an envelope.
	Legacy         bool
	OnAccessDenied OnDenied
	// Defaulted says that OnAccessDenied follows from the backend's place in the list.
	Defaulted bool
	// SettingsID changes whenever the settings behind Backend do, and holds no secret.
	SettingsID string
}

// Protects reports whether m writes, and can read what it wrote.
func (m Member) Protects() bool { return !m.DecryptOnly && !m.Backend.Info().WrapOnly }

// WithPolicies gives each member its OnAccessDenied: by default Exit for the first that protects,
// and Failover for those after it.
func WithPolicies(members []Member) []Member {
	members = slices.Clone(members)
	byDefault := Exit
	for i := range members {
		m := &members[i]
		if m.OnAccessDenied == "" {
			m.OnAccessDenied, m.Defaulted = byDefault, true
		}
		if m.Backend != nil && m.Protects() {
			byDefault = Failover
		}
	}
	return members
}

// Policy returns what a denial of m does, or "" if it only fails the call that met it.
func (m Member) Policy() OnDenied {
	if !m.Protects() {
		return ""
	}
	return m.OnAccessDenied
}

// Role names a stage in the life of a backend.
func Role(decryptOnly, retired bool) string {
	switch {
	case retired:
		return "retired"
	case decryptOnly:
		return "decryptOnly"
	}
	return "writing"
}
