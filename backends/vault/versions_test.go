//go:build !awsonly

package vault_test

import (
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/vault"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestOldVersionsAreWarnedOf(t *testing.T) {
	t.Parallel()
	b, err := vault.New(vault.Config{Address: "https://127.0.0.1:1", Key: "k", TokenFile: "unread"})
	testbed.Must(t, err)
	at := func(versions ...string) (keys []backends.Key) {
		for _, version := range versions {
			keys = append(keys, backends.Key{Name: "k", Version: version})
		}
		return keys
	}
	warn := b.(backends.Versioned).WarnOfVersions
	got := warn(at("10"), at("9", "2", "10", "3"))
	if !strings.Contains(got, "vault:k is at version 10, but a min_decryption_version above 2 ") {
		t.Errorf("the oldest: %q", got)
	}
	for name, got := range map[string]string{
		"a peer is ahead": warn(at("10"), at("10", "11")),
		"namesakes":       warn(at("1", "3"), at("1", "3")),
		"no slot now":     warn(nil, at("1")),
	} {
		if got != "" {
			t.Errorf("%s: %q", name, got)
		}
	}
}
