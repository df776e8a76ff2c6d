package rewrap

import (
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestWhatTheCanaryTells(t *testing.T) {
	t.Parallel()
	const kms = "k8s:enc:kms:v2:a:"
	by := func(resource, prefix string) servermetrics.Writer {
		return servermetrics.Writer{Resource: resource, Prefix: prefix}
	}
	for name, tc := range map[string]struct {
		added    servermetrics.Writes
		resource string
		refused  bool
	}{
		"encrypted":                   {servermetrics.Writes{by(secrets, kms): 1, by("events", ""): 9}, secrets, false},
		"identity":                    {servermetrics.Writes{by(secrets, ""): 1, by("pods", kms): 9}, secrets, true},
		"identity, for other work":    {servermetrics.Writes{by(secrets, ""): 1}, "pods", true},
		"reloaded meanwhile":          {servermetrics.Writes{by(secrets, ""): 1, by(secrets, kms): 1}, secrets, true},
		"not covered":                 {nil, secrets, true},
		"not covered, for other work": {nil, "pods", false},
		"old server, encrypted":       {servermetrics.Writes{by("", kms): 1, by("", ""): 9}, secrets, false},
		"old server, identity":        {servermetrics.Writes{by("", ""): 1}, secrets, true},
	} {
		if err := judgeCanary(tc.added, []string{tc.resource}); (err != nil) != tc.refused {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAPlaceHoldsOnlyForTheSameWorkAndKey(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		change func(*scope)
		keyID  string
		want   string
	}{
		"same":      {func(*scope) {}, "k", "token"},
		"key":       {func(*scope) {}, "k2", ""},
		"cluster":   {func(s *scope) { s.Server = "b" }, "k", ""},
		"force":     {func(s *scope) { s.Force = true }, "k", ""},
		"namespace": {func(s *scope) { s.Namespace = "n" }, "k", ""},
		"resources": {func(s *scope) { s.Resources = []string{"pods"} }, "k", ""},
	} {
		path, work := filepath.Join(t.TempDir(), "state"), scope{Server: "a", Resources: []string{"secrets"}}
		begin := func(keyID string) *state {
			s, err := loadState(path, work)
			testbed.Must(t, err)
			_, err = s.begin([]string{keyID})
			testbed.Must(t, err)
			return s
		}
		testbed.Must(t, begin("k").advance("token"))
		c.change(&work)
		if got := begin(c.keyID).resume(); got != c.want {
			t.Errorf("%s: resumes at %q, want %q", name, got, c.want)
		}
	}
}
