package targets

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientv1 "k8s.io/client-go/tools/clientcmd/api/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	ctl = "/kms-gatewayctl"
	// accountDir is where Kubernetes mounts a ServiceAccount's token and the cluster's CA.
	accountDir        = "/var/run/secrets/kubernetes.io/serviceaccount"
	controlPlaneRole  = "node-role.kubernetes.io/control-plane"
	nobody            = 65534
	defaultNodeServer = "https://127.0.0.1:6443"
)

func typeOf(version, kind string) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: version, Kind: kind}
}

// rewrapContainer runs "rewrap" with flags, and then with those of the options that are given.
func rewrapContainer(name string, o plan.Options, flags ...string) corev1.Container {
	c := plan.Unprivileged(name, o.Image, ctl, "50m", "128Mi")
	c.Args = append([]string{"rewrap"}, flags...)
	addIf := func(given bool, flag string) {
		if given {
			c.Args = append(c.Args, flag)
		}
	}
	// With no --resource it takes on all that is encrypted, and so fails where its rights fall short.
	for _, resource := range o.Resources {
		c.Args = append(c.Args, "--resource="+resource)
	}
	addIf(o.Namespace != "", "--namespace="+o.Namespace)
	addIf(o.ReportsNamespace != "", "--reports-namespace="+o.ReportsNamespace)
	addIf(o.Settle != "", "--settle="+o.Settle)
	addIf(o.APIServers != 0, fmt.Sprint("--api-servers=", o.APIServers))
	addIf(o.Force, "--force")
	return c
}

// rewrapperContainer runs "rewrap --watch", with a flag that says where the cluster or its reports are.
func rewrapperContainer(o plan.Options, where string) corev1.Container {
	o.Namespace = "" // It is the pod's, and limits no rewrap.
	c := rewrapContainer("rewrapper", o, "--watch", "--metrics-address=:8084", where)
	c.Ports = []corev1.ContainerPort{{Name: "metrics", ContainerPort: 8084}}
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

// kubeconfig holds no secret: it points at the mounted files.
func kubeconfig(server string, meta metav1.ObjectMeta) (corev1.ConfigMap, error) {
	const name = "pod"
	text, err := yaml.Marshal(clientv1.Config{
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
	plan.Mount(pod, "kubeconfig", dir, true, corev1.VolumeSource{
		ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: configMap}},
	})
}
