{{- if .Values.rewrap.enabled }}
{{- $name := "kms-gateway-rewrapper" }}
{{- $namespace := .Values.namespace }}
{{- template "kms-gateway.account" dict "name" $name "namespace" $namespace }}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" $namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  # RBAC cannot limit the leader election's create to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [rewrap-leader], verbs: [get, update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [rewrap-record], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" "kube-system" }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" "default" }}
rules:
  - {apiGroups: [""], resources: [endpoints], resourceNames: [kubernetes], verbs: [get]}

{{- template "kms-gateway.grant" dict "name" $name "namespace" $namespace "in" "" }}
rules:
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
  {{- range .Values.rewrap.resources }}
  {{- $group := regexReplaceAll `^[^.]*\.?` . "" }}
  - {apiGroups: [{{ toJson $group }}], resources: [{{ regexReplaceAll `\..*` . "" | toJson }}], verbs: [list, patch]}
  {{- if eq $group "*" "rbac.authorization.k8s.io" }}
  # Without these, RBAC refuses a forced write of a role or a binding.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, clusterroles], verbs: [bind, escalate]}
  {{- end }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ toJson $namespace }}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
      {{- with .Values.server }}
      annotations: {kms-gateway.internal/server: {{ toJson . }}}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ $name }}}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rewrapper
          image: {{ toJson .Values.image }}
          command: [/kms-gatewayctl]
          args:
            - rewrap
            - --watch
            - --metrics-address=:8084
            - {{ template "kms-gateway.arg" print "--namespace=" $namespace }}
            {{- range .Values.rewrap.resources }}
            - {{ template "kms-gateway.arg" print "--resource=" . }}
            {{- end }}
            {{- with .Values.rewrap.settle }}
            - {{ template "kms-gateway.arg" print "--settle=" . }}
            {{- end }}
            {{- with .Values.rewrap.apiServers }}
            - {{ template "kms-gateway.arg" print "--api-servers=" . }}
            {{- end }}
            {{- if .Values.server }}
            - --kubeconfig=/etc/kms-gateway-kubeconfig/kubeconfig
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8084}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      {{- if .Values.server }}
          volumeMounts:
            - {name: kubeconfig, mountPath: /etc/kms-gateway-kubeconfig, readOnly: true}
      volumes:
        - {name: kubeconfig, configMap: {name: kms-gateway-kubeconfig}}
      {{- end }}
{{- end }}
