package doctor

import (
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestClusterDNSIsAFaultOnlyOnANode(t *testing.T) {
	t.Parallel()
	flag := "--config=" + testbed.WriteFile(t, "config.yaml", []byte(`{version: 1, healthAddress: "", stateDir: s,
		keyrings: [{listen: "`+testbed.SocketPath(t)+`", backends: [
		{name: v, vault: {address: "https://vault.ns.svc", key: k, tokenFile: absent}}]}]}`))
	wantFaults(t, examine(t, Options{}, flag), "fail credentials, warn cold-start", "cluster DNS")

	hosted := strings.NewReplacer(strings.Split("hostNetwork: true||"+sidecar, "|")...).Replace(server)
	wantFaults(t, examine(t, Options{APIServerManifest: testbed.WriteFile(t, "pod.yaml", []byte(hosted))}, flag),
		"fail credentials, warn directory, warn encryption-config")
}
