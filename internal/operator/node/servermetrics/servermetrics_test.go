package servermetrics

import (
	"maps"
	"strings"
	"testing"
)

func TestOnlyEachProvidersNewestKeyCounts(t *testing.T) {
	t.Parallel()
	view, err := Parse(strings.NewReader(
		statusMetric + `{key_id_hash="new",provider_name="a"} 1.7e+09` + "\n" +
			statusMetric + `{key_id_hash="old",provider_name="a"} 1.6e+09` + "\n" +
			statusMetric + `{key_id_hash="other",provider_name="b\",c"} 1.5e+09` + "\n"))
	want := map[string]string{"a": "new", `b",c`: "other"}
	if err != nil || view.UsesV1 || !view.UsesV2 || !maps.Equal(view.KeyIDHashes, want) {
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
	encrypted, plaintext := view.Writes.Of("secrets")
	if err != nil || encrypted != 2 || plaintext != 0 || !view.UsesV1 {
		t.Errorf("got %+v, %v", view, err)
	}
}
