package encryptionfile_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

const (
	key  = "dGhpcyBpcyBhIG1hZGUtdXAga2V5LCAzMiBieXRlcyE"
	good = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [events, deployments.apps]
  providers: [{identity: {}}]
- resources: ["*.apps", "configmaps."]
  providers:
  - aescbc: {keys: [{name: a, secret: ` + key + `}]}
- resources: ["*.*"]
  providers:
  - kms:
      name: gateway
      timeout: 3s
`
)

func TestErrorsNameTheLineOrTheFieldAndNoKey(t *testing.T) {
	for want, edit := range map[string][2]string{
		"line 12: found character":                  {"      name: gateway", "\tname: gateway"},
		`unknown field "timout"`:                    {"timeout", "timout"},
		"unknown field;":                            {"secret: ", ""},
		"timeout needs a number with a unit":        {"3s", "3"},
		"kms.timeout needs":                         {"3s", "duration" + key},
		"keys has a value of the wrong type":        {"[{name: a, secret: " + key + "}]", key},
		`line 13: key "name" already set in map`:    {"timeout", "name"},
		"line 8;":                                   {"name: a", key + ": a, " + key + ": b"},
		"is not a YAML mapping":                     {"secret: ", "secret: *"},
		"resources[0] needs resources and provider": {"[{identity: {}}]", "[]"},
		"is larger than 1 MiB":                      {"3s", strings.Repeat(" ", 1<<20)},
	} {
		path := filepath.Join(t.TempDir(), "providers.yaml")
		if err := os.WriteFile(path, []byte(strings.Replace(good, edit[0], edit[1], 1)), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := encryptionfile.Read(path)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), key[:8]) {
			t.Errorf("got %v, want %q and no key", err, want)
		}
	}
}

func TestTheNearestNameDecides(t *testing.T) {
	c, err := encryptionfile.Parse([]byte(good), "good")
	if err != nil {
		t.Fatal(err)
	}
	for resource, entry := range map[string]int{
		"events": 0, "deployments.apps": 0, "daemonsets.apps": 1, "configmaps": 1, "secrets": 2, "a.example.com": 2,
	} {
		got := encryptionfile.Providers(c, resource)
		if len(got) != 1 || got[0] != c.Resources[entry].Providers[0] ||
			encryptionfile.Encrypts(c, resource) != (entry > 0) {
			t.Errorf("%s does not have the providers of entry %d", resource, entry)
		}
	}
}
