//go:build limits

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// buildAsReleased returns the path of the program.
func buildAsReleased(t *testing.T) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "kms-gatewayctl")
	build := exec.CommandContext(t.Context(), "go", "build", "-tags=grpcnotrace", "-ldflags=-s -w", "-o", program, ".")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return program
}

func TestLimitsOfTheProgramsSize(t *testing.T) {
	const mostMB = 64
	info, err := os.Stat(buildAsReleased(t))
	testbed.Must(t, err)
	if size := info.Size() / 1e6; size > mostMB {
		t.Errorf("it has %d MB, want at most %d; look for <ReflectMethod> in -ldflags=-dumpdep", size, mostMB)
	}
}
