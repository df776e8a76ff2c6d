package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

const (
	// signatureFile is not among the checksums, so those are the same whoever signs.
	signatureFile = sumsFile + ".sig"
	// signatureNamespace keeps what the key signed for another purpose from passing as a release.
	signatureNamespace = name + "-release"
)

// findSigningKey fails before the build if signing plainly cannot work.
func (r *release) findSigningKey() error {
	if r.signingKey == "" {
		return nil
	}
	if !filepath.IsAbs(r.signingKey) {
		r.signingKey = filepath.Join(r.source, r.signingKey)
	}
	if _, err := os.Stat(r.signingKey); err != nil {
		return fmt.Errorf("the signing key: %w; name an SSH key's file, as ssh-keygen makes it", err)
	}
	if _, err := exec.LookPath("ssh-keygen"); err != nil {
		return fmt.Errorf("%w; install OpenSSH's client to sign", err)
	}
	return nil
}

// sign leaves the key to ssh-keygen, which also knows passphrases, agents and hardware tokens.
func (r *release) sign() error {
	if r.signingKey == "" {
		fmt.Println(sumsFile, "is not signed: no signing key was given")
		return nil
	}
	cmd := exec.Command("ssh-keygen", "-Y", "sign", "-n", signatureNamespace, "-f", r.signingKey,
		filepath.Join(r.out, sumsFile))
	cmd.Stdin, cmd.Stderr = os.Stdin, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("sign with %s: %w; give a private SSH key, or the public half of one in ssh-agent",
			r.signingKey, err)
	}
	return nil
}
