package unlock

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/backends/escrow/private"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Files names where keys come from. Each is optional.
type Files struct {
	// Config is the gateway's config file.
	Config string
	// EscrowIdentities hold age private keys, shares of them, or the identities of age plugins.
	EscrowIdentities []string
	// Tell gets what such a plugin has to say to the user.
	Tell func(message string)
	// EncryptionConfig holds the keys of aescbc, aesgcm and secretbox.
	EncryptionConfig string
}

// Load reads the files. It calls no backend.
func Load(files Files) (*Keys, error) {
	k := &Keys{}
	err := k.readConfig(files.Config)
	if err == nil {
		err = k.readEncryption(files.EncryptionConfig)
	}
	if err == nil {
		err = k.readEscrow(files.EscrowIdentities, files.Tell)
	}
	if err != nil {
		k.Close()
		return nil, err
	}
	return k, nil
}

// Served is Load for keyrings as the daemon loads them, from a file or from flags. It takes their backends over.
func Served(keyrings []gateway.Keyring, encryptionConfig string) (*Keys, error) {
	k := &Keys{}
	for _, ring := range keyrings {
		k.addRing(ring.Listen, ring.Backends)
	}
	if err := k.readEncryption(encryptionConfig); err != nil {
		k.Close()
		return nil, err
	}
	return k, nil
}

func (k *Keys) addRing(listen string, configured []policy.Member) {
	ring := newRing(configured...)
	for _, b := range ring {
		b.socket = encryptionfile.SocketOf(listen)
	}
	k.Backends, k.rings = append(k.Backends, ring...), append(k.rings, ring)
}

func (k *Keys) readConfig(path string) error {
	if path == "" {
		return nil
	}
	file, err := config.ReadFile(path)
	if err != nil {
		return err
	}
	k.ConfigHash = file.Hash()
	rings, faults := file.OpenBackends()
	for i, ring := range rings {
		k.addRing(file.Keyrings[i].Listen, ring)
	}
	if len(k.Backends)+len(faults) == 0 {
		return fmt.Errorf("%s lists no backend; give the gateway's config file", path)
	}
	for _, fault := range faults {
		k.Faults = append(k.Faults, fmt.Errorf("%s: %w", path, fault))
	}
	return nil
}

func (k *Keys) readEscrow(identities []string, tell func(message string)) error {
	offline, err := private.Load(identities, tell)
	if err != nil {
		return err
	}
	// They go first, since they need no network.
	for i, key := range offline {
		k.Backends = slices.Insert(k.Backends, i, newRing(policy.Member{Name: "--escrow-identity", Backend: key})...)
		k.Backends[i].Escrow = key
	}
	return nil
}

func (k *Keys) readEncryption(path string) error {
	if path == "" {
		return nil
	}
	file, err := encryptionfile.Read(path)
	if err != nil {
		return err
	}
	k.Encryption = file.EncryptionConfiguration
	// The API server's metrics show this hash of the file that it runs with.
	k.EncryptionHash = fmt.Sprintf("sha256:%x", sha256.Sum256(file.Text))
	k.Static, err = staticKeysOf(k.Encryption, path)
	return err
}
