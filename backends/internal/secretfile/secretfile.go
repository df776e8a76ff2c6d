// Package secretfile reads keys, tokens and certificates from files as editors and shells save them.
package secretfile

import (
	"crypto/x509"
	"fmt"
	"os"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	maxSecret = 64 * text.KiB
	// maxRoots leaves room for a system's whole bundle.
	maxRoots = 4 * text.MiB
)

// Read returns the file's text without a byte order mark or surrounding white
// space. Errors never quote the content.
func Read(path string) (string, error) { return read(path, maxSecret) }

// Roots returns the certificates in a PEM file. For an empty path it returns
// nil, which to crypto/tls means the system's roots.
func Roots(path string) (*x509.CertPool, error) {
	if path == "" {
		return nil, nil
	}
	bundle, err := read(path, maxRoots)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM([]byte(bundle)) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return roots, nil
}

func read(path string, limit text.Limit) (string, error) {
	// Opening a pipe would block past any deadline.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s must be a regular file", path)
	}
	data, err := text.ReadFile(path, limit)
	if err != nil {
		return "", err
	}
	secret := strings.TrimSpace(string(data))
	if secret == "" {
		return "", fmt.Errorf("%s is empty", path)
	}
	return secret, nil
}
