//go:build e2e

package e2e_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// runCtl runs kms-gatewayctl to its end and demands an exit status.
func runCtl(t *testing.T, env []string, want int, args ...string) *testbed.Process {
	t.Helper()
	p := testbed.Start(t, testbed.Binary(t, "kms-gatewayctl"), args, env)
	p.WantExit(want)
	return p
}

// shell runs a command in dir and returns its trimmed output.
func shell(t *testing.T, dir string, env []string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s%s", command, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}
