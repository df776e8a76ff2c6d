package install_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile/startup"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// wantStart demands that the API server would take a generated file, if it is an EncryptionConfiguration.
func wantStart(t *testing.T, name string, data []byte) {
	t.Helper()
	if !strings.HasPrefix(name, "encryption-config") {
		return
	}
	if refusals, err := startup.Refusals(data, false); err != nil || len(refusals) > 0 {
		t.Errorf("the API server would refuse %s: %v, %v", name, refusals, err)
	}
}

func TestAFileThatTheAPIServerRefusesIsRefused(t *testing.T) {
	t.Parallel()
	masked := encryption(t, "{resources: ['*.*'], providers: [{identity: {}}]}, "+
		"{resources: [secrets], providers: [{identity: {}}]}")
	_, err := install.Generate("static-pod", plan.Options{Key: key, Image: "i", EncryptionConfigFile: masked})
	testbed.Must(t, testbed.Mentions(fmt.Sprint(err), "would not start", "masked"))
}

func TestNotesOnWhatStandsInTheWay(t *testing.T) {
	t.Parallel()
	o := plan.Options{Image: "i", ConfigFile: file(t, `{version: 1, keyrings: [{listen: /run/kms/s, backends: [
		{name: v, vault: {address: "https://vault.ns.svc", key: k, tokenFile: /etc/kms/token}}]}]}`)}
	node, err := install.Generate("static-pod", o)
	testbed.Must(t, err)
	testbed.Must(t, testbed.Mentions(fmt.Sprint(node.Notes), "cluster DNS"))
	o.Namespace = "a"
	hosted, err := install.Generate("sidecar", o)
	testbed.Must(t, err)
	notes := fmt.Sprint(hosted.Notes)
	if strings.Contains(notes, "cluster DNS") || !strings.Contains(notes, "remove its") {
		t.Errorf("a sidecar's notes are %s", notes)
	}
}

func TestSidecarMovesTheDefaultStateDirOutOfTheWay(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ socket, token, want string }{
		{"/var/lib/kms-gateway/s", "/etc/kms/t", "/state/kms-gateway"},
		{"/var/lib/s", "/etc/kms/t", "/state/kms-gateway"},
		{"/run/kms/s", "/var/lib/kms-gateway/t", "/state/kms-gateway"},
		{"/run/kms/s", "/var/lib/t", "/state/kms-gateway"},
		{"/var/lib/kms/s", "/etc/kms/t", "/var/lib/kms-gateway"},
	} {
		config := file(t, fmt.Sprintf(`{version: 1, keyrings: [{listen: %s, backends: [
			{name: v, vault: {address: "https://vault.example", key: k, tokenFile: %s}}]}]}`, c.socket, c.token))
		files := generate(t, "sidecar", plan.Options{ConfigFile: config, Namespace: "a"})
		testbed.Must(t, testbed.Mentions(string(files["configmap.yaml"]), "stateDir: "+c.want+"\n"))
	}
}
