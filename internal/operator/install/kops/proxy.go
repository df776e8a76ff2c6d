package kops

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// proxyNotes tells of an egressProxy, which kOps gives only to its own pods. It is not set
// unasked, since a KMS that is reached directly today may be out of the proxy's reach.
func (s *spec) proxyNotes(pod *corev1.Pod) []string {
	isProxy := func(v corev1.EnvVar) bool { return strings.EqualFold(v.Name, "https_proxy") }
	if get(s.cluster, "egressProxy", "httpProxy", "host").Value == "" ||
		slices.ContainsFunc(pod.Spec.Containers[0].Env, isProxy) {
		return nil
	}
	return []string{"kOps does not give egressProxy to the gateway. If the KMS is behind that proxy, set HTTPS_PROXY " +
		"and NO_PROXY, with the metadata address, in the env of the file asset " + plan.Name + "."}
}
