package private

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"os"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"filippo.io/age/plugin"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// The files in testdata are the five shares of this key, of which three make it. Never change them.
const goldenRecipient = "age18gspc9kgwaalu2m8a40tyk376awnv5aqkjyu6xkql6mlwf8yletq3sqg03"

func golden(number int) string { return fmt.Sprintf("testdata/v1.share.%d", number) }

// lineOf returns a golden share without its comments.
func lineOf(t *testing.T, number int) string {
	content, err := os.ReadFile(golden(number))
	testbed.Must(t, err)
	words := strings.Fields(string(content))
	return words[len(words)-1]
}

func save(t *testing.T, text string) string { return testbed.WriteFile(t, "saved", []byte(text)) }

func wantKeys(t *testing.T, files []string, recipients ...string) {
	t.Helper()
	keys, err := Load(files, nil)
	testbed.Must(t, err)
	if !slices.EqualFunc(keys, recipients, func(k Key, recipient string) bool { return k.Recipient() == recipient }) {
		t.Errorf("%q give %d keys, and not %q", files, len(keys), recipients)
	}
}

func freshShares(t *testing.T, count, threshold uint) (recipient string, files []string) {
	recipient, contents, err := GenerateShares(count, threshold)
	testbed.Must(t, err)
	for _, content := range contents {
		files = append(files, save(t, string(content)))
	}
	return recipient, files
}

func TestAnyThreeOfFiveSharesMakeTheKey(t *testing.T) {
	recipient, fresh := freshShares(t, 5, 3)
	sets := map[string][]string{
		recipient:       fresh,
		goldenRecipient: {golden(4), golden(1), golden(5), golden(3), golden(2)},
	}
	for recipient, all := range sets {
		for mask := uint(1); mask < 32; mask++ {
			var files []string
			for i, file := range all {
				if mask>>i&1 == 1 {
					files = append(files, file)
				}
			}
			if bits.OnesCount(mask) >= 3 {
				wantKeys(t, files, recipient)
			} else if _, err := Load(files, nil); err == nil || !strings.Contains(err.Error(), "too few") {
				t.Errorf("%q: got %v", files, err)
			}
		}
	}
	wantKeys(t, append(fresh, golden(1), golden(2), golden(3)), recipient, goldenRecipient)
}

// relabel edits a share, and mends its checksum.
func relabel(t *testing.T, number int, old, replacement string) string {
	line := lineOf(t, number)
	return save(t, withChecksum(strings.Replace(line[:len(line)-9], old, replacement, 1)))
}

func TestTheThresholdIsNotJustALabel(t *testing.T) {
	_, err := Load([]string{relabel(t, 1, ":3:1:", ":2:1:"), relabel(t, 2, ":3:2:", ":2:2:")}, nil)
	if err == nil || !strings.Contains(err.Error(), "do not make") {
		t.Errorf("got %v", err)
	}
}

func TestSharesSurviveBeingSaved(t *testing.T) {
	line := lineOf(t, 3)
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(line + "\r\n")) {
		wide = binary.LittleEndian.AppendUint16(wide, unit)
	}
	for _, text := range []string{
		line, "\ufeff# mine\r\n\r\n\t" + line + " \r\n# end", strings.ToUpper(line), string(wide),
		lineOf(t, 4) + "\r\n\ufeff" + line,
	} {
		wantKeys(t, []string{golden(1), golden(2), save(t, text)}, goldenRecipient)
	}
}

func TestEveryWrongCharacterOfAShareIsFound(t *testing.T) {
	line := lineOf(t, 3)
	for i := range len(line) {
		for _, text := range []string{line[:i], line[:i] + string(line[i]^1) + line[i+1:]} {
			if _, err := parseShare(text, ""); err == nil || !strings.Contains(err.Error(), "damaged") {
				t.Errorf("at %d: got %v", i, err)
			}
		}
	}
}

func TestEachMistakeHasItsOwnMessage(t *testing.T) {
	_, other := freshShares(t, 2, 2)
	recipient, whole, err := Generate()
	testbed.Must(t, err)
	key, line := strings.Fields(string(whole))[4], lineOf(t, 3)
	copied, cut := save(t, lineOf(t, 2)), save(t, "# mine\n"+line[:100])
	absent := plugin.EncodeIdentity("absent", []byte(key))
	for want, files := range map[string][]string{
		"it takes 3, and has 2": nil,
		"share 2 is given twice, in " + golden(2) + " and in " + copied: {copied},
		"line 2 of " + cut + ": the share is damaged":                   {cut},
		other[0] + ": a share of another key":                           {other[0]},
		other[1] + ": a share of another key":                           {other[1], golden(3)},
		"unknown version":                                               {relabel(t, 3, ":1:", ":2:")},
		"the share is damaged":                                          {relabel(t, 3, ":3:3:", ":3:0:")},
		"one was altered":                                               {golden(3), relabel(t, 4, ":3:4:", ":3:5:")},
		"is empty":                                                      {save(t, "")},
		"only comments":                                                 {save(t, "# nothing")},
		"is no AGE-SECRET-KEY":                                          {save(t, recipient)},
		"it is damaged":                                                 {save(t, key[:60])},
		"needs the program age-plugin-absent":                           {save(t, absent)},
		"plugin identity is damaged":                                    {save(t, absent[:60])},
	} {
		_, err := Load(append([]string{golden(1), golden(2)}, files...), nil)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		for _, secret := range []string{key[20:40], line[60:80], absent[30:50]} {
			if strings.Contains(fmt.Sprint(err), secret) {
				t.Errorf("%q quotes a secret", err)
			}
		}
	}
}

func TestOnlyEnoughSharesExposeAKey(t *testing.T) {
	name := strings.Split(lineOf(t, 1), ":")[2]
	_, other := freshShares(t, 2, 2)
	two := []string{golden(1), golden(2), save(t, lineOf(t, 2))}
	if got := Exposing(slices.Concat(two, other), name); len(got) > 0 {
		t.Errorf("two shares expose the key: %q", got)
	}
	three := append(slices.Clone(two), save(t, "Mine is "+lineOf(t, 5)+"."))
	if got := Exposing(slices.Concat(three, other), name); !slices.Equal(got, slices.Sorted(slices.Values(three))) {
		t.Errorf("got %q, want %q", got, three)
	}
}
