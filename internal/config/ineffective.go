package config

import (
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/policy"
)

// IneffectiveSettings says which settings of a keyring have no effect in its format.
func IneffectiveSettings(k gateway.Keyring) []string {
	if k.Format != policy.Direct {
		return nil
	}
	var warnings []string
	if k.Generation != 0 {
		warnings = append(warnings, "generation has no effect in the direct format, whose key_id is the AWS key's name")
	}
	return warnings
}
