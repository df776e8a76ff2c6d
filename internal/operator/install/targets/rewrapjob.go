package targets

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	clientv1 "k8s.io/client-go/tools/clientcmd/api/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	rewrapName    = plan.Name + "-rewrap"
	kubeconfigDir = "/etc/" + rewrapName
	stateDir      = "/var/lib/" + rewrapName
	// accountDir is where Kubernetes mounts a ServiceAccount's token and the cluster's CA.
	accountDir = "/var/run/secrets/kubernetes.io/serviceaccount"
	nobody     = 65534
)

// RewrapJob generates a Job that runs "kms-gatewayctl rewrap" with the least rights.
func RewrapJob(o plan.Options) (plan.Output, error) {
	if err := cmp.Or(plan.CheckImage(o.Image), checkRewrap(o)); err != nil {
		return plan.Output{}, err
	}
	present, err := plan.ReadEncryption(o.EncryptionConfigFile)
	if err != nil {
		return plan.Output{}, fmt.Errorf("--encryption-config: %w", err)
	}
	resources, err := resourcesToRewrap(o, present)
	if err != nil {
		return plan.Output{}, err
	}
	meta := metav1.ObjectMeta{Name: rewrapName, Namespace: cmp.Or(o.Namespace, metav1.NamespaceSystem)}
	var b bundle
	b.add(plan.YAMLFile("rewrap-1-serviceaccount.yaml", "the Job's identity", corev1.ServiceAccount{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceAccount"}, ObjectMeta: meta,
	}))
	addRights(&b, o, meta, resources)
	if o.Server != "" {
		addKubeconfig(&b, o.Server, meta)
	}
	b.add(plan.YAMLFile("rewrap-5-job.yaml", "starts the rewrap when applied", batchv1.Job{
		TypeMeta: metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"}, ObjectMeta: meta,
		Spec: batchv1.JobSpec{BackoffLimit: new(int32(3)), Template: corev1.PodTemplateSpec{Spec: rewrapPod(o)}},
	}))
	b.Notes = []string{
		`The Job goes by the agents' reports, so install those first, with "manifests agent". ` +
			"It may rewrap only these: " + strings.Join(resources, ", ") + ".",
		fmt.Sprintf("The audit log names it system:serviceaccount:%s:%s. "+
			"It can read what it rewraps, so delete these objects when it is done.", meta.Namespace, meta.Name),
	}
	return b.Output, b.err
}

func checkRewrap(o plan.Options) error {
	for _, name := range o.Resources {
		if name != "*." && name != "*.*" && len(validation.IsDNS1123Subdomain(strings.TrimPrefix(name, "*."))) > 0 {
			return fmt.Errorf("--resource %q must be a plural name with its group, "+
				"such as secrets or widgets.example.com, or a wildcard such as *.apps", name)
		}
	}
	for flag, name := range map[string]string{"--namespace": o.Namespace, "--reports-namespace": o.ReportsNamespace} {
		if name != "" && len(validation.IsDNS1123Label(name)) > 0 {
			return fmt.Errorf("%s %q is not a namespace's name", flag, name)
		}
	}
	if o.APIServers < 0 {
		return errors.New("--api-servers must be 0 or more")
	}
	return checkServer("--server", o.Server)
}

func checkServer(flag, server string) error {
	u, err := url.Parse(server)
	valid := err == nil && u.Scheme == "https" && u.Hostname() != "" && u.User == nil &&
		!strings.ContainsAny(server, "?# ")
	if server != "" && !valid {
		return errors.New(flag + " must be the API server's https URL, with no user name or query, " +
			"such as https://10.0.0.1:6443")
	}
	return nil
}

// addRights lets the Job rewrap resources, expand wildcards, and judge the cluster as "cluster status" does.
func addRights(b *bundle, o plan.Options, account metav1.ObjectMeta, resources []string) {
	role, binding := grant(account, metav1.ObjectMeta{Name: account.Name, Namespace: o.Namespace},
		rewrapRules(resources))
	b.add(plan.YAMLFile("rewrap-2-role.yaml", "its rights", role))
	b.add(plan.YAMLFile("rewrap-3-binding.yaml", "grants them", binding))
	mayRead := func(what, namespace string, rules ...rbacv1.PolicyRule) {
		name := account.Name + ":" + o.Namespace + ":" + what // Jobs of several scopes may coexist.
		role, binding := grant(account, metav1.ObjectMeta{Name: name, Namespace: namespace}, rules)
		b.add(plan.YAMLFile("rewrap-2-role-"+what+".yaml", "the right to read the "+what, role))
		b.add(plan.YAMLFile("rewrap-3-binding-"+what+".yaml", "grants it", binding))
	}
	leases, endpoints := rule("leases.coordination.k8s.io", "list"), rule("endpoints", "get")
	endpoints.ResourceNames = []string{"kubernetes"}
	mayRead("reports", cmp.Or(o.ReportsNamespace, cluster.DefaultNamespace), leases)
	mayRead("servers", metav1.NamespaceSystem, leases)
	mayRead("endpoints", metav1.NamespaceDefault, endpoints)
	mayRead("apis", "", rule("apiservices.apiregistration.k8s.io", "list"),
		rule("customresourcedefinitions.apiextensions.k8s.io", "list"))
}

func rewrapRules(resources []string) (rules []rbacv1.PolicyRule) {
	for _, name := range resources {
		rules = append(rules, rule(name, "list", "patch"))
		if name == "*.*" || strings.HasSuffix(name, "."+rbacv1.GroupName) {
			// Without these, RBAC refuses a forced write of a role or a binding.
			rules = append(rules, rule("roles."+rbacv1.GroupName, "bind", "escalate"),
				rule("clusterroles."+rbacv1.GroupName, "bind", "escalate"))
		}
	}
	return rules
}

