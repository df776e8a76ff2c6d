apiVersion: v1
kind: Pod
metadata:
  name: aws-encryption-provider
  namespace: kube-system
spec:
  hostNetwork: true
  containers:
    - name: aws-encryption-provider
      image: localhost/aws-encryption-provider:1
      command:
        - /aws-encryption-provider
        - --key=KEY_ARN
        - --region=us-east-1
        - --encryption-context=cluster=shop
        - --listen=/var/run/kmsplugin/socket.sock
        - --health-port=:8083
      livenessProbe:
        httpGet: {path: /healthz, port: 8083}
      volumeMounts:
        - {name: socket, mountPath: /var/run/kmsplugin}
  volumes:
    - name: socket
      hostPath: {path: /var/run/kmsplugin, type: DirectoryOrCreate}
