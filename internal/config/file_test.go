package config

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/kmsgateway/kms-gateway/policy"
)

const clean = `version: 1
keyrings:
  - listen: /run/kms.sock
    socketMode: 0660
    minBackends: 1
    outageLease: 12h
    backends:
      - name: primary
        aws:
          key: alias/new
          region: us-east-1
          encryptionContext:
            account: 012345678901
            prod: yes
      - name: retired
        decryptOnly: true
        aws:
          key: alias/old
          region: us-east-1
`

func load(text string, previous *Loaded) (*File, *Loaded, error) {
	f, err := Parse([]byte(text), "/etc/kms")
	if err != nil {
		return nil, nil, err
	}
	l, err := f.Open(previous)
	return f, l, err
}

func mustLoad(t *testing.T, text string, previous *Loaded) (*File, *Loaded) {
	t.Helper()
	f, l, err := load(text, previous)
	if err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return f, l
}

func edit(old, replacement string) string { return strings.Replace(clean, old, replacement, 1) }

func TestACleanFile(t *testing.T) {
	f, l := mustLoad(t, clean, nil)
	k := l.Keyrings[0]
	if l.HealthAddress != "127.0.0.1:8083" || l.AccessDeniedGrace != 15*time.Second || k.Listen != "/run/kms.sock" ||
		k.Socket.Mode != 0o660 || k.OutageLease != 12*time.Hour || k.Format == policy.Direct ||
		!k.Backends[0].Legacy || k.Backends[0].DecryptOnly || !k.Backends[1].DecryptOnly {
		t.Errorf("%+v", l.Config)
	}
	want := map[string]string{"account": "012345678901", "prod": "yes"}
	if got := f.Keyrings[0].Backends[0].AWS.EncryptionContext; !reflect.DeepEqual(got, want) {
		t.Errorf("the context was reinterpreted: %v", got)
	}
}

func spellings() map[string]string {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	values := regexp.MustCompile(`(?m): (.+)$`)
	return map[string]string{
		"BOM":           "\ufeff" + clean,
		"UTF-16":        utf16,
		"CRLF":          strings.ReplaceAll(clean, "\n", "\r\n"),
		"double quotes": values.ReplaceAllString(clean, `: "$1"`),
		"single quotes": values.ReplaceAllString(clean, `: '$1'`),
		"comments":      "# top\n" + values.ReplaceAllString(clean, `: $1  # why`),
		"markers":       "---\n" + clean + "---\n",
		"no newline":    strings.TrimSpace(clean),
		"yes":           edit("true", "Yes"),
		"block value":   edit("alias/new", "|\n            alias/new"),
		"anchors": "x-aws: &aws {region: us-east-1, key: overridden}\n" +
			strings.ReplaceAll(clean, "region: us-east-1", "<<: *aws"),
		"JSON": `{"version":1,"keyrings":[{"listen":"/run/kms.sock","socketMode":"0660","minBackends":1,
			"outageLease":"12h","backends":[
			{"name":"primary","aws":{"key":"alias/new","region":"us-east-1",
				"encryptionContext":{"account":"012345678901","prod":"yes"}}},
			{"name":"retired","decryptOnly":true,"aws":{"key":"alias/old","region":"us-east-1"}}]}]}`,
	}
}

func TestSpellingsLoadTheSame(t *testing.T) {
	want, _ := mustLoad(t, clean, nil)
	for name, text := range spellings() {
		if got, _ := mustLoad(t, text, nil); !reflect.DeepEqual(got.Keyrings, want.Keyrings) {
			t.Errorf("%s: %+v", name, got.Keyrings)
		}
	}
}

