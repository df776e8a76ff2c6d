// Package testbed runs the real gateway binary, and the programs around it,
// for black-box tests. Everything stays on loopback and ends with the test.
package testbed

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const (
	module       = "github.com/kmsgateway/kms-gateway"
	binDirEnv    = "TESTBED_BIN"
	rootDirEnv   = "TESTBED_ROOT"
	procVariable = "HOST_PROC"
)

// Main is the body of a TestMain. It builds the gateway and any further
// programs of cmd/ once, with the race detector if the test has it.
func Main(m *testing.M, programs ...string) {
	dir, err := os.MkdirTemp("", "testbed")
	if err == nil {
		err = build(dir, append(programs, "kms-gateway"))
	}
	code := 1
	if err == nil {
		code = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, err)
	}
	_ = os.RemoveAll(dir)
	os.Exit(code)
}

func build(dir string, programs []string) error {
	args := []string{"build", "-buildvcs=false", "-o", dir}
	info, ok := debug.ReadBuildInfo()
	if ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race")
	}
	for _, name := range programs {
		args = append(args, module+"/cmd/"+name)
	}
	if out, err := exec.Command("go", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("go %s: %w\n%s", strings.Join(args, " "), err, out)
	}
	root, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", module).Output()
	if err != nil {
		return fmt.Errorf("find the module's folder: %w", err)
	}
	return errors.Join(
		os.Setenv(rootDirEnv, strings.TrimSpace(string(root))),
		os.Setenv(binDirEnv, dir),
		// No tool is to find another test's API server, or the machine's own.
		os.Setenv(procVariable, dir),
	)
}

// Binary returns the path of a program that Main built.
func Binary(t testing.TB, program string) string {
	t.Helper()
	dir := os.Getenv(binDirEnv)
	if dir == "" {
		t.Fatal("no program was built: call testbed.Main from TestMain")
	}
	// go test reuses a result until a folder that the test read changes, and
	// it cannot see what the compiler read.
	Must(t, filepath.WalkDir(os.Getenv(rootDirEnv), func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && path != os.Getenv(rootDirEnv) && strings.HasPrefix(d.Name(), ".") {
			return filepath.SkipDir
		}
		return err
	}))
	return filepath.Join(dir, program)
}
