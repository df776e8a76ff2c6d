package main

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

// newKey returns a private key's path.
func newKey(t *testing.T, kind string) string {
	t.Helper()
	key := filepath.Join(t.TempDir(), "the builder's key")
	must(t, exec.CommandContext(t.Context(), "ssh-keygen", "-q", "-t", kind, "-N", "", "-f", key).Run())
	return key
}

// finish runs the steps around the build on a release of one file, and returns its checksums.
func finish(t *testing.T, r *release) ([]byte, error) {
	t.Helper()
	t.Setenv("SSH_AUTH_SOCK", "")
	if err := r.findSigningKey(); err != nil {
		return nil, err
	}
	must(t, r.clean())
	must(t, os.WriteFile(r.path(name, "linux_amd64"), []byte("a program"), 0o600))
	must(t, r.writeSums())
	return read(t, filepath.Join(r.out, sumsFile)), r.sign()
}

// verify is the manual's command.
func verify(t *testing.T, r *release, key string, sums []byte) error {
	t.Helper()
	signers := filepath.Join(t.TempDir(), "allowed_signers")
	must(t, os.WriteFile(signers, append([]byte("builder "), read(t, key+".pub")...), 0o600))
	cmd := exec.CommandContext(t.Context(), "ssh-keygen", "-Y", "verify", "-f", signers, "-I", "builder",
		"-n", "kms-gateway-release", "-s", "SHA256SUMS.sig")
	cmd.Dir, cmd.Stdin = r.out, bytes.NewReader(sums)
	return cmd.Run()
}

func TestASignatureHoldsOnlyForItsChecksumsAndKey(t *testing.T) {
	for _, kind := range []string{"ed25519", "ecdsa"} {
		t.Run(kind, func(t *testing.T) {
			key := newKey(t, kind)
			r := &release{source: filepath.Dir(key), signingKey: filepath.Base(key), out: t.TempDir()}
			sums, err := finish(t, r)
			must(t, err)
			must(t, verify(t, r, key, sums))
			if verify(t, r, key, bytes.Replace(sums, []byte("amd64"), []byte("arm64"), 1)) == nil {
				t.Error("changed checksums pass")
			}
			if verify(t, r, newKey(t, kind), sums) == nil {
				t.Error("another key passes")
			}
		})
	}
}

func TestAnUnsignedRunHasTheSameChecksumsAndNoOldSignature(t *testing.T) {
	out := t.TempDir()
	signed, err := finish(t, &release{out: out, signingKey: newKey(t, "ed25519")})
	must(t, err)
	unsigned, err := finish(t, &release{out: out})
	must(t, err)
	if !bytes.Equal(signed, unsigned) {
		t.Errorf("signed:\n%s\nunsigned:\n%s", signed, unsigned)
	}
	if _, err := os.Stat(filepath.Join(out, signatureFile)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the old signature is still there: %v", err)
	}
}

func TestAKeyThatCannotSignFailsTheRelease(t *testing.T) {
	junk := filepath.Join(t.TempDir(), "junk")
	must(t, os.WriteFile(junk, []byte("no key"), 0o600))
	for key, cure := range map[string]string{junk: "give a private SSH key", junk + "-missing": "name an SSH key"} {
		_, err := finish(t, &release{out: t.TempDir(), signingKey: key})
		if err == nil || !strings.Contains(err.Error(), cure) {
			t.Errorf("%s: got %v, want %q", key, err, cure)
		}
	}
}
