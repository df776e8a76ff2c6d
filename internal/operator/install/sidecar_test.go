package install_test

import (
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

func TestSidecarIsNotRoot(t *testing.T) {
	t.Parallel()
	sidecar := func(settings string) map[string][]byte {
		config := file(t, "{version: 1, keyrings: [{listen: /run/kms/s, "+settings+
			"backends: [{name: a, local: {keyFile: /absent/keys/a}}]}]}")
		return generate(t, "sidecar", plan.Options{ConfigFile: config, Namespace: "a"})
	}
	files := sidecar("")
	mentions(t, files["sidecar-patch.yaml"], `"runAsGroup":0,"runAsNonRoot":true,"runAsUser":65532`, `"mode":288`)
	mentions(t, files["configmap.yaml"], `socketMode: \"0666\"`)

	files = sidecar(`socketGroup: "7", socketMode: "0660", `)
	mentions(t, files["configmap.yaml"], `socketMode: \"0660\"`)
	if strings.Contains(string(files["sidecar-patch.yaml"]), "runAsUser") {
		t.Error("outside group 0, a user other than root cannot read the Secret")
	}
}
