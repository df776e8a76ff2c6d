package testbed

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// SocketPath returns a path in a new folder, short enough for a Unix socket,
// which one under t.TempDir may not be.
func SocketPath(t testing.TB) string { return filepath.Join(tempDir(t, "", "kms"), "kms.sock") }

// TmpfsDir returns a new directory in memory, which is removed with the test.
func TmpfsDir(t testing.TB) string { return tempDir(t, "/dev/shm", "testbed") }

func tempDir(t testing.TB, parent, prefix string) string {
	t.Helper()
	dir, err := os.MkdirTemp(parent, prefix)
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// WriteFile writes a private file into a new folder and returns its path.
func WriteFile(t testing.TB, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	Must(t, os.WriteFile(path, data, 0o600))
	return path
}

// VaultCertificate writes a self-signed certificate and its key. It suits a
// server on loopback or a client, and is its own CA.
func VaultCertificate(t testing.TB) (certFile, keyFile string) {
	t.Helper()
	c := standin.NewCertificate()
	return WriteFile(t, "cert.pem", standin.CertificatePEM(c)), WriteFile(t, "key.pem", standin.KeyPEM(c.PrivateKey))
}
