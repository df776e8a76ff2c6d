package kops

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const lifecycleOverrides = " --lifecycle-overrides " +
	"IAMRole=ExistsAndWarnIfChanges,IAMRolePolicy=ExistsAndWarnIfChanges,IAMInstanceProfileRole=ExistsAndWarnIfChanges"

// commands lists what to run, in order, on a cluster that exists.
func (s *spec) commands(p *plan.Plan, cluster plan.File, policy []plan.File) plan.File {
	lines := []string{"# Run in this directory, with KOPS_STATE_STORE set.", "set -eu"}
	name, apply := quote(s.name), "kops replace -f "+cluster.Name
	if s.name == "" {
		name, apply = `"${KOPS_CLUSTER_NAME:?}"`, `kops edit cluster --name "$name" # Add the fields of `+cluster.Name
	}
	lines = append(lines, "name="+name)
	for _, f := range policy {
		for _, role := range p.RoleARNs {
			lines = append(lines, fmt.Sprintf("aws iam put-role-policy --role-name=%s --policy-name kms-gateway "+
				"--policy-document file://%s", quote(path.Base(role)), f.Name))
		}
	}
	update := `kops update cluster --name "$name" --yes`
	hasProfile := func(group *yaml.Node) bool { return get(group, "spec", "iam", "profile").Value != "" }
	if len(p.RoleARNs) > 0 || slices.ContainsFunc(s.groups, hasProfile) {
		update += lifecycleOverrides
	}
	// Forced, since a node that is passed over would not read what the others write next.
	roll := []string{
		update,
		`kops rolling-update cluster --name "$name" --instance-group-roles control-plane,apiserver --force --yes`,
		`kops validate cluster --name "$name" --wait 15m`,
	}
	lines = append(lines, apply)
	for _, step := range p.Steps {
		lines = append(lines, "", "# "+step.Purpose,
			`kops create secret encryptionconfig --name "$name" --force -f `+step.Name)
		lines = append(lines, roll...)
	}
	if len(p.Steps) == 0 {
		lines = append(lines, roll...)
	}
	return plan.File{
		Name:    "commands.sh",
		Purpose: "the commands that apply these files, in order",
		Data:    []byte(strings.Join(lines, "\n") + "\n"),
	}
}

// quote makes one shell word of any text.
func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
