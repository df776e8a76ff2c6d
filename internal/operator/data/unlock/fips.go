package unlock

import (
	"crypto/fips140"
	"errors"
)

// CheckFIPSMode fails where the API server's ciphers cannot run, since every intact object would seem damaged.
func CheckFIPSMode() error {
	if fips140.Enforced() {
		return errors.New("objects are read with kube-apiserver's AES-GCM code, which GODEBUG=fips140=only forbids; " +
			"run this command with fips140=on")
	}
	return nil
}
