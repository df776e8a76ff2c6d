//go:build e2e

package e2e_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// workloadRight is one verb of one rule.
type workloadRight struct {
	role rbacv1.Role
	rule int
	verb string
}

func (w installedWorkload) rights() (all []workloadRight) {
	for _, role := range w.roles {
		for i, rule := range role.Rules {
			for _, verb := range rule.Verbs {
				all = append(all, workloadRight{role, i, verb})
			}
		}
	}
	return all
}

func (g workloadRight) String() string {
	rule := g.role.Rules[g.rule]
	return fmt.Sprintf("%s %s in %q", g.verb, slices.Concat(rule.Resources, rule.ResourceNames, rule.NonResourceURLs),
		g.role.Namespace)
}

// awaitRight waits for the authorizer to see a change.
func (r agentRig) awaitRight(t *testing.T, w installedWorkload, right workloadRight, want bool) {
	t.Helper()
	rule := right.role.Rules[right.rule]
	spec := authorizationv1.SubjectAccessReviewSpec{User: "system:serviceaccount:" + w.namespace + ":" + w.account}
	if len(rule.NonResourceURLs) > 0 {
		spec.NonResourceAttributes = &authorizationv1.NonResourceAttributes{
			Verb: right.verb, Path: rule.NonResourceURLs[0],
		}
	} else {
		spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
			Verb: right.verb, Namespace: right.role.Namespace, Group: rule.APIGroups[0], Resource: rule.Resources[0],
			Name: strings.Join(rule.ResourceNames, ""),
		}
	}
	question, err := json.Marshal(authorizationv1.SubjectAccessReview{Spec: spec})
	testbed.Must(t, err)
	testbed.Eventually(t, fmt.Sprintf("%s is allowed: %t", right, want), func() error {
		answer, err := r.api.core.RESTClient().Post().AbsPath("/apis/authorization.k8s.io/v1/subjectaccessreviews").
			SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").
			Body(question).DoRaw(t.Context())
		testbed.Must(t, err)
		return testbed.Mentions(string(answer), fmt.Sprintf(`"allowed":%t`, want))
	})
}

// setRight stores the role with or without the right.
func (r agentRig) setRight(t *testing.T, w installedWorkload, right workloadRight, granted bool) {
	t.Helper()
	role := right.role.DeepCopy()
	if !granted {
		verbs := role.Rules[right.rule].Verbs
		verbs[slices.Index(verbs, right.verb)] = "none"
	}
	body, err := json.Marshal(role)
	testbed.Must(t, err)
	testbed.Must(t, r.api.core.RESTClient().Put().AbsPath(collectionOf(role.TypeMeta, role.Namespace), role.Name).
		SetHeader("Content-Type", "application/json").Body(body).Do(t.Context()).Error())
	r.awaitRight(t, w, right, granted)
}

// neededAlways leaves out /readyz, which most clusters open to all, and what only wildcards and custom resources need.
func (g workloadRight) neededAlways() bool {
	rule := g.role.Rules[g.rule]
	return !slices.ContainsFunc(slices.Concat(rule.Resources, rule.NonResourceURLs), func(name string) bool {
		return name == "/readyz" || name == "apiservices" || name == "customresourcedefinitions"
	})
}

// wantEachRightNeeded runs the workload without each in turn, in a namespace with no record or leader,
// and only a departed node's report.
func (r agentRig) wantEachRightNeeded(t *testing.T, w installedWorkload) {
	t.Helper()
	reports, err := cluster.NewClient(r.api.config, w.namespace)
	testbed.Must(t, err)
	for _, right := range w.rights() {
		if !right.neededAlways() {
			continue
		}
		r.setRight(t, w, right, false)
		testbed.Must(t, r.api.core.RESTClient().Delete().
			AbsPath("/apis/coordination.k8s.io/v1/namespaces", w.namespace, "leases").Do(t.Context()).Error())
		testbed.Must(t, reports.Publish(t.Context(), cluster.Report{Node: "departed"}))
		complaint := "forbidden"
		if slices.Contains(right.role.Rules[right.rule].Resources, "endpoints") {
			complaint = "read the endpoints"
		}
		p := w.start(t)
		p.Await("misses the right to "+right.String(), func() error {
			return testbed.Mentions(strings.ToLower(p.Output()), complaint)
		})
		if !p.Running() {
			t.Errorf("without the right to %s it exited: %s", right, p.Output())
		}
		p.Stop()
		r.setRight(t, w, right, true)
	}
}

func (r agentRig) wantRefused(t *testing.T, w installedWorkload, calls ...string) {
	t.Helper()
	config := rest.CopyConfig(r.api.config)
	config.BearerToken = w.token
	client, err := coreclient.NewForConfig(config)
	testbed.Must(t, err)
	for _, call := range calls {
		method, path, _ := strings.Cut(call, " ")
		err := client.RESTClient().Verb(method).AbsPath(path).Do(t.Context()).Error()
		if !apierrors.IsForbidden(err) {
			t.Errorf("%s: %s got %v, want a refusal", call, w.account, err)
		}
	}
}

func TestAgentAndRewrapperHaveTheLeastRights(t *testing.T) {
	t.Parallel()
	r := startAgentRig(t, "secrets, configmaps")
	r.addRestrictedNamespace(t)
	r.fill(t, "shop", 3)
	keyID := r.rotate(t)

	agent, rewrapper := r.install(t, "--encryption-config", r.encryptionFile())
	testbed.Must(t, testbed.Mentions(r.wantRewrapped(t, agent, rewrapper), "configmaps", "secrets"))
	r.wantKeyID(t, keyID, "shop", 0, 1, 2)

	const (
		secrets    = "/api/v1/namespaces/shop/secrets"
		ownSecrets = "/api/v1/namespaces/kms-gateway/secrets"
		scheduler  = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler"
	)
	r.wantRefused(t, agent, "GET /api/v1/secrets", "GET "+secrets, "GET "+secrets+"/s0", "PATCH "+secrets+"/s0",
		"GET "+ownSecrets, "POST "+ownSecrets, "PATCH "+scheduler, "DELETE "+scheduler,
		"POST /api/v1/namespaces/kms-gateway/pods")
	r.wantRefused(t, rewrapper, "DELETE "+secrets+"/s0", "POST "+secrets, "PATCH "+scheduler,
		"PATCH /apis/coordination.k8s.io/v1/namespaces/kms-gateway/leases/report-a")

	// A rewrapper that leaves Secrets alone has no right to them, and never makes the cluster rewrapped.
	agent, rewrapper = r.install(t, "--namespace=narrow", "--resource=configmaps", "--config", r.node.ConfigFile())
	r.wantRefused(t, rewrapper, "GET /api/v1/secrets", "PATCH "+secrets+"/s0")
	r.wantEachRightNeeded(t, agent)
	agent.start(t)
	r.wantEachRightNeeded(t, rewrapper)
	narrow := rewrapper.start(t)
	narrow.Await("completes a run", func() error { return testbed.Mentions(narrow.Output(), "RewrapComplete") })
	wait := runCtl(t, nil, 1, "cluster", "wait", "--for=rewrapped", "--config", r.node.ConfigFile(),
		"--kubeconfig", r.api.kubeconfig(), "--namespace=narrow", "--timeout=0")
	testbed.Must(t, testbed.Mentions(wait.Output(), "leaves out secrets"))
}
