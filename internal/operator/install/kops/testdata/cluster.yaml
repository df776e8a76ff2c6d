# Owned by the platform team.
apiVersion: kops.k8s.io/v1alpha2
kind: Cluster
metadata:
  name: shop.example.com
spec:
  cloudProvider: aws
  configBase: memfs://state/shop.example.com
  kubernetesVersion: 1.34.3 # Upgrade in spring.
  networkCIDR: 10.8.0.0/16
  nonMasqueradeCIDR: 100.64.0.0/10
  networking:
    cni: {}
  subnets:
  - {name: a, zone: us-east-1a, cidr: 10.8.0.0/20, type: Public}
  etcdClusters:
  - name: main
    etcdMembers:
    - {name: a, instanceGroup: control-a}
  - name: events
    etcdMembers:
    - {name: a, instanceGroup: control-a}
  encryptionConfig: true # Since the audit.
  additionalPolicies:
    master: |
      [{"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::shop/*"]}]
  fileAssets:
  # The greeting.
  - name: motd
    path: /etc/motd
    content: hello
  - name: aws-encryption-provider.yaml
    path: /etc/kubernetes/manifests/aws-encryption-provider.yaml
    roles: [Master]
    content: |
      apiVersion: v1
      kind: Pod
      metadata: {name: aws-encryption-provider, namespace: kube-system}
      spec:
        hostNetwork: true
        containers:
        - name: plugin
          image: registry.example/plugin:1
          command:
          - /aws-encryption-provider
          - --key=alias/shop
          - --region=us-east-1
          - --kms-endpoint=http://127.0.0.1:1
          - --encryption-context=cluster=shop,tier=a b
          - --listen=/srv/kubernetes/socket.sock
          - --retry-token-capacity=70
          - -health-port=:8083
          - --debug
          env:
          - {name: AWS_STS_REGIONAL_ENDPOINTS, value: regional}
          volumeMounts:
          - {name: socket, mountPath: /srv/kubernetes}
          - {name: roots, mountPath: /opt/roots}
        volumes:
        - {name: socket, hostPath: {path: /srv/kubernetes}}
        - {name: roots, hostPath: {path: /opt/roots}}
---
# The only control-plane node.
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata:
  name: control-a
spec:
  role: Master
  image: ami-12345678
  machineType: m7i.large
  minSize: 1
  maxSize: 1
  subnets: [a]
