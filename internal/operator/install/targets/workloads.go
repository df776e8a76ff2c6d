package targets

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	agentName      = plan.Name + "-agent"
	rewrapperName  = plan.Name + "-rewrapper"
	kubeconfigName = plan.Name + "-kubeconfig"
	// hostRoot is where the agent sees the directory of the node's EncryptionConfiguration.
	hostRoot = "/host"
)

// workloads makes the objects of deploy/chart, whose templates say why each setting is there. A test holds
// the two equal. Running the templates here would make the linker keep every method of every library.
type workloads struct {
	plan.Draft
	// Options has every default filled in.
	plan.Options
}

// put adds a file, named so that the files sort in the order of their use.
func put[T any](w *workloads, kind string, meta metav1.ObjectMeta, object T) {
	name := fmt.Sprintf("agent-%02d-%s.yaml", len(w.Files)+1, strings.ToLower(kind))
	w.Add(plan.YAMLFile(name, "the "+kind+" "+path.Join(meta.Namespace, meta.Name), object))
}

func (w *workloads) addKubeconfig() {
	if w.Server != "" {
		meta := metav1.ObjectMeta{Name: kubeconfigName, Namespace: w.Namespace}
		configMap, err := kubeconfig(w.Server, meta)
		w.Err = cmp.Or(w.Err, err)
		put(w, configMap.Kind, meta, configMap)
	}
}

func (w *workloads) addAccount(name string) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{Name: name, Namespace: w.Namespace}
	put(w, "ServiceAccount", meta, serviceAccount(meta))
	return meta
}

// allow grants rules in a namespace, or everywhere if that is empty.
func (w *workloads) allow(account metav1.ObjectMeta, in string, rules ...rbacv1.PolicyRule) {
	meta := metav1.ObjectMeta{Name: account.Name + ":" + account.Namespace, Namespace: in}
	role, binding := grant(account, meta, rules)
	put(w, binding.Kind, meta, binding)
	put(w, role.Kind, meta, role)
}

func (w *workloads) addAgent() {
	meta := w.addAccount(agentName)
	w.allow(meta, w.Namespace, rule(leases, "create", "patch", "list", "delete"))
	w.allow(meta, metav1.NamespaceSystem, rule(leases, "list"))
	w.allow(meta, "", rbacv1.PolicyRule{NonResourceURLs: []string{"/metrics"}, Verbs: []string{"get"}},
		rbacv1.PolicyRule{NonResourceURLs: []string{"/readyz"}, Verbs: []string{"get"}})

	c := plan.Unprivileged("agent", w.Image, ctl, "10m", "48Mi")
	c.Args = []string{
		"agent", "--socket=" + w.Socket, "--namespace=" + w.Namespace, "--node-server=" + w.NodeServer,
		"--encryption-config=" + hostRoot + w.NodeEncryptionConfig,
	}
	c.SecurityContext.RunAsUser = new(int64(0))
	c.SecurityContext.SELinuxOptions = &corev1.SELinuxOptions{Type: "spc_t", Level: "s0"}
	c.SecurityContext.Capabilities.Add = []corev1.Capability{"DAC_OVERRIDE"}
	c.SecurityContext.SeccompProfile = &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}
	controlPlane := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
		{Key: controlPlaneRole, Operator: corev1.NodeSelectorOpExists},
	}}
	pod := corev1.PodSpec{
		ServiceAccountName: agentName, AutomountServiceAccountToken: new(true),
		HostNetwork: true, DNSPolicy: corev1.DNSDefault,
		Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{controlPlane},
			},
		}},
		Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		Containers:  []corev1.Container{c},
	}
	host := encryptionMount(w.NodeEncryptionConfig)
	plan.Mount(&pod, "encryption", hostRoot+host.Path, true, corev1.VolumeSource{HostPath: host})
	if dir := path.Dir(w.Socket); path.IsAbs(dir) {
		plan.Mount(&pod, "socket", dir, true, plan.HostPath(dir, corev1.HostPathDirectory))
	}
	put(w, "DaemonSet", meta, appsv1.DaemonSet{
		TypeMeta: typeOf("apps/v1", "DaemonSet"), ObjectMeta: meta,
		Spec: appsv1.DaemonSetSpec{Selector: selectorOf(agentName), Template: w.template(pod)},
	})
}

func encryptionMount(file string) *corev1.HostPathVolumeSource {
	switch dir := path.Dir(file); {
	case dir == "/system/secrets/kubernetes/kube-apiserver":
		return &corev1.HostPathVolumeSource{Path: file}
	case strings.HasSuffix(dir, "/srv/kubernetes/kube-apiserver"):
		return &corev1.HostPathVolumeSource{Path: file, Type: new(corev1.HostPathFile)}
	default:
		return &corev1.HostPathVolumeSource{Path: dir, Type: new(corev1.HostPathDirectoryOrCreate)}
	}
}

func (w *workloads) addRewrapper() {
	meta := w.addAccount(rewrapperName)
	w.allow(meta, w.Namespace, rule(leases, "list"), rule(leases, "create"),
		only(cluster.LeaderName, rule(leases, "get", "update")), only(cluster.RecordName, rule(leases, "patch")),
		rule("events", "create"))
	w.allow(meta, metav1.NamespaceSystem, rule(leases, "list"))
	w.allow(meta, metav1.NamespaceDefault, endpointsRule())
	w.allow(meta, "", append(apiRules(), rewrapRules(w.Resources)...)...)

	pod := restrictedPod(rewrapperName, rewrapperContainer(w.Options, "--namespace="+w.Namespace))
	pod.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
		MaxSkew: 1, TopologyKey: corev1.LabelHostname, WhenUnsatisfiable: corev1.ScheduleAnyway,
		LabelSelector: selectorOf(rewrapperName),
	}}
	put(w, "Deployment", meta, appsv1.Deployment{
		TypeMeta: typeOf("apps/v1", "Deployment"), ObjectMeta: meta,
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(2)), Selector: selectorOf(rewrapperName), Template: w.template(pod),
		},
	})
}

func selectorOf(name string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{"app.kubernetes.io/name": name}}
}

func (w *workloads) template(pod corev1.PodSpec) corev1.PodTemplateSpec {
	meta := metav1.ObjectMeta{Labels: selectorOf(pod.ServiceAccountName).MatchLabels}
	if w.Server != "" {
		meta.Annotations = map[string]string{"kms-gateway.internal/server": w.Server}
		useKubeconfig(&pod, kubeconfigName)
	}
	for i, arg := range pod.Containers[0].Args {
		pod.Containers[0].Args[i] = plan.Literal(arg)
	}
	return corev1.PodTemplateSpec{ObjectMeta: meta, Spec: pod}
}
