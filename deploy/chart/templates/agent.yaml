{{- $name := "kms-gateway-agent" }}
{{- $namespace := .Values.namespace }}
{{- $socketIsFile := hasPrefix "/" .Values.socket }}
{{- /* An upgrade with --reuse-values may lack this value. */}}
{{- $file := or .Values.encryptionConfig "/etc/kubernetes/encryption/config.yaml" }}
{{- /* A mount of the file itself would not follow a rename. If it is absent, the agent starts and says so. */}}
{{- $mount := dict "path" (dir $file) "type" "DirectoryOrCreate" }}
{{- /* Talos and kOps keep the API server's keys beside the file, and never rename it. Talos's kubelet cannot see it. */}}
{{- if eq (dir $file) "/system/secrets/kubernetes/kube-apiserver" }}
{{- $mount = dict "path" $file }}
{{- else if hasSuffix "/srv/kubernetes/kube-apiserver" (dir $file) }}
{{- $mount = dict "path" $file "type" "File" }}
{{- end }}
{{- template "kms-gateway.account" dict "name" $name "namespace" $namespace }}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" $namespace }}
rules:
  # A report is named after its node, so no names can be listed here.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch, list, delete]}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" "kube-system" }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" "" }}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
  - {nonResourceURLs: [/readyz], verbs: [get]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ toJson $namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
      {{- with .Values.server }}
      # Another server restarts the pods.
      annotations: {kms-gateway.internal/server: {{ toJson . }}}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      # This gives it the node's host name, and the node's own API server on loopback.
      hostNetwork: true
      dnsPolicy: Default
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: {{ toJson .Values.image }}
          command: [/kms-gatewayctl]
          args:
            - agent
            - {{ template "kms-gateway.arg" print "--socket=" .Values.socket }}
            - {{ template "kms-gateway.arg" print "--namespace=" $namespace }}
            - {{ template "kms-gateway.arg" print "--node-server=" .Values.nodeServer }}
            - {{ template "kms-gateway.arg" print "--encryption-config=/host" $file }}
            {{- if .Values.server }}
            - --kubeconfig=/etc/kms-gateway-kubeconfig/kubeconfig
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 48Mi}
          securityContext:
            runAsUser: 0
            # Where SELinux is enforced, the usual type cannot reach the socket.
            seLinuxOptions: {type: spc_t, level: s0}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # The socket may belong to another user than root.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: encryption, mountPath: {{ print "/host" $mount.path | toJson }}, readOnly: true}
            {{- if $socketIsFile }}
            - {name: socket, mountPath: {{ dir .Values.socket | toJson }}, readOnly: true}
            {{- end }}
            {{- if .Values.server }}
            - {name: kubeconfig, mountPath: /etc/kms-gateway-kubeconfig, readOnly: true}
            {{- end }}
      volumes:
        - {name: encryption, hostPath: {{ toJson $mount }} }
        {{- if $socketIsFile }}
        - {name: socket, hostPath: {path: {{ dir .Values.socket | toJson }}, type: Directory}}
        {{- end }}
        {{- if .Values.server }}
        - {name: kubeconfig, configMap: {name: kms-gateway-kubeconfig}}
        {{- end }}
