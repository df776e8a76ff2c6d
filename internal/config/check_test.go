package config

import (
	"errors"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
)

func TestABackendThatIsLeftOutHidesNoOtherFault(t *testing.T) {
	t.Parallel()
	const hsm = "{name: hsm, pkcs11: {moduleFile: /m.so, token: t, key: k, pinFile: /pin}"
	withoutCgo := func(c choice) choice {
		return choice{key: c.key, open: func() (backends.Backend, error) {
			b, err := c.open()
			if err == nil && c.key == "pkcs11" {
				return nil, errors.Join(errors.ErrUnsupported, b.Close())
			}
			return b, err
		}}
	}
	for list, want := range map[string]string{
		hsm + "}":                 "",
		hsm + "}," + hsm + "}":    "two backends are named",
		hsm + ", legacy: true}":   "type pkcs11 reads no other plugin's data",
		hsm + "}, {name: b}":      "exactly one of",
		"{name: hsm, pkcs11: {}}": "moduleFile is required",
	} {
		f, err := Parse([]byte("{version: 1, keyrings: [{listen: /run/kms/s, backends: ["+list+"]}]}"), "/")
		if err != nil {
			t.Fatal(err)
		}
		_, static := f.open(nil, func(c choice) opener { return orAbsent(withoutCgo(c)) })
		for _, err := range []error{static, f.Check()} {
			if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
				t.Errorf("%s: got %v, want %q", list, err, want)
			}
		}
		if _, err := f.open(nil, func(c choice) opener { return withoutCgo(c).open }); err == nil {
			t.Errorf("%s: a daemon without PKCS#11 would start", list)
		}
	}
}
