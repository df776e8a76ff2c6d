package testbed

// Keyring is the one keyring of a Node's config file. What is left out gets the
// gateway's default.
type Keyring struct {
	Format         string    `json:"format,omitempty"`
	MinBackends    int       `json:"minBackends,omitempty"`
	Generation     int       `json:"generation,omitempty"`
	OutageLease    string    `json:"outageLease,omitempty"`
	AttemptTimeout string    `json:"attemptTimeout,omitempty"`
	StatusVersion  string    `json:"statusVersion,omitempty"`
	ProbeInterval  string    `json:"probeInterval,omitempty"`
	RotationPeriod string    `json:"rotationPeriod,omitempty"`
	Backends       []Backend `json:"backends"`
	// These go to the top level of the file.
	AccessDeniedGrace string `json:"-"`
	StateDir          string `json:"-"`
	KeyCacheDir       string `json:"-"`
	ReloadOnChange    bool   `json:"-"`
}

// Ring returns a Keyring with default settings.
func Ring(backends ...Backend) Keyring { return Keyring{Backends: backends} }

// Backend is an entry of a Keyring. Exactly one of the key services is set.
type Backend struct {
	Name           string        `json:"name"`
	AWS            AWSBackend    `json:"aws,omitzero"`
	Vault          VaultBackend  `json:"vault,omitzero"`
	GCP            GCPBackend    `json:"gcp,omitzero"`
	Azure          AzureBackend  `json:"azure,omitzero"`
	PKCS11         PKCS11Backend `json:"pkcs11,omitzero"`
	Plugin         PluginBackend `json:"plugin,omitzero"`
	Legacy         bool          `json:"legacy,omitempty"`
	Local          LocalBackend  `json:"local,omitzero"`
	Escrow         EscrowBackend `json:"escrow,omitzero"`
	DecryptOnly    bool          `json:"decryptOnly,omitempty"`
	Retired        bool          `json:"retired,omitempty"`
	OnAccessDenied string        `json:"onAccessDenied,omitempty"`
}

// ReadOnly returns b with decryptOnly set.
func (b Backend) ReadOnly() Backend {
	b.DecryptOnly = true
	return b
}

// Retire returns b with retired set.
func (b Backend) Retire() Backend {
	b.Retired = true
	return b
}

// Named returns b under another name.
func (b Backend) Named(name string) Backend {
	b.Name = name
	return b
}

// AWSBackend is a backend's "aws" section.
type AWSBackend struct {
	Key               string            `json:"key"`
	Endpoint          string            `json:"endpoint,omitempty"`
	EncryptionContext map[string]string `json:"encryptionContext,omitempty"`
	ReplicaRegions    []string          `json:"replicaRegions,omitempty"`
}

// VaultBackend is a backend's "vault" section.
type VaultBackend struct {
	Address   string `json:"address"`
	Key       string `json:"key"`
	TokenFile string `json:"tokenFile"`
}

// GCPBackend is a backend's "gcp" section.
type GCPBackend struct {
	Key      string `json:"key"`
	Endpoint string `json:"endpoint"`
}

// AzureBackend is a backend's "azure" section.
type AzureBackend struct {
	Key            string   `json:"key"`
	Endpoint       string   `json:"endpoint"`
	AuthorityHost  string   `json:"authorityHost"`
	CAFile         string   `json:"caFile"`
	LegacyVersions []string `json:"legacyVersions,omitempty"`
	ClientSecret   struct {
		TenantID   string `json:"tenantId"`
		ClientID   string `json:"clientId"`
		SecretFile string `json:"secretFile"`
	} `json:"clientSecret"`
}

// PKCS11Backend is a backend's "pkcs11" section.
type PKCS11Backend struct {
	ModuleFile string `json:"moduleFile"`
	Token      string `json:"token"`
	Key        string `json:"key"`
	PINFile    string `json:"pinFile"`
}

// PluginBackend is a backend's "plugin" section.
type PluginBackend struct {
	Key        string `json:"key"`
	Socket     string `json:"socket"`
	APIVersion string `json:"apiVersion,omitempty"`
}

// LocalBackend is a backend's "local" section.
type LocalBackend struct {
	KeyFile string `json:"keyFile"`
}

// EscrowBackend is a backend's "escrow" section.
type EscrowBackend struct {
	Recipient string `json:"recipient"`
}
