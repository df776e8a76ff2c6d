package servermetrics

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

func TestOnlyEachProvidersNewestKeyCounts(t *testing.T) {
	t.Parallel()
	view, err := Parse(strings.NewReader(
		statusMetric + `{key_id_hash="new",provider_name="a"} 1.7e+09` + "\n" +
			statusMetric + `{key_id_hash="old",provider_name="a"} 1.6e+09` + "\n" +
			statusMetric + `{key_id_hash="other",provider_name="b\",c"} 1.5e+09` + "\n"))
	want := map[string]string{"a": "new", `b",c`: "other"}
	if err != nil || !maps.Equal(view.KeyIDHashes, want) {
		t.Errorf("got %+v, %v", view, err)
	}
}

func TestOnlyAReloadThatSucceededCounts(t *testing.T) {
	t.Parallel()
	view, err := Parse(strings.NewReader(
		reloadedMetric + `{status="success"} 20` + "\n" + reloadedMetric + `{status="failure"} 30` + "\n" +
			configMetric + `{hash="sha256:1"} 1` + "\n" + startMetric + " 10.5\n"))
	if err != nil || view.Reloaded.Unix() != 20 || view.ConfigHash != "sha256:1" || view.Started != 10.5 {
		t.Errorf("got %+v, %v", view, err)
	}
}

func TestOnlyWritesThatSucceededCount(t *testing.T) {
	t.Parallel()
	line := func(status, direction string) string {
		return transformMetric + `{resource="secrets",status="` + status + `",transformation_type="` + direction +
			`",transformer_prefix="k8s:enc:kms:v1:a:"} 2` + "\n"
	}
	view, err := Parse(strings.NewReader(
		line("OK", "to_storage") + line("Unknown", "to_storage") + line("OK", "from_storage")))
	if err != nil || !maps.Equal(view.Writes, Writes{{Resource: "secrets", Prefix: "k8s:enc:kms:v1:a:"}: 2}) {
		t.Errorf("got %+v, %v", view, err)
	}
}

func TestARefusalKeepsItsCause(t *testing.T) {
	t.Parallel()
	for body, want := range map[string]string{
		`{"kind": "Status", "reason": "Forbidden", "message": "user a cannot get it"}`: "user a cannot get it",
		"<h1>A proxy's page</h1>": "/metrics answers 403 Forbidden",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, body, http.StatusForbidden)
		}))
		t.Cleanup(server.Close)
		api, err := rest.UnversionedRESTClientFor(dynamic.ConfigFor(&rest.Config{Host: server.URL}))
		if err != nil {
			t.Fatal(err)
		}
		if _, err := Read(t.Context(), api); !apierrors.IsForbidden(err) || err.Error() != want {
			t.Errorf("got %v, want Forbidden and %q", err, want)
		}
	}
}
