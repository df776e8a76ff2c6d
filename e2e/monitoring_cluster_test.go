//go:build e2e

package e2e_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// One gateway is scraped as that of two clusters, of which only "mended" has a rewrapper.
const twoClusterJobs = `
  - job_name: kms-gateway
    static_configs: [{targets: [%[1]q], labels: {cluster: mended}}, {targets: [%[1]q], labels: {cluster: other}}]
  - job_name: kms-gateway-rewrap
    static_configs: [{targets: [%[2]q], labels: {cluster: mended}}]`

func TestClusterPanelsAndAlertsOnRealPrometheus(t *testing.T) {
	t.Parallel()
	s := startServices(t)
	ring := s.ring()
	ring.ProbeInterval, ring.RotationPeriod = "1s", "60d"
	s.aws.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.ServerError())
	n := startWithStateDir(t, s.aws.Env(), ring, t.TempDir()+"/state")
	n.AwaitSlots(1)
	n.Seal()
	rewrapperAddress := testbed.FreeAddress(t)
	p := startPrometheusWithJobs(t, fmt.Sprintf(twoClusterJobs, n.Health, rewrapperAddress))
	s.aws.ClearFaults()
	n.AwaitSlots(2)

	file := testbed.EncryptionConfig(t, "v2", n.Socket)
	api := startAPIServer(t, startEtcd(t), file)
	api.makeRoomForReports()
	testbed.Must(t, api.createSecret("first"))
	p.await(`count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots"}) == 2`)

	// Pending counts here: promtool tests the delays.
	p.await(`ALERTS{alertname="KMSGatewayNoRewrapLeader"}`)
	ctl, kubeconfig := testbed.Binary(t, "kms-gatewayctl"), "--kubeconfig="+api.kubeconfig()
	testbed.Start(t, ctl, []string{
		"rewrap", "--watch", kubeconfig, "--settle=1s", "--interval=1s", "--metrics-address=" + rewrapperAddress,
	}, nil)
	p.await(`ALERTS{alertname="KMSGatewayClusterNotConverged"}`)
	p.await(`ALERTS{alertname="KMSGatewayRewrapOverdue"}`)
	testbed.Start(t, ctl, []string{
		"agent", kubeconfig, "--socket=" + n.Socket, "--encryption-config=" + file, "--interval=2s",
	}, nil)
	p.await(`kms_gateway_rewrap_runs_total{result="complete"} > 0`)
	p.await(`kms_gateway_rewrap_objects_done > 0`)
	p.await(`absent(ALERTS{cluster="mended"})`)
	p.await(`ALERTS{cluster="other", alertname="KMSGatewayWroteWithFewerSlots"}`)

	stop := testbed.Traffic(t, 1, 50*time.Millisecond, func() error { return n.RoundTrip(t.Context()) })
	for _, query := range append(dashboardQueries(t, "mended"), namedMetrics(t)...) {
		p.await(query)
	}
	stop()
	for _, query := range dashboardQueries(t, "nowhere") {
		values, err := p.query(query)
		if err != nil || len(values) > 0 {
			t.Errorf("for a cluster that does not exist, %s gives %v, %v", query, values, err)
		}
	}
}
