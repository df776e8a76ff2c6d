package targets

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientv1 "k8s.io/client-go/tools/clientcmd/api/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	// accountDir is where Kubernetes mounts a ServiceAccount's token and the cluster's CA.
	accountDir        = "/var/run/secrets/kubernetes.io/serviceaccount"
	controlPlaneRole  = "node-role.kubernetes.io/control-plane"
	nobody            = 65534
	defaultNodeServer = "https://127.0.0.1:6443"
)

func typeOf(version, kind string) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: version, Kind: kind}
}

// ctlContainer runs kms-gatewayctl with no privilege.
func ctlContainer(name, image, cpu, memory string) corev1.Container {
	return corev1.Container{
		Name: name, Image: image, Command: []string{"/kms-gatewayctl"},
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse(cpu), corev1.ResourceMemory: resource.MustParse(memory),
		}},
		SecurityContext: &corev1.SecurityContext{
			ReadOnlyRootFilesystem:   new(true),
			AllowPrivilegeEscalation: new(false),
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		},
	}
}

// rewrapperContainer runs "rewrap --watch", with further flags.
func rewrapperContainer(o plan.Options, flags ...string) corev1.Container {
	c := ctlContainer("rewrapper", o.Image, "50m", "128Mi")
	c.Ports = []corev1.ContainerPort{{Name: "metrics", ContainerPort: 8084}}
	c.Args = append([]string{"rewrap", "--watch", "--metrics-address=:8084"}, flags...)
	for _, name := range o.Resources {
		c.Args = append(c.Args, "--resource="+name)
	}
	if o.Settle != "" {
		c.Args = append(c.Args, "--settle="+o.Settle)
	}
	if o.APIServers != 0 {
		c.Args = append(c.Args, fmt.Sprint("--api-servers=", o.APIServers))
	}
	return c
}

// restrictedPod meets the Pod Security Standard of that name.
func restrictedPod(account string, c corev1.Container) corev1.PodSpec {
	return corev1.PodSpec{
		ServiceAccountName:           account,
		AutomountServiceAccountToken: new(true),
		Containers:                   []corev1.Container{c},
		NodeSelector:                 map[string]string{corev1.LabelOSStable: "linux"},
		// A cluster may have no other nodes.
		Tolerations: []corev1.Toleration{tolerate(controlPlaneRole), tolerate("node-role.kubernetes.io/master")},
		SecurityContext: &corev1.PodSecurityContext{
			RunAsNonRoot:   new(true),
			RunAsUser:      new(int64(nobody)),
			RunAsGroup:     new(int64(nobody)),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	}
}

func tolerate(taint string) corev1.Toleration {
	return corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoSchedule}
}

func mountReadOnly(pod *corev1.PodSpec, name, at string, source corev1.VolumeSource) {
	c := &pod.Containers[0]
	c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: at, ReadOnly: true})
	pod.Volumes = append(pod.Volumes, corev1.Volume{Name: name, VolumeSource: source})
}

// kubeconfig holds no secret: it points at the mounted files.
func kubeconfig(server string, meta metav1.ObjectMeta) (corev1.ConfigMap, error) {
	const name = "pod"
	text, err := plan.YAML(clientv1.Config{
		APIVersion: "v1", Kind: "Config", CurrentContext: name,
		Clusters: []clientv1.NamedCluster{
			{Name: name, Cluster: clientv1.Cluster{Server: server, CertificateAuthority: accountDir + "/ca.crt"}},
		},
		AuthInfos: []clientv1.NamedAuthInfo{
			{Name: name, AuthInfo: clientv1.AuthInfo{TokenFile: accountDir + "/token"}},
		},
		Contexts: []clientv1.NamedContext{{Name: name, Context: clientv1.Context{Cluster: name, AuthInfo: name}}},
	})
	return corev1.ConfigMap{
		TypeMeta: typeOf("v1", "ConfigMap"), ObjectMeta: meta, Data: map[string]string{"kubeconfig": string(text)},
	}, err
}

func useKubeconfig(pod *corev1.PodSpec, configMap string) {
	dir := "/etc/" + configMap
	pod.Containers[0].Args = append(pod.Containers[0].Args, "--kubeconfig="+dir+"/kubeconfig")
	mountReadOnly(pod, "kubeconfig", dir, corev1.VolumeSource{
		ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: configMap}},
	})
}
