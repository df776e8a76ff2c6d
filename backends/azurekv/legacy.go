//go:build !awsonly

package azurekv

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"path"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/security/keyvault/azkeys"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

const (
	versionAnnotation   = "version.azure.akv.io"
	algorithmAnnotation = "algorithm.azure.akv.io"
	// dekSize is that of every key that the API server stores through KMS v1.
	dekSize = 32
)

// UnwrapLegacy reads Key Vault's result as base64url text. The configuration
// alone supplies the key version and the algorithm.
func (b *backend) UnwrapLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	r, err := b.legacyRequest(stored)
	if err != nil {
		return nil, err
	}
	plaintext, _, err := b.call(ctx, r)
	if fail.UnlessBadRequest(err) != nil {
		return nil, err
	}
	// Bad padding, and good padding around anything but a key, must look the
	// same: telling them apart is Bleichenbacher's oracle.
	if err != nil || len(plaintext) == 0 || (stored.V1 && len(plaintext) != dekSize) {
		clear(plaintext)
		return nil, b.badRequest(decrypt, undecryptable, "")
	}
	return plaintext, nil
}

func (b *backend) legacyRequest(stored backends.Stored) (request, error) {
	r := request{operation: decrypt, value: decodeLegacy(stored.Ciphertext)}
	switch {
	case r.value == nil:
		return r, b.badRequest(decrypt, "the ciphertext is not one of Azure's KMS plugin", "")
	case stored.V1 && !b.legacyOnly():
		return r, b.badRequest(decrypt, "KMS v1 data of Azure's plugin needs RSA1_5, which this backend does not use",
			"add its key as a decryptOnly backend with legacyV1Version")
	case stored.V1:
		r.version, r.algorithm = b.cfg.LegacyV1Version, azkeys.EncryptionAlgorithmRSA15
		return r, nil
	}
	r.version, r.algorithm = b.legacyVersion(stored.KeyID), azkeys.EncryptionAlgorithmRSAOAEP256
	switch {
	case string(stored.Annotations[versionAnnotation]) != "1" ||
		string(stored.Annotations[algorithmAnnotation]) != string(r.algorithm):
		return r, b.badRequest(decrypt, "the annotations are not those of Azure's KMS plugin", "")
	case r.version == "":
		return r, b.badRequest(decrypt, "the data's key_id is that of no configured version of this key",
			"list the plugin's --key-version in legacyVersions, "+
				"and spell key as its --keyvault-name and --key-name did")
	}
	return r, nil
}

// decodeLegacy returns nil for what cannot be an RSA ciphertext.
func decodeLegacy(text []byte) []byte {
	if len(text) == 0 || len(text) > base64.URLEncoding.EncodedLen(maxCiphertext) {
		return nil
	}
	raw, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(string(text), "="))
	if err != nil || len(raw) < minCiphertext {
		return nil
	}
	return raw
}

// legacyVersion returns the configured version whose URL hashes to keyID, if any.
func (b *backend) legacyVersion(keyID string) string {
	lowerHost := "https://" + b.key.host + "/keys/" + path.Base(b.cfg.Key)
	for _, version := range b.cfg.LegacyVersions {
		for _, key := range []string{b.cfg.Key, lowerHost} {
			if sum := sha256.Sum256([]byte(key + "/" + version)); hex.EncodeToString(sum[:]) == keyID {
				return version
			}
		}
	}
	return ""
}
