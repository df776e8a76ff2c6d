# A hosted control plane of two replicas, before the sidecar's patch. Its etcd listens on the node.
apiVersion: v1
kind: Pod
metadata: {name: etcd, namespace: tenant-a}
spec:
  hostNetwork: true
  automountServiceAccountToken: false
  tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  containers:
    - name: tenant-etcd
      image: "@IMAGE@"
      command:
        - /etcd
        - --data-dir=/data
        - --listen-client-urls=@ETCD@
        - --advertise-client-urls=@ETCD@
        - --listen-peer-urls=http://127.0.0.1:12380
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kube-apiserver, namespace: tenant-a}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: kube-apiserver}
  template:
    metadata:
      labels: {app: kube-apiserver}
    spec:
      terminationGracePeriodSeconds: 10
      tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      securityContext: {runAsNonRoot: true}
      containers:
        - name: kube-apiserver
          image: "@IMAGE@"
          command:
            - /kube-apiserver
            - --etcd-servers=@ETCD@
            - --tls-cert-file=/files/apiserver.crt
            - --tls-private-key-file=/files/apiserver.key
            - --token-auth-file=/files/tokens
            - --service-account-issuer=https://tenant.example
            - --service-account-key-file=/files/sa.key
            - --service-account-signing-key-file=/files/sa.key
            - --encryption-provider-config=/files/encryption.yaml
          readinessProbe:
            httpGet:
              {path: /readyz, port: 6443, scheme: HTTPS, httpHeaders: [{name: Authorization, value: Bearer tenant}]}
            periodSeconds: 3
            timeoutSeconds: 10
          securityContext: {runAsUser: 1001, runAsGroup: 1001}
          volumeMounts: [{name: files, mountPath: /files}]
      volumes:
        - {name: files, secret: {secretName: files}}
