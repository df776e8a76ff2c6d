package stored_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

func TestPrefixesAreFoundFromTheKeys(t *testing.T) {
	t.Parallel()
	for keys, want := range map[string]string{
		"/registry/secrets/a/b /registry/namespaces/a":             "[/registry]",
		"/eu/prod/events/a/b.17":                                   "[/eu/prod]",
		"/secrets/a/b":                                             "[/]",
		"/one/pods/a/b /one-more/pods/a/b /one/inner/pods/a/b":     "[/one /one-more /one/inner]",
		"/kubernetes.io/secrets/a/b /openshift.io/routes/a/b":      "[/kubernetes.io /openshift.io]",
		"/r/secrets/namespaces/b /r/services/specs/secrets/b":      "[/r]",
		"/r/pods/a/b /r/ingress/ranges/b":                          "[/r]",
		"/r/pods/a/b /r/example.com/secrets/a/b /r/a.b/c/events/d": "[/r]",
		"compact_rev_key":                                          "[]",
	} {
		var finder stored.PrefixFinder
		finder.Add("/calico/v3/pods/a/b", []byte(`{"kind":"Pod","apiVersion":"projectcalico.org/v3"}`))
		for key := range strings.FieldsSeq(keys) {
			finder.Add(key, []byte("k8s\x00"))
		}
		if got := fmt.Sprint(finder.Prefixes()); got != want {
			t.Errorf("%s gave %s, want %s", keys, got, want)
		}
	}
}

func TestAResourceHasItsGroupAndTheShortNameStillMeansIt(t *testing.T) {
	t.Parallel()
	for path, want := range map[string][2]string{
		"deployments/shop/web":      {"deployments.apps/shop/web", "deployments/shop/web"},
		"ingress/shop/web":          {"ingresses.networking.k8s.io/shop/web", "ingresses/shop/web"},
		"services/endpoints/a/web":  {"endpoints/a/web", "endpoints/a/web"},
		"example.com/deployments/a": {"deployments.example.com/a", "deployments.example.com/a"},
	} {
		_, got := stored.DefaultPrefix.Name("/registry/" + path)
		if got != want[0] || !stored.Means(want[0], got) || !stored.Means(want[1], got) {
			t.Errorf("%s is %s, want %q", path, got, want)
		}
	}
	if stored.Means("deployments/a", "deployments.example.com/a") ||
		stored.Means("secrets/a/jobs", "secrets/a/jobs.batch") {
		t.Error("a name means another object")
	}
}

func TestAKeyIsNamedUnderItsLongestPrefix(t *testing.T) {
	t.Parallel()
	prefixes := stored.Prefixes{"/a/b", "/a"}
	for key, want := range map[string]string{
		"/a/b/secrets/n/x": "secrets/n/x", "/a/minions/x": "nodes/x", "/ab/secrets/n/x": "/ab/secrets/n/x",
	} {
		if _, got := prefixes.Name(key); got != want {
			t.Errorf("%s is %s, want %s", key, got, want)
		}
	}
	if got := fmt.Sprint(prefixes.Without("a/")); got != "[/a/b]" {
		t.Errorf("a/ misses %s", got)
	}
}
