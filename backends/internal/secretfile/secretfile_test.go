package secretfile_test

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io/fs"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
)

func write(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestReadsWhatEditorsSave(t *testing.T) {
	t.Parallel()
	for _, content := range []string{
		"a b", "a b\n", " \ta b\r\n", "\xef\xbb\xbfa b\n", "\xff\xfea\x00 \x00b\x00\n\x00", "\xfe\xff\x00a\x00 \x00b",
	} {
		// Kubernetes mounts secrets through links.
		link := filepath.Join(t.TempDir(), "link")
		if err := os.Symlink(write(t, content), link); err != nil {
			t.Fatal(err)
		}
		if got, err := secretfile.Read(link); err != nil || got != "a b" {
			t.Errorf("Read(%q) = %q, %v", content, got, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	pipe := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		write(t, ""): "is empty", write(t, " \n"): "is empty",
		write(t, strings.Repeat("hush", 16<<10)+"!"): "64 KiB",
		t.TempDir(): "regular file", pipe: "regular file",
	} {
		_, err := secretfile.Read(path)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) ||
			strings.Contains(err.Error(), "hush") {
			t.Errorf("Read(%s) = %v, want %q", path, err, want)
		}
	}
	if _, err := secretfile.Read(pipe + ".missing"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("missing file: %v", err)
	}
}

func TestRootsTakeABundleLargerThanASecret(t *testing.T) {
	t.Parallel()
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	want := x509.NewCertPool()
	want.AddCert(server.Certificate())
	root := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	for _, content := range []string{root, "\ufeff" + root + strings.Repeat("# padding\n", 10_000)} {
		if got, err := secretfile.Roots(write(t, content)); err != nil || !got.Equal(want) {
			t.Errorf("%d bytes: the root is missing: %v", len(content), err)
		}
	}
	for content, want := range map[string]string{
		"text":                            "no PEM certificate",
		root + strings.Repeat("#", 4<<20): "4 MiB",
	} {
		if _, err := secretfile.Roots(write(t, content)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
