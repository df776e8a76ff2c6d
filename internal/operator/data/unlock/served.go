package unlock

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Served is Load for keyrings as the daemon loads them, from a file or from flags. It takes their backends over.
func Served(keyrings []gateway.Keyring, encryptionConfig string) (*Keys, error) {
	var rings [][]policy.Member
	for _, ring := range keyrings {
		rings = append(rings, ring.Backends)
	}
	k := New(rings...)
	for i, ring := range keyrings {
		k.listen(i, ring.Listen)
	}
	if err := k.readEncryption(encryptionConfig); err != nil {
		k.Close()
		return nil, err
	}
	return k, nil
}

// At returns the backends of the keyrings that listen at these sockets. They stay k's to close.
func (k *Keys) At(sockets []string) *Keys {
	elsewhere := func(b *Backend) bool { return !slices.Contains(sockets, b.socket) }
	return &Keys{Backends: slices.DeleteFunc(slices.Clone(k.Backends), elsewhere)}
}

func (k *Keys) listen(ring int, address string) {
	for _, b := range k.rings[ring] {
		b.socket = encryptionfile.SocketOf(address)
	}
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
