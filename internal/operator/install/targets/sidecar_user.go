package targets

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const sidecarUser = 65532

// setSidecarUser keeps the gateway from being root, which a pod with runAsNonRoot refuses.
// A Secret's files belong to group 0, or to the pod's fsGroup, which every container is in.
// Setting fsGroup here would change the API server's own volumes.
func setSidecarUser(p *plan.Plan, c *corev1.SecurityContext) {
	group := cmp.Or(c.RunAsGroup, new(int64))
	if *group != 0 && len(p.NamedFiles()) > 0 {
		p.Notes = append(p.Notes, "With socketGroup, only root can read the files from Secrets, so the gateway "+
			"stays root. If the pod sets runAsNonRoot, remove socketGroup and socketMode from the config.")
		return
	}
	c.RunAsNonRoot = new(true)
	c.RunAsUser = new(int64(sidecarUser))
	c.RunAsGroup = group
}
