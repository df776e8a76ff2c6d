package targets

import (
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	stsAudience = "sts.amazonaws.com"
	tokenDir    = "/var/run/secrets/kms-gateway" //nolint:gosec // A path, not a credential.
	// tokenSeconds is a day. While the management cluster is down, nothing renews the token.
	tokenSeconds int64 = 24 * 60 * 60
)

// externalPermission is an entry of kOps's spec.iam.serviceAccountExternalPermissions.
type externalPermission struct {
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	AWS       struct {
		PolicyARNs   []string `json:"policyARNs,omitempty"`
		InlinePolicy string   `json:"inlinePolicy,omitempty"`
	} `json:"aws"`
}

// addIdentity gives the pod its AWS role, and adds the files that set the role up.
func (h *hosted) addIdentity() error {
	statements, err := h.Statements()
	irsa := h.OIDCProvider != "" || len(h.RoleARNs) > 0 || len(h.PolicyARNs) > 0
	switch {
	case err != nil:
		return err
	case len(statements) == 0 && (irsa || h.Kube2IAMRole != ""):
		return errors.New("the config has no AWS backend; remove the flags that give it an AWS role")
	case len(statements) == 0:
		return nil
	case irsa == (h.Kube2IAMRole != ""):
		return errors.New("give either --oidc-provider and --role-arn, for IRSA, or --kube2iam-role")
	}
	h.Add(plan.PolicyFile("iam-policy.json", "the permissions of the gateway's role", statements...), nil)
	if irsa {
		return h.addIRSA(statements)
	}
	role := h.Kube2IAMRole
	if !plan.IsIAM(role, "role") &&
		(strings.Contains(role, ":") || !plan.IsIAM("arn:aws:iam::000000000000:role/"+role, "role")) {
		return fmt.Errorf("--kube2iam-role must be a role's name or ARN, not %q", role)
	}
	h.annotations["iam.amazonaws.com/role"] = h.Kube2IAMRole
	h.Notef("The role must trust the nodes' role. " +
		"Until kube2iam runs on a node, a pod may get the node's own role; allowedRoles in a --config refuses it.")
	return nil
}

// addIRSA projects the token itself, so that it needs no webhook and only the gateway gets it.
func (h *hosted) addIRSA(statements []plan.Statement) error {
	if !plan.IsIAM(h.OIDCProvider, "oidc-provider") {
		return errors.New("IRSA needs --oidc-provider arn:aws:iam::ACCOUNT:oidc-provider/ISSUER, " +
			"the management cluster's; " +
			"in kOps, spec.serviceAccountIssuerDiscovery with enableAWSOIDCProvider makes one")
	}
	if len(h.RoleARNs) != 1 {
		return errors.New("IRSA needs exactly one --role-arn; kOps names the role SERVICEACCOUNT.NAMESPACE.sa.CLUSTER")
	}
	entry := externalPermission{Name: h.ServiceAccount, Namespace: h.Namespace}
	for _, policy := range h.PolicyARNs {
		if !plan.IsIAM(policy, "policy") {
			return fmt.Errorf("--policy-arn %q must be a policy's ARN, such as arn:aws:iam::111122223333:policy/NAME",
				policy)
		}
	}
	entry.AWS.PolicyARNs = h.PolicyARNs
	if len(h.PolicyARNs) == 0 {
		entry.AWS.InlinePolicy = string(plan.JSON(statements))
	}
	_, issuer, _ := strings.Cut(h.OIDCProvider, "/")
	h.Add(plan.PolicyFile("trust-policy.json", "the role's trust policy, if you create the role yourself",
		plan.Statement{
			Effect:    "Allow",
			Principal: map[string][]string{"Federated": {h.OIDCProvider}},
			Action:    []string{"sts:AssumeRoleWithWebIdentity"},
			Condition: plan.Condition{"StringEquals": {
				issuer + ":sub": {"system:serviceaccount:" + h.Namespace + ":" + h.ServiceAccount},
				issuer + ":aud": {stsAudience},
			}},
		}), nil)
	h.Add(plan.YAMLFile("kops-permissions.yaml", "add to the management cluster's spec, if kOps is to create the role",
		map[string]map[string]map[string][]externalPermission{
			"spec": {"iam": {"serviceAccountExternalPermissions": {entry}}},
		}))
	h.Notef("The OIDC provider must list the audience " + stsAudience +
		"; in kOps, add it to spec.serviceAccountIssuerDiscovery.additionalAudiences.")

	plan.Mount(&h.gateway, plan.Name+"-token", tokenDir, true, corev1.VolumeSource{
		Projected: &corev1.ProjectedVolumeSource{
			Sources: []corev1.VolumeProjection{{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{
				Audience: stsAudience, Path: "token", ExpirationSeconds: new(tokenSeconds),
			}}},
		},
	})
	gateway := &h.gateway.Containers[0]
	gateway.Env = append(gateway.Env,
		corev1.EnvVar{Name: "AWS_ROLE_ARN", Value: h.RoleARNs[0]},
		corev1.EnvVar{Name: "AWS_WEB_IDENTITY_TOKEN_FILE", Value: tokenDir + "/token"})
	return nil
}
