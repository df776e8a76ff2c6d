//go:build !awsonly

package vault

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/kmsgateway/kms-gateway/backends"
)

// WarnOfVersions says how far the key's min_decryption_version can be raised.
func (b *backend) WarnOfVersions(current, known []backends.Key) string {
	newest := 0
	for _, key := range current {
		newest = max(newest, versionNumber(key))
	}
	oldest := newest
	for _, key := range known {
		// Two Vaults may have keys of one name, at different versions.
		if version := versionNumber(key); version > 0 && !slices.Contains(current, key) {
			oldest = min(oldest, version)
		}
	}
	if oldest == newest {
		return ""
	}
	return fmt.Sprintf("vault:%s is at version %d, but a min_decryption_version above %d would strand known KEKs; "+
		"first rewrap, and check with audit that no data or backup is under them", b.cfg.Key, newest, oldest)
}

func versionNumber(key backends.Key) int {
	version, _ := strconv.Atoi(key.Version) // 0 stands for none.
	return version
}
