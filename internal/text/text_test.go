package text_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

func TestReadFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	read := func(content string) (string, error) {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		data, err := text.ReadFile(path, text.KiB)
		return string(data), err
	}
	for _, saved := range []string{"é", "\xef\xbb\xbfé", "\xff\xfe\xe9\x00", "\xfe\xff\x00\xe9"} {
		if got, err := read(saved); got != "é" || err != nil {
			t.Errorf("%q reads as %q, %v", saved, got, err)
		}
	}
	if _, err := read(strings.Repeat("x", 1024)); err != nil {
		t.Error(err)
	}
	if _, err := read(strings.Repeat("x", 1025)); err == nil || !strings.Contains(err.Error(), "1 KiB") {
		t.Errorf("past the limit: %v", err)
	}
}

func TestClip(t *testing.T) {
	for given, want := range map[string]string{
		"plain é":         "plain é",
		"a\x1b[2J\nb":     `a\x1b[2J b`,
		"\u202e\xff":      `\u202e` + "\ufffd",
		"0123456789abcde": "0123456789ab…",
		"0123456789aé":    "0123456789a…",
	} {
		if got := text.Clip(given, 12); got != want {
			t.Errorf("%q gives %q, want %q", given, got, want)
		}
	}
}