// rule takes a name of the EncryptionConfiguration's, whose wildcards mean the same in RBAC.
func rule(name string, verbs ...string) rbacv1.PolicyRule {
	r := schema.ParseGroupResource(name)
	return rbacv1.PolicyRule{APIGroups: []string{r.Group}, Resources: []string{r.Resource}, Verbs: verbs}
}

// grant returns a Role and its binding or, if meta has no namespace, their
// cluster-wide twins, which have the same fields.
func grant(account, meta metav1.ObjectMeta, rules []rbacv1.PolicyRule) (rbacv1.Role, rbacv1.RoleBinding) {
	kind, version := "Role", rbacv1.SchemeGroupVersion.String()
	if meta.Namespace == "" {
		kind = "ClusterRole"
	}
	role := rbacv1.Role{TypeMeta: metav1.TypeMeta{APIVersion: version, Kind: kind}, ObjectMeta: meta, Rules: rules}
	return role, rbacv1.RoleBinding{
		TypeMeta: metav1.TypeMeta{APIVersion: version, Kind: kind + "Binding"}, ObjectMeta: meta,
		Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Name: account.Name, Namespace: account.Namespace}},
		RoleRef:  rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: kind, Name: meta.Name},
	}
}

// addKubeconfig adds a kubeconfig that holds no secret: it points at the mounted files.
func addKubeconfig(b *bundle, server string, meta metav1.ObjectMeta) {
	text, err := plan.YAML(clientv1.Config{
		APIVersion: "v1", Kind: "Config", CurrentContext: rewrapName,
		Clusters: []clientv1.NamedCluster{
			{Name: rewrapName, Cluster: clientv1.Cluster{Server: server, CertificateAuthority: accountDir + "/ca.crt"}},
		},
		AuthInfos: []clientv1.NamedAuthInfo{
			{Name: rewrapName, AuthInfo: clientv1.AuthInfo{TokenFile: accountDir + "/token"}},
		},
		Contexts: []clientv1.NamedContext{
			{Name: rewrapName, Context: clientv1.Context{Cluster: rewrapName, AuthInfo: rewrapName}},
		},
	})
	b.err = cmp.Or(b.err, err)
	b.add(plan.YAMLFile("rewrap-4-kubeconfig.yaml", "tells it where the API server is", corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: meta,
		Data:       map[string]string{"kubeconfig": string(text)},
	}))
}

// rewrapPod meets the restricted Pod Security Standard. A restarted container resumes from the state file.
func rewrapPod(o plan.Options) corev1.PodSpec {
	c := corev1.Container{
		Name:         "rewrap",
		Image:        o.Image,
		Command:      []string{"/kms-gatewayctl"},
		Args:         []string{"rewrap", "--socket=", "--state=" + stateDir + "/state.json"},
		VolumeMounts: []corev1.VolumeMount{{Name: "state", MountPath: stateDir}},
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceCPU: resource.MustParse("50m"), corev1.ResourceMemory: resource.MustParse("128Mi"),
		}},
		SecurityContext: &corev1.SecurityContext{
			ReadOnlyRootFilesystem:   new(true),
			AllowPrivilegeEscalation: new(false),
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		},
	}
	volumes := []corev1.Volume{
		{Name: "state", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}},
	}
	// With no --resource it takes on all that is encrypted, and so fails where its rights fall short.
	for _, name := range o.Resources {
		c.Args = append(c.Args, "--resource="+name)
	}
	if o.Namespace != "" {
		c.Args = append(c.Args, "--namespace="+o.Namespace)
	}
	if o.ReportsNamespace != "" {
		c.Args = append(c.Args, "--reports-namespace="+o.ReportsNamespace)
	}
	if o.APIServers != 0 {
		c.Args = append(c.Args, fmt.Sprint("--api-servers=", o.APIServers))
	}
	if o.Force {
		c.Args = append(c.Args, "--force")
	}
	if o.Server != "" {
		c.Args = append(c.Args, "--kubeconfig="+kubeconfigDir+"/kubeconfig")
		c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{
			Name:      "kubeconfig",
			MountPath: kubeconfigDir,
			ReadOnly:  true,
		})
		volumes = append(volumes, corev1.Volume{Name: "kubeconfig", VolumeSource: corev1.VolumeSource{
			ConfigMap: &corev1.ConfigMapVolumeSource{
				LocalObjectReference: corev1.LocalObjectReference{Name: rewrapName},
			},
		}})
	}
	return corev1.PodSpec{
		ServiceAccountName:           rewrapName,
		AutomountServiceAccountToken: new(true),
		RestartPolicy:                corev1.RestartPolicyOnFailure,
		Containers:                   []corev1.Container{c},
		Volumes:                      volumes,
		NodeSelector:                 map[string]string{corev1.LabelOSStable: "linux"},
		// A cluster may have no other nodes.
		Tolerations: []corev1.Toleration{
			tolerate("node-role.kubernetes.io/control-plane"), tolerate("node-role.kubernetes.io/master"),
		},
		SecurityContext: &corev1.PodSecurityContext{
			RunAsNonRoot:   new(true),
			RunAsUser:      new(int64(nobody)),
			RunAsGroup:     new(int64(nobody)),
			FSGroup:        new(int64(nobody)),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	}
}

func tolerate(taint string) corev1.Toleration {
	return corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoSchedule}
}
