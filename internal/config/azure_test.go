package config

import (
	"strings"
	"testing"
)

func TestAKeyThatIsReadWithRSA15HoldsNoSlots(t *testing.T) {
	const version = "0123456789abcdef0123456789abcdef"
	azure := func(name, key, settings, entry string) string {
		return "{name: " + name + `, azure: {key: "https://v.vault.azure.net/keys/` + key + `", managedIdentity: {}` +
			settings + "}" + entry + "}"
	}
	v1, v2 := ", legacyV1Version: "+version, ", legacyVersions: ["+version+"]"
	reader := azure("old", "k", v1, ", legacy: true, decryptOnly: true")
	for backends, want := range map[string]string{
		azure("a", "next", "", "") + "," + reader: "",
		azure("a", "k", v2, ", legacy: true"):     "",
		azure("a", "k", v1, ", legacy: true"):     "never holds slots",
		azure("a", "K", "", "") + "," + reader:    "never holds slots",
		azure("a", "k", "", ", legacy: true"):     "set both, or neither",
		azure("a", "k", v2, ""):                   "set both, or neither",
	} {
		f, err := Parse([]byte("{version: 1, keyrings: [{listen: /s, backends: ["+backends+"]}]}"), "/")
		if err != nil {
			t.Fatal(err)
		}
		loaded, err := f.Open()
		if err == nil {
			loaded.CloseExcept()
		}
		if (err == nil) != (want == "") || (err != nil && !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %v, want %q", backends, err, want)
		}
	}
}
