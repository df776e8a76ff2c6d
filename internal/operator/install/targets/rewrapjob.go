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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	rewrapName = plan.Name + "-rewrap"
	stateDir   = "/var/lib/" + rewrapName
)

// RewrapJob generates a Job that runs "kms-gatewayctl rewrap" with the least rights.
func RewrapJob(o plan.Options) (plan.Output, error) {
	if err := cmp.Or(plan.CheckImage(o.Image), checkRewrap(o)); err != nil {
		return plan.Output{}, err
	}
	present, err := plan.ReadEncryption(o.EncryptionConfigFile, plan.Layout{})
	if err != nil {
		return plan.Output{}, err
	}
	resources, err := resourcesToRewrap(o, present)
	if err != nil {
		return plan.Output{}, err
	}
	meta := metav1.ObjectMeta{Name: rewrapName, Namespace: cmp.Or(o.Namespace, metav1.NamespaceSystem)}
	var b plan.Draft
	b.Add(plan.YAMLFile("rewrap-1-serviceaccount.yaml", "the Job's identity", serviceAccount(meta)))
	addRights(&b, o, meta, resources)
	if o.Server != "" {
		configMap, err := kubeconfig(o.Server, meta)
		b.Err = cmp.Or(b.Err, err)
		b.Add(plan.YAMLFile("rewrap-4-kubeconfig.yaml", "tells it where the API server is", configMap))
	}
	b.Add(plan.YAMLFile("rewrap-5-job.yaml", "starts the rewrap when applied", batchv1.Job{
		TypeMeta: typeOf("batch/v1", "Job"), ObjectMeta: meta,
		Spec: batchv1.JobSpec{BackoffLimit: new(int32(3)), Template: corev1.PodTemplateSpec{Spec: rewrapPod(o)}},
	}))
	b.Notef(`The Job goes by the agents' reports, so install those first, with "manifests agent". `+
		"It may rewrap only these: %s.", strings.Join(resources, ", "))
	b.Notef("The audit log names it system:serviceaccount:%s:%s. "+
		"It can read what it rewraps, so delete these objects when it is done.", meta.Namespace, meta.Name)
	return b.Output, b.Err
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
func addRights(b *plan.Draft, o plan.Options, account metav1.ObjectMeta, resources []string) {
	role, binding := grant(account, metav1.ObjectMeta{Name: account.Name, Namespace: o.Namespace},
		rewrapRules(resources))
	b.Add(plan.YAMLFile("rewrap-2-role.yaml", "its rights", role))
	b.Add(plan.YAMLFile("rewrap-3-binding.yaml", "grants them", binding))
	mayRead := func(what, namespace string, rules ...rbacv1.PolicyRule) {
		name := account.Name + ":" + o.Namespace + ":" + what // Jobs of several scopes may coexist.
		role, binding := grant(account, metav1.ObjectMeta{Name: name, Namespace: namespace}, rules)
		b.Add(plan.YAMLFile("rewrap-2-role-"+what+".yaml", "the right to read the "+what, role))
		b.Add(plan.YAMLFile("rewrap-3-binding-"+what+".yaml", "grants it", binding))
	}
	mayRead("reports", cmp.Or(o.ReportsNamespace, cluster.DefaultNamespace), rule(leases, "list"))
	mayRead("servers", metav1.NamespaceSystem, rule(leases, "list"))
	mayRead("endpoints", metav1.NamespaceDefault, endpointsRule())
	mayRead("apis", "", apiRules()...)
}

// rewrapPod has a state file, from which a restarted container resumes.
func rewrapPod(o plan.Options) corev1.PodSpec {
	pod := restrictedPod(rewrapName, rewrapContainer("rewrap", o, "--socket=", "--state="+stateDir+"/state.json"))
	pod.RestartPolicy, pod.SecurityContext.FSGroup = corev1.RestartPolicyOnFailure, new(int64(nobody))
	plan.Mount(&pod, "state", stateDir, false, corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	if o.Server != "" {
		useKubeconfig(&pod, rewrapName)
	}
	return pod
}