func TestFaultsNameTheLineAndCause(t *testing.T) {
	bomb := "x-0: &a0 {}\n"
	for i := 1; i < 30; i++ {
		bomb += fmt.Sprintf("x-%d: &a%d {<<: [*a%d, *a%[3]d, *a%[3]d]}\n", i, i, i-1)
	}
	for text, want := range map[string]string{
		edit("minBackends", "minBackend"): `line 5: unknown key "minBackend" .* ` +
			`nearest known key is "minBackends"`,
		edit("decryptOnly", "decrypt_only"):               `line 16: .*"decryptOnly"`,
		edit("    minBackends: 1", "\tminBackends: 1"):    `line 5: .*tab`,
		edit("minBackends: 1", "minBackends: 2"):          `line 5: minBackends must be from 1 to 1`,
		edit("minBackends: 1", "minBackends: 1.5"):        `line 5: .*whole number`,
		edit("minBackends: 1", "listen: /other"):          `line 5: .*already set on line 3`,
		edit("minBackends: 1", "format: envelop"):         `line 5: format must be`,
		edit("version: 1", "version:\u00a01"):             `line 1: .*no-break space`,
		edit("12h", "0"):                                  `line 6: outageLease must be above 0`,
		edit("12h", "12"):                                 `line 6: .*unit`,
		edit("true", ""):                                  `line 16: decryptOnly has no value`,
		edit("true", "maybe"):                             `line 16: .*true or false`,
		edit("0660", "rw"):                                `line 4: socketMode must be octal`,
		edit("retired", "primary"):                        `line 15: two backends`,
		edit("alias/new", "arn:aws:s3:::bucket"):          `line 9: AWS key`,
		edit("alias/new", "{{ key }}"):                    `line 10: key takes one value`,
		edit("/run/kms.sock", "“/run/kms.sock”"):          `line 3: .*typographic`,
		edit("/run/kms.sock", "@abstract"):                `line 3: .*quote values that start with @`,
		edit("retired", "r\xe9tired"):                     `line 15: .*UTF-8`,
		edit("  - listen: /run/kms.sock\n    ", "  - "):   `line 3: listen must be`,
		edit("decryptOnly: true", "local: {keyFile: k}"):  `line 15: .*exactly one of`,
		edit("decryptOnly: true", "onAccessDenied: stop"): `line 16: .*exit, wait or failover`,
		edit("version: 1", "version: 2\nfuture: x"):       `line 1: .*version: 1`,
		edit("version: 1\n", ""):                          `line 1: .*version: 1`,
		clean + "---\nversion: 1\n":                       `line 21: a second`,
		"version: 1\nkeyrings: {listen: x}":               `line 2: keyrings must be a list`,
		"version: 1\nkeyrings: [&a {<<: *a}]":             `line 2: .*merges itself`,
		bomb + "<<: *a29":                                 `expands to more than`,
		"# nothing\n":                                     `empty`,
		clean + strings.Repeat("#", 1<<20):                `1 MiB`,
		strings.Replace(edit("minBackends: 1", "format: direct"),
			"decryptOnly: true", "legacy: true", 1): `line 15: in the direct format`,
	} {
		if _, _, err := load(text, nil); err == nil || !regexp.MustCompile(want).MatchString(err.Error()) {
			t.Errorf("want %s, got %v", want, err)
		}
	}
}

func TestRelativePathsStartAtTheFile(t *testing.T) {
	f, l := mustLoad(t,
		`{version: 1, keyrings: [{listen: s.sock, backends: [{name: v, vault: {address: "https://127.0.0.1:1", `+
			`key: k, tokenFile: token}}]}]}`,
		nil)
	got := f.Keyrings[0].Backends[0].Vault.TokenFile
	if got != "/etc/kms/token" || l.Keyrings[0].Listen != "/etc/kms/s.sock" {
		t.Fatalf("%s, %s", got, l.Keyrings[0].Listen)
	}
}

func TestAReloadSharesUnchangedBackends(t *testing.T) {
	_, before := mustLoad(t, clean, nil)
	_, after := mustLoad(t,
		strings.NewReplacer("primary", "renamed", "alias/old", "alias/older").Replace(clean), before)
	old, now := before.Keyrings[0].Backends, after.Keyrings[0].Backends
	if old[0].Backend != now[0].Backend || old[1].Backend == now[1].Backend {
		t.Fatal("want the renamed backend shared and the changed one new")
	}
}

// FuzzParse demands that a file which parses is either valid or faulted by line.
func FuzzParse(f *testing.F) {
	f.Add([]byte(clean))
	for _, text := range spellings() {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		file, err := Parse(data, "/")
		if err != nil {
			if err.Error() == "" {
				t.Fatal("an empty error")
			}
			return
		}
		if file.Version != 1 {
			t.Fatalf("accepted version %d", file.Version)
		}
		for _, k := range file.Keyrings {
			for _, b := range k.Backends {
				if b.Local != nil || b.Vault != nil {
					return // Opening these would read whatever file the input names.
				}
			}
		}
		if l, err := file.Open(); err == nil {
			defer l.CloseExcept()
			if err := l.Validate(); err != nil {
				t.Fatal(err)
			}
		} else if !strings.HasPrefix(err.Error(), "line ") || strings.HasPrefix(err.Error(), "line 0") {
			t.Fatalf("no line in: %v", err)
		}
	})
}
