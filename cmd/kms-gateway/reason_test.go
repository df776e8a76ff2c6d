package main_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestStatusHealthAndMetricsGiveOneReason(t *testing.T) {
	t.Parallel()
	for reason, harm := range map[string]func(*cloud){
		"access_denied": func(c *cloud) { c.Deny(fakeaws.NodeRole, fakeaws.Encrypt, fakeaws.Decrypt) },
		"key_disabled":  func(c *cloud) { c.SetKeyState(c.key, fakeaws.Disabled) },
		"key_not_found": func(c *cloud) { c.SetKeyState(c.key, fakeaws.Deleted) },
		"throttled":     func(c *cloud) { c.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Throttle()) },
		"unreachable":   func(c *cloud) { c.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Reset()) },
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			c := newCloud(t)
			harm(c)
			primary := awsBackend("primary", c.key.ARN)
			primary.OnAccessDenied = "wait"
			n := c.node(testbed.Ring(primary))
			n.Await("gives the reason", n.Unhealthy("\n  reason: "+reason+"\n"))
			testbed.Must(t, n.Gauge(1, "kms_gateway_backend_failing", "backend=primary", "reason="+reason))
			status, err := admin.GetStatus(t.Context(), n.Socket)
			testbed.Must(t, err)
			if status.GetReason() != reason || status.GetBackends()[0].GetReason() != reason {
				t.Errorf("the status is %v", status)
			}
		})
	}
}
