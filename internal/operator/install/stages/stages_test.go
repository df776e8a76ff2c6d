package stages_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/stages"
)

// keyring takes a format, and then backends such as "a" or "b:retired".
func keyring(t *testing.T, text string) *config.File {
	t.Helper()
	words := strings.Fields(text)
	var backends string
	for _, word := range words[1:] {
		name, role, _ := strings.Cut(word, ":")
		settings, special := map[string]string{
			"escrow":    "escrow: {recipient: r}",
			"a-renamed": "aws: {key: a, assumeRole: r}",
			"a-context": "aws: {key: a, encryptionContext: {c: d}}",
			"a-region":  "aws: {key: a, region: eu-west-1}",
			"a-modern":  "aws: {key: a}, legacy: false",
			"v":         "vault: {address: 'https://v', key: k}",
			"v-spelt":   "vault: {address: 'https://v/', key: k, mount: transit, tokenFile: /t}",
			"v-moved":   "vault: {address: 'https://w', key: k}",
		}[name]
		if !special {
			settings = "aws: {key: " + name + "}"
		}
		if role != "" {
			settings += ", " + role + ": true"
		}
		backends += "{name: " + name + ", " + settings + "},"
	}
	file, err := config.Parse(
		fmt.Appendf(
			nil,
			"{version: 1, keyrings: [{listen: /k/s, format: %s, backends: [%s]}]}",
			words[0],
			backends,
		),
		"/",
	)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestCheck(t *testing.T) {
	t.Parallel()
	const unread = "not yet replaced"
	for _, c := range []struct{ present, next, moves, refusal string }{
		{"envelope a", "envelope a b", "[{b absent writing}]", ""},
		{"envelope a b", "envelope a:decryptOnly b", "[{a writing decryptOnly}]", ""},
		{"envelope a:decryptOnly b", "envelope a:retired b", "[{a decryptOnly retired}]", ""},
		{"envelope a:retired b", "envelope b", "[{a retired absent}]", ""},
		{"envelope a:retired b", "envelope a b", "[{a retired writing}]", ""},
		{"envelope b", "envelope a:retired b", "[{a absent retired}]", ""},
		{"direct a", "direct a b:decryptOnly", "[{b absent decryptOnly}]", ""},
		{"direct a b:decryptOnly", "direct a:decryptOnly b", "[{a writing decryptOnly} {b decryptOnly writing}]", ""},
		{"direct a", "envelope a v", "[{v absent writing}]", ""},
		{"envelope a v escrow", "envelope a-renamed v-spelt", "[]", ""},

		{"envelope a", "envelope b", "[]", "from writing to absent"},
		{"envelope a escrow", "envelope b escrow", "[]", "as decryptOnly"},
		{"envelope a b", "envelope a:retired b", "[]", "as decryptOnly"},
		{"envelope a:decryptOnly b", "envelope b", "[]", "as retired"},
		{"envelope a escrow", "envelope a:decryptOnly b escrow", "[]", unread},
		{"direct a", "direct a:decryptOnly b", "[]", unread},
		{"envelope a-modern", "direct a", "[]", unread},
		{"direct a", "envelope a-modern", "[]", "remove legacy"},
		{"envelope a", "envelope a-context", "[]", "same settings"},
		{"envelope a", "envelope a-region", "[]", "same settings"},
		{"envelope v", "envelope v-moved", "[]", "same settings"},
	} {
		moves, err := stages.Check(keyring(t, c.present), keyring(t, c.next), nil)
		if fmt.Sprint(moves) != c.moves || (err == nil) != (c.refusal == "") ||
			!strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("from %q to %q: %v, %v", c.present, c.next, moves, err)
		}
	}
}

func TestOnlyAnUnusedKeyringMayGo(t *testing.T) {
	t.Parallel()
	present, next := keyring(t, "envelope a"), keyring(t, "envelope a")
	next.Keyrings[0].Listen = "/other/s"
	if _, err := stages.Check(present, next, nil); err == nil {
		t.Error("a keyring in use is dropped")
	}
	if _, err := stages.Check(present, next, []string{"/k/s"}); err != nil {
		t.Error(err)
	}
}
