# docs/install.md explains these. "kms-gatewayctl manifests agent" has the same defaults.

# The gateway's image, as in REGISTRY/kms-gateway:TAG. Required.
image: ""
# The workloads' own namespace. Install the release itself in another, such as kube-system.
namespace: kms-gateway
# If false, and with "helm template", the namespace must exist, and allow privileged pods.
createNamespace: true
# The gateway's socket on each control-plane node: a path, or @name.
socket: /var/run/kmsplugin/socket.sock
# The file that the API server reads, on each control-plane node. The agent mounts its directory,
# or under kOps and Talos the file alone.
encryptionConfig: /etc/kubernetes/encryption/config.yaml
# Each node's own API server. Under kOps the port is 443.
nodeServer: https://127.0.0.1:6443
# The cluster's URL, where pods get no KUBERNETES_SERVICE_HOST.
server: ""

rewrap:
  enabled: false
  # All that the gateway writes, named as in the EncryptionConfiguration, such as '*.*'. The rights follow this.
  resources: [secrets]
  # How long the cluster must have been converged, such as 5m. If empty, the program's default.
  settle: ""
  # The number of API servers, where they hold no identity Leases.
  apiServers: 0

# These two need the Prometheus Operator. The labels are those that your Prometheus selects by.
prometheusRule:
  enabled: false
  labels: {}
podMonitor:
  enabled: false
  labels: {}
  # The port of the gateways' --metrics-address, which must not be on loopback.
  gatewayPort: 8083

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
