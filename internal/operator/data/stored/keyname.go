package stored

import (
	"bytes"
	"crypto/aes"
	"regexp"
	"unicode/utf8"
)

// A key of aescbc, aesgcm or secretbox may have colons in its name, and nothing marks the colon that ends it.
// So Parse splits at the first, and only the key that opens a value settles its name.

// Under returns the ciphertext of a value that may be under the key of this name, as the API server splits it.
func (v Value) Under(keyName string) (ciphertext []byte, ok bool) {
	rest, ok := bytes.CutPrefix([]byte(keyName+":"), []byte(v.Name+":"))
	if !ok {
		return nil, false
	}
	return bytes.CutPrefix(v.Data, rest)
}

// KeyNames returns every name that the key of aescbc, aesgcm or secretbox may have, the shortest first.
func (v Value) KeyNames() []string {
	names := []string{v.Name}
	for at := 0; at < len(v.Data); {
		r, size := utf8.DecodeRune(v.Data[at:])
		// A name comes from YAML or JSON, so it is valid text.
		if r == utf8.RuneError && size == 1 {
			break
		}
		if r == ':' {
			names = append(names, v.Name+":"+string(v.Data[:at]))
		}
		at += size
	}
	return names
}

// nameTail is text that ciphertext begins with about twice in a million values. The end of a timestamp is such text.
var nameTail = regexp.MustCompile(`^:[\w.:+-]{6,}$`)

// LikelyKeyName picks one of KeyNames to show. No verdict may rest on it.
func (v Value) LikelyKeyName() string {
	likely := v.Name
	for _, name := range v.KeyNames()[1:] {
		ciphertext, _ := v.Under(name)
		wholeBlocks := len(ciphertext)%aes.BlockSize == 0
		if v.Provider == AESCBC && wholeBlocks || v.Provider != AESCBC && nameTail.MatchString(name[len(v.Name):]) {
			likely = name
		}
	}
	return likely
}
