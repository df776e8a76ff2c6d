// Package text reads text as people save it, and makes others' text safe to show.
package text

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"

	encodings "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limit is the most bytes that an input may have.
type Limit int64

// The units of a Limit.
const (
	KiB Limit = 1 << 10
	MiB Limit = 1 << 20
)

func (l Limit) String() string {
	if l%MiB == 0 {
		return fmt.Sprintf("%d MiB", l/MiB)
	}
	return fmt.Sprintf("%d KiB", l/KiB)
}

// Decode returns data as UTF-8, going by its byte order mark if it has one.
func Decode(data []byte) ([]byte, error) {
	decoded, _, err := transform.Bytes(encodings.BOMOverride(transform.Nop), data)
	return decoded, err
}

// ReadRaw returns a file's bytes. It stops reading at the limit, and refuses the file.
func ReadRaw(path string, limit Limit) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if err == nil && len(data) > int(limit) {
		return nil, fmt.Errorf("%s is larger than %v, the limit for this kind of file; check that it is the right one",
			path, limit)
	}
	return data, err
}

// ReadFile returns a file's text as UTF-8.
func ReadFile(path string, limit Limit) ([]byte, error) {
	data, err := ReadRaw(path, limit)
	if err != nil {
		return nil, err
	}
	return Decode(data)
}

// Printable returns s as one line of valid UTF-8 that cannot steer a terminal.
func Printable(s string) string {
	var clean strings.Builder
	for _, r := range s {
		switch {
		case unicode.IsSpace(r):
			clean.WriteByte(' ')
		case unicode.IsPrint(r):
			clean.WriteRune(r)
		default:
			clean.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return clean.String()
}

// IsPrintable reports whether Printable leaves s as it is.
func IsPrintable(s string) bool { return Printable(s) == s }

// Clip is Printable for the first limit bytes of s.
func Clip(s string, limit int) string {
	clean := Printable(s[:min(len(s), limit+1)])
	if len(clean) <= limit {
		return clean
	}
	return strings.ToValidUTF8(clean[:limit], "") + "…"
}
