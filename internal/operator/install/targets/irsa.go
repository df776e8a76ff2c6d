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

// addIRSA projects the token itself, so that it needs no webhook and only the gateway gets it.
func addIRSA(b *bundle, p *plan.Plan, pod *corev1.PodTemplateSpec, statements []plan.Statement) error {
	if !plan.IsIAM(p.OIDCProvider, "oidc-provider") {
		return errors.New("IRSA needs --oidc-provider arn:aws:iam::ACCOUNT:oidc-provider/ISSUER, " +
			"the management cluster's; " +
			"in kOps, spec.serviceAccountIssuerDiscovery with enableAWSOIDCProvider makes one")
	}
	if len(p.RoleARNs) != 1 {
		return errors.New("IRSA needs exactly one --role-arn; kOps names the role SERVICEACCOUNT.NAMESPACE.sa.CLUSTER")
	}
	entry := externalPermission{Name: p.ServiceAccount, Namespace: p.Namespace}
	for _, policy := range p.PolicyARNs {
		if !plan.IsIAM(policy, "policy") {
			return fmt.Errorf("--policy-arn %q must be a policy's ARN, such as arn:aws:iam::111122223333:policy/NAME",
				policy)
		}
	}
	entry.AWS.PolicyARNs = p.PolicyARNs
	if len(p.PolicyARNs) == 0 {
		inline, err := plan.JSON(statements)
		if err != nil {
			return err
		}
		entry.AWS.InlinePolicy = string(inline)
	}
	_, issuer, _ := strings.Cut(p.OIDCProvider, "/")
	b.add(plan.JSONFile("trust-policy.json", "the role's trust policy, if you create the role yourself",
		plan.NewPolicy(plan.Statement{
			Effect:    "Allow",
			Principal: map[string][]string{"Federated": {p.OIDCProvider}},
			Action:    []string{"sts:AssumeRoleWithWebIdentity"},
			Condition: plan.Condition{"StringEquals": {
				issuer + ":sub": {"system:serviceaccount:" + p.Namespace + ":" + p.ServiceAccount},
				issuer + ":aud": {stsAudience},
			}},
		})))
	b.add(plan.YAMLFile("kops-permissions.yaml", "add to the management cluster's spec, if kOps is to create the role",
		map[string]map[string]map[string][]externalPermission{
			"spec": {"iam": {"serviceAccountExternalPermissions": {entry}}},
		}))
	b.Notes = append(b.Notes,
		"The OIDC provider must list the audience "+stsAudience+
			"; in kOps, add it to spec.serviceAccountIssuerDiscovery.additionalAudiences.")

	const volume = plan.Name + "-token"
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
		Name: volume,
		VolumeSource: corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{
			Sources: []corev1.VolumeProjection{{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{
				Audience: stsAudience, Path: "token", ExpirationSeconds: new(tokenSeconds),
			}}},
		}},
	})
	gateway := &pod.Spec.InitContainers[0]
	gateway.VolumeMounts = append(gateway.VolumeMounts, corev1.VolumeMount{
		Name:      volume,
		MountPath: tokenDir,
		ReadOnly:  true,
	})
	gateway.Env = append(gateway.Env,
		corev1.EnvVar{Name: "AWS_ROLE_ARN", Value: p.RoleARNs[0]},
		corev1.EnvVar{Name: "AWS_WEB_IDENTITY_TOKEN_FILE", Value: tokenDir + "/token"})
	return nil
}
