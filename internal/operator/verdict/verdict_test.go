package verdict_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

func TestOnlyEvidenceMakesAYes(t *testing.T) {
	seen, against, missing := []string{"seen"}, []string{"against"}, []string{"missing"}
	for name, c := range map[string]struct {
		v    verdict.Verdict
		want verdict.Answer
	}{
		"silence":          {verdict.Verdict{}, verdict.Unknown},
		"evidence":         {verdict.Verdict{Seen: seen}, verdict.Yes},
		"a gap":            {verdict.Verdict{Seen: seen, Missing: missing}, verdict.Unknown},
		"a no beats a gap": {verdict.Verdict{Seen: seen, Against: against, Missing: missing}, verdict.No},
	} {
		if got := c.v.Answer(); got != c.want || (c.v.Err() == nil) != (c.want == verdict.Yes) {
			t.Errorf("%s: got %s and error %v, want %s", name, got, c.v.Err(), c.want)
		}
		whole := verdict.Verdict{Seen: []string{"other"}}
		whole.Join(c.v)
		if got := whole.Answer(); got != c.want {
			t.Errorf("%s, joined to a yes: got %s, want %s", name, got, c.want)
		}
	}
}
