package doctor

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

func TestSidecarPortIsNotTriedHere(t *testing.T) {
	t.Parallel()
	for hostNetwork, want := range map[bool]verdict.Result{true: verdict.OK, false: verdict.Warn} {
		pod := &corev1.PodSpec{HostNetwork: hostNetwork}
		c := cluster{
			gateway: &gateway.Config{HealthAddress: "127.0.0.1:0"},
			server:  &container{pod: pod},
			plugin:  &container{pod: pod},
		}
		if got := c.checkHost(t.Context(), time.Second); len(got) != 1 || got[0].Result != want {
			t.Errorf("with hostNetwork %v: %v", hostNetwork, got)
		}
	}
}
