// Package plan holds what all targets share: the gateway's config, its pod,
// the EncryptionConfiguration steps and the IAM statements.
package plan

import (
	"github.com/kmsgateway/kms-gateway/internal/operator/install/aep"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// ReadManifest reads a file of Kubernetes objects, or a kOps spec, within the limit for those.
func ReadManifest(name string) ([]byte, error) { return text.ReadFile(name, 4*text.MiB) }

// Options are the flags of "kms-gatewayctl manifests", field for flag.
type Options struct {
	// Key is an AWS key to serve. It excludes ConfigFile.
	Key string
	// Format goes with Key. By default it is direct in place of another plugin, and otherwise envelope.
	Format string
	// EncryptionContext goes with Key.
	EncryptionContext map[string]string
	ConfigFile        string
	// KeyCache adds keyCacheDir to an envelope config that has none.
	KeyCache bool
	Image    string
	// OTLPEndpoint is the URL that receives traces and metrics.
	OTLPEndpoint string
	// MetricsAddress is HOST:PORT for the health paths and /metrics.
	MetricsAddress string
	// EncryptionConfigFile is the path of the cluster's present EncryptionConfiguration, or empty if it has none.
	EncryptionConfigFile string
	// EncryptionUnknown says why nobody knows whether it has one. No plan is made then.
	EncryptionUnknown error
	// RunningAEP is what this node's aws-encryption-provider serves, if one was seen.
	RunningAEP []aep.Socket
	// Encrypt is what a cluster that has none is to encrypt, beside Secrets.
	Encrypt []string
	// KMSVersion is the API that writes: "v1", or by default "v2".
	KMSVersion string
	// ClusterFile is the path of a kOps spec, or of a kubeadm config, to merge into.
	ClusterFile string
	// RoleARNs are the IAM roles whose credentials the gateway starts with.
	RoleARNs []string
	// KubernetesVersion goes into a kubeadm config.
	KubernetesVersion string

	// Namespace and ServiceAccount name a sidecar's identity. Namespace also limits a rewrap Job,
	// and is the agent's own.
	Namespace, ServiceAccount string
	// OIDCProvider is the ARN of the management cluster's IAM OIDC provider.
	OIDCProvider string
	// PolicyARNs are managed policies for kOps to attach, in place of an inline one.
	PolicyARNs []string
	// Kube2IAMRole is the role that kube2iam gives a sidecar, in place of IRSA.
	Kube2IAMRole string
	// Agent adds the agent to a hosted API server's pod.
	Agent bool
	// KubeconfigSecret is SECRET/KEY, and EncryptionVolume is VOLUME/FILE. That agent reads both.
	KubeconfigSecret, EncryptionVolume string

	// Resources are what a rewrap Job or the rewrapper rewrites: by default, what the file encrypts.
	Resources []string
	// ReportsNamespace is where the Job finds the agents' reports.
	ReportsNamespace string
	// Force has the Job write objects that are not stale.
	Force bool
	// Server is the API server's URL, for a pod that gets no KUBERNETES_SERVICE_HOST.
	Server string

	// Socket is the gateway's, and NodeServer the URL of a node's own API server, for the agent.
	Socket, NodeServer string
	// NodeEncryptionConfig is the path of the EncryptionConfiguration on each node.
	NodeEncryptionConfig string
	// Rewrap adds the rewrapper to the agent.
	Rewrap bool
	// Settle is a duration, such as "3m". It and APIServers are the rewrapper's flags.
	Settle     string
	APIServers int
}
