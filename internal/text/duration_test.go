package text_test

import (
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

func TestDurationsTakeDays(t *testing.T) {
	for given, want := range map[string]time.Duration{"60d": 1440 * time.Hour, "1d12h": 36 * time.Hour, "90s": 90e9} {
		got, err := text.ParseDuration(given)
		again, _ := text.ParseDuration(text.FormatDuration(got))
		if err != nil || got != want || again != want {
			t.Errorf("%s is %v, and then %v: %v", given, got, again, err)
		}
	}
	for _, bad := range []string{"", "d", "60", "-1d", "1.5d", "1d-1h", "1d1d", "1d5", "999999d", "60days"} {
		if got, err := text.ParseDuration(bad); err == nil {
			t.Errorf("%q is %v", bad, got)
		}
	}
}
