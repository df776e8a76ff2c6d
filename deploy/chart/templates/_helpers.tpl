{{/*
"kms-gatewayctl manifests agent" makes the same objects as namespace.yaml, agent.yaml and rewrapper.yaml,
but for the Namespace.
Change internal/operator/install/targets/workloads.go with them.
Every value goes through toJson, so that it stays text.
*/}}

{{/* An argument, in which the kubelet is to expand no $(VAR). */}}
{{- define "kms-gateway.arg" }}{{ . | replace "$" "$$" | toJson }}{{ end }}

{{/* The ServiceAccount "name" in "namespace". */}}
{{- define "kms-gateway.account" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ toJson .namespace }}
{{- end }}

{{/*
A binding for the ServiceAccount "name" in "namespace", and then its role, up to the rules. Both are in the
namespace "in", or cluster-wide if that is empty.
*/}}
{{- define "kms-gateway.grant" }}
{{- $kind := "ClusterRole" }}
{{- if .in }}{{ $kind = "Role" }}{{ end }}
{{- $role := printf "%s:%s" .name .namespace | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role }}
  {{- with .in }}
  namespace: {{ toJson . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ toJson .namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $role }}
  {{- with .in }}
  namespace: {{ toJson . }}
  {{- end }}
{{- end }}
