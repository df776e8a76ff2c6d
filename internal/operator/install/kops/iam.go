package kops

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// grant adds the gateway's permissions to the roles that kOps manages, and
// returns the policy for those that it does not, if there are any.
func (s *spec) grant(p *plan.Plan, present *config.File) ([]plan.File, error) {
	// The policy changes at once, while nodes with the present config run until the roll ends.
	both := *p
	if present != nil {
		both.Config = &config.File{Keyrings: slices.Concat(present.Keyrings, p.Config.Keyrings)}
	}
	statements, err := both.Statements()
	if err != nil || len(statements) == 0 {
		return nil, err
	}
	var managed []string
	sawControlPlane := false
	for _, group := range s.groups {
		key := "apiserver"
		switch get(group, "spec", "role").Value {
		case "Master", "ControlPlane":
			key, sawControlPlane = "master", true
		case "APIServer":
		default:
			continue
		}
		if get(group, "spec", "iam", "profile").Value == "" {
			managed = append(managed, key)
		} else if len(p.RoleARNs) == 0 {
			return nil, fmt.Errorf("the InstanceGroup %q has an instance profile of its own, "+
				"whose name need not be its role's; "+
				"give --role-arn for each such role (see: aws iam get-instance-profile)",
				get(group, "metadata", "name").Value)
		}
	}
	if !sawControlPlane && len(p.RoleARNs) == 0 {
		managed = append(managed, "master")
		p.Notef("No control-plane InstanceGroup was given. " +
			"If those have instance profiles of their own, give --role-arn.")
	}
	for _, key := range managed {
		if err := s.addStatements(key, statements); err != nil {
			return nil, err
		}
	}
	if len(managed) > 0 {
		p.Notef("With encryptionConfig, kOps lets the control plane use every KMS key. " +
			"For a key policy that narrows this, run: kms-gatewayctl manifests iam")
	}
	if len(p.RoleARNs) == 0 {
		return nil, nil
	}
	file := plan.PolicyFile("iam-policy.json", "the policy to attach to each --role-arn", statements...)
	return []plan.File{file}, nil
}

// addStatements appends to a role's additionalPolicies those statements that it lacks.
func (s *spec) addStatements(key string, statements []plan.Statement) error {
	policies := ensure(s.cluster, "additionalPolicies", yaml.MappingNode)
	if key == "master" && plan.Index(policies, "control-plane") >= 0 {
		if plan.Index(policies, key) >= 0 {
			return fmt.Errorf("additionalPolicies has both %s and control-plane, of which kOps keeps one at random; "+
				"join them", key)
		}
		key = "control-plane"
	}
	var all []json.RawMessage
	n := get(policies, key)
	if len(n.Content) > 0 || (n.Value != "" && json.Unmarshal([]byte(n.Value), &all) != nil) {
		return fmt.Errorf("additionalPolicies.%s must be a string that holds a JSON array of statements; mend it first",
			key)
	}
	had := len(all)
	for _, statement := range statements {
		want := plan.JSON(statement)
		if !slices.ContainsFunc(all, func(have json.RawMessage) bool { return bytes.Equal(plan.JSON(have), want) }) {
			all = append(all, want)
		}
	}
	if len(all) == had {
		return nil
	}
	if err := plan.CheckPolicySize(all); err != nil {
		return fmt.Errorf("additionalPolicies.%s: %w", key, err)
	}
	set(policies, key, text(string(plan.JSON(all))))
	return nil
}
