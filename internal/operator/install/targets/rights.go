package targets

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const leases = "leases.coordination.k8s.io"

func endpointsRule() rbacv1.PolicyRule { return only("kubernetes", rule("endpoints", "get")) }

func apiRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule("apiservices.apiregistration.k8s.io", "list"),
		rule("customresourcedefinitions.apiextensions.k8s.io", "list"),
	}
}

func rewrapRules(resources []string) (rules []rbacv1.PolicyRule) {
	for _, name := range resources {
		rules = append(rules, rule(name, "list", "patch"))
		if name == "*.*" || strings.HasSuffix(name, "."+rbacv1.GroupName) {
			// Without these, RBAC refuses a forced write of a role or a binding.
			rules = append(rules, rbacv1.PolicyRule{
				APIGroups: []string{rbacv1.GroupName}, Resources: []string{"roles", "clusterroles"},
				Verbs: []string{"bind", "escalate"},
			})
		}
	}
	return rules
}

// rule takes a name of the EncryptionConfiguration's, whose wildcards mean the same in RBAC.
func rule(name string, verbs ...string) rbacv1.PolicyRule {
	r := schema.ParseGroupResource(name)
	return rbacv1.PolicyRule{APIGroups: []string{r.Group}, Resources: []string{r.Resource}, Verbs: verbs}
}

func only(name string, r rbacv1.PolicyRule) rbacv1.PolicyRule {
	r.ResourceNames = []string{name}
	return r
}

// grant returns a Role and its binding or, if meta has no namespace, their
// cluster-wide twins, which have the same fields.
func grant(account, meta metav1.ObjectMeta, rules []rbacv1.PolicyRule) (rbacv1.Role, rbacv1.RoleBinding) {
	kind, version := "Role", rbacv1.SchemeGroupVersion.String()
	if meta.Namespace == "" {
		kind = "ClusterRole"
	}
	role := rbacv1.Role{TypeMeta: typeOf(version, kind), ObjectMeta: meta, Rules: rules}
	return role, rbacv1.RoleBinding{
		TypeMeta: typeOf(version, kind+"Binding"), ObjectMeta: meta,
		Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Name: account.Name, Namespace: account.Namespace}},
		RoleRef:  rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: kind, Name: meta.Name},
	}
}

func serviceAccount(meta metav1.ObjectMeta) corev1.ServiceAccount {
	return corev1.ServiceAccount{TypeMeta: typeOf("v1", "ServiceAccount"), ObjectMeta: meta}
}
