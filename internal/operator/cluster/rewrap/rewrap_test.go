package rewrap

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestWhatARunCoversOrRefuses(t *testing.T) {
	t.Parallel()
	ours := cluster.Writer{Kind: cluster.KMSv2, Ours: true}
	plain, static := cluster.Writer{Kind: cluster.Identity}, cluster.Writer{Kind: "aescbc"}
	only := func(names ...string) Options { return Options{Resources: names} }
	mixed := cluster.Writers{"secrets": ours, "pods": static}
	for name, c := range map[string]struct {
		writers cluster.Writers
		options Options
		want    string
	}{
		"all of the file":   {cluster.Writers{"secrets": ours, "pods": ours}, Options{}, "[pods secrets] <nil>"},
		"an exception":      {cluster.Writers{"events": plain, "*.*": ours}, Options{}, "[*.* secrets] <nil>"},
		"asked for by name": {cluster.Writers{"events": plain, "*.*": ours}, only("events"), "--allow-plaintext"},
		"a narrower name":   {cluster.Writers{"*.*": ours}, only("*.apps"), "[*.apps] <nil>"},
		"a wider name":      {cluster.Writers{"secrets": ours}, only("*.*"), "[secrets] <nil>"},
		"an empty wildcard": {mixed, only("*.apps"), "encrypts nothing"},
		"not covered":       {mixed, only("configmaps"), "does not cover configmaps"},
		"no Secrets":        {cluster.Writers{"pods": ours}, Options{}, "does not cover secrets"},
		"identity":          {cluster.Writers{"secrets": plain}, Options{AllowOtherProvider: true}, "in the clear"},
		"identity for all":  {cluster.Writers{"*.*": plain}, Options{}, "--allow-plaintext"},
		"identity, allowed": {cluster.Writers{"secrets": plain}, Options{AllowPlaintext: true}, "[secrets] <nil>"},
		"static":            {mixed, Options{AllowPlaintext: true}, "pods through aescbc"},
		"static, allowed":   {mixed, Options{AllowOtherProvider: true}, "[pods secrets] <nil>"},
		"static, left out":  {mixed, only("secrets"), "[secrets] <nil>"},
		"the rewrapper":     {mixed, Options{OursOnly: true}, "[secrets] <nil>"},
	} {
		if got := fmt.Sprint(choose(c.writers, c.options)); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAListThatIsCutShortIsNoLastPage(t *testing.T) {
	t.Parallel()
	const list = `{"items":[{"metadata":{"name":"a"},"data":{"k":"private"}}],"metadata":{"continue":"more"}}`
	for end := range len(list) {
		if _, err := readPage(strings.NewReader(list[:end])); err == nil || strings.Contains(err.Error(), "private") {
			t.Errorf("%s: got %v", list[:end], err)
		}
	}
	p, err := readPage(strings.NewReader(list))
	if err != nil || p.Continue != "more" || len(p.objects) != 1 || p.objects[0].name != "a" {
		t.Errorf("got %+v and %v", p, err)
	}
}

func TestAPlaceHoldsOnlyForTheSameWorkAndKey(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		change func(*scope)
		want   string
	}{
		"same":      {func(*scope) {}, "token"},
		"key":       {func(s *scope) { s.KeyIDs = []string{"k2"} }, ""},
		"cluster":   {func(s *scope) { s.Server = "b" }, ""},
		"force":     {func(s *scope) { s.Force = true }, ""},
		"namespace": {func(s *scope) { s.Namespace = "n" }, ""},
		"resources": {func(s *scope) { s.Resources = []string{"pods"} }, ""},
	} {
		path := filepath.Join(t.TempDir(), "state")
		work := scope{Server: "a", Resources: []string{"secrets"}, KeyIDs: []string{"k"}}
		begin := func() *state {
			s, err := loadState(path)
			testbed.Must(t, err)
			_, err = s.begin(cluster.Place{}, nil, work)
			testbed.Must(t, err)
			return s
		}
		testbed.Must(t, begin().advance(cluster.Place{Resource: "secrets", Continue: "token"}))
		c.change(&work)
		if got := begin().resume("secrets"); got != c.want {
			t.Errorf("%s: resumes at %q, want %q", name, got, c.want)
		}
	}
}
