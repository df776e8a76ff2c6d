//go:build e2e && slow

package e2e_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const skewSource = `package envelope

import (
	"os"
	"time"
)

func skew() time.Duration {
	text, _ := os.ReadFile(%q)
	d, _ := time.ParseDuration(string(text))
	return d
}
`

// buildSkewable builds a gateway whose periods and dates follow a clock that is off by what setSkew says.
func buildSkewable(t *testing.T) (binary string, setSkew func(time.Duration)) {
	t.Helper()
	dir, err := filepath.Abs("../internal/envelope")
	testbed.Must(t, err)
	skewFile := testbed.WriteFile(t, "skew", nil)
	files := map[string]string{
		filepath.Join(dir, "skew.go"): testbed.WriteFile(t, "skew.go", fmt.Appendf(nil, skewSource, skewFile)),
	}
	for name, edits := range map[string]map[string]string{
		"kek.go":    {"time.Now()": "time.Now().Add(skew())"},
		"period.go": {"now.UnixNano()": "now.Add(skew()).UnixNano()", "+int64(p.Offset))": "+int64(p.Offset-skew()))"},
	} {
		path := filepath.Join(dir, name)
		files[path] = editedCopy(t, path, edits)
	}
	overlay, err := json.Marshal(map[string]any{"Replace": files})
	testbed.Must(t, err)
	binary = filepath.Join(t.TempDir(), "kms-gateway")
	shell(t, "..", nil, "go", "build", "-buildvcs=false", "-o", binary,
		"-overlay", testbed.WriteFile(t, "overlay.json", overlay), "./cmd/kms-gateway")
	return binary, func(skew time.Duration) { replaceFile(t, skewFile, []byte(skew.String())) }
}

func editedCopy(t *testing.T, path string, edits map[string]string) string {
	t.Helper()
	original, err := os.ReadFile(path)
	testbed.Must(t, err)
	source := string(original)
	for text, with := range edits {
		if n := strings.Count(source, text); n != 1 {
			t.Fatalf("%s has %q %d times, not once; adapt buildSkewable", path, text, n)
		}
		source = strings.Replace(source, text, with, 1)
	}
	return testbed.WriteFile(t, filepath.Base(path), []byte(source))
}
