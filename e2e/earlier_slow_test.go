//go:build e2e && slow

package e2e_test

import "testing"

func TestSlowTheFirstReleaseRunsBesideThisOne(t *testing.T) {
	runBeside(t, "../.tools/first-release/kms-gateway", "")
}
