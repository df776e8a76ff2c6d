//go:build e2e && cgo

package pkcs11_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kmsgateway/kms-gateway/internal/testing/backendcall"
	"github.com/kmsgateway/kms-gateway/internal/testing/softhsm"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestDocumentedCommandMakesAKey(t *testing.T) {
	page, err := os.ReadFile("../../docs/reference/backends.md")
	testbed.Must(t, err)
	block := regexp.MustCompile("```sh\n(pkcs11-tool [^`]+)```").FindSubmatch(page)
	if block == nil {
		t.Fatal("the page has no pkcs11-tool command")
	}
	r := newRig(t)
	r.RemoveKey(softhsm.Key)
	r.cfg.ModuleFile = r.Token.Module
	command := strings.Replace(string(block[1]), "MODULE", r.cfg.ModuleFile, 1)

	runAsOperator(t, command)
	b := r.open()
	first := backendcall.Wrap(t, b)
	testbed.Must(t, b.Close())

	runAsOperator(t, strings.Replace(command, "--id 0001", "--id 0002", 1))
	b = r.open()
	second := backendcall.Wrap(t, b)
	if first.Key.Version != "0001" || second.Key.Version != "0002" {
		t.Errorf("wrapped under %+v and then %+v", first.Key, second.Key)
	}
	testbed.Must(t, backendcall.TryUnwrap(t, b, first))
	testbed.Must(t, backendcall.TryUnwrap(t, b, second))
}

// runAsOperator gives the PIN when asked. The tool asks only on a terminal.
func runAsOperator(t *testing.T, command string) {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "sh", "-c", command)
	cmd.Env = append(os.Environ(), "PATH="+softhsm.Tools(), "LD_LIBRARY_PATH="+softhsm.Tools())
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(softhsm.PIN+"\n"), terminal(t), &stderr
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s: %v\n%s", command, err, &stderr)
	}
}

// terminal returns a new pseudo-terminal, whose buffer holds a few lines unread.
func terminal(t *testing.T) *os.File {
	t.Helper()
	openDevice := func(path string) *os.File {
		file, err := os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
		testbed.Must(t, err)
		t.Cleanup(func() { testbed.Must(t, file.Close()) })
		return file
	}
	control := int(openDevice("/dev/ptmx").Fd())
	testbed.Must(t, unix.IoctlSetPointerInt(control, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(control, unix.TIOCGPTN)
	testbed.Must(t, err)
	return openDevice(fmt.Sprint("/dev/pts/", number))
}
