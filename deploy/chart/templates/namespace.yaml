{{- /* "helm template" sees no cluster, so it cannot tell that the namespace is new, and leaves it out. */}}
{{- if and .Values.createNamespace (lookup "v1" "Namespace" "" "kube-system") }}
{{- with lookup "v1" "Namespace" "" .Values.namespace }}
{{- $owner := or .metadata.annotations dict }}
{{- if or (ne (get $owner "meta.helm.sh/release-name") $.Release.Name)
  (ne (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- fail "the namespace exists and is not this release's; set namespace to a new one, or createNamespace to false" }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ toJson .Values.namespace }}
  # Others may have put things in it by the time of an uninstall.
  annotations: {helm.sh/resource-policy: keep}
  labels:
    # The agent needs the host's network and the socket's directory.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
{{- if .Values.server }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kms-gateway-kubeconfig
  namespace: {{ toJson .Values.namespace }}
data:
  # It holds no secret: each pod finds its own token there.
  kubeconfig: |
    apiVersion: v1
    kind: Config
    current-context: pod
    contexts:
      - {name: pod, context: {cluster: pod, user: pod}}
    clusters:
      - name: pod
        cluster:
          server: {{ toJson .Values.server }}
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: pod
        user:
          tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
{{- end }}
