package targets

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const principalARN = "aws:PrincipalArn"

// IAM generates the least policies for a config, and a policy for each key.
func IAM(o plan.Options) (plan.Output, error) {
	p, err := plan.New(o, plan.Layout{})
	if err != nil {
		return plan.Output{}, err
	}
	grants, err := p.Grants()
	if err != nil {
		return plan.Output{}, err
	}
	if len(grants) == 0 {
		return plan.Output{}, errors.New("the config has no AWS backend, so it needs no IAM policy")
	}
	own, err := p.Statements()
	// Pod Identity's session tags pass on to an assumed role, which STS counts as setting them.
	for i, s := range own {
		if slices.Contains(s.Action, "sts:AssumeRole") {
			own[i].Action = append(own[i].Action, "sts:TagSession")
		}
	}
	b := plan.Draft{Err: err}
	b.Add(plan.PolicyFile("iam-policy.json", "attach to the role that the gateway starts with", own...),
		plan.CheckPolicySize(own))
	for i, group := range groupBy(grants, func(g plan.Grant) string { return g.Role }) {
		statements := plan.RoleStatements(group)
		purpose := fmt.Sprintf("attach to %q, which must trust the role that the gateway starts with "+
			"(under Pod Identity, for sts:TagSession too)", group[0].Role)
		file := plan.PolicyFile(fmt.Sprintf("role-policy-%d.json", i+1), purpose, statements...)
		b.Add(file, plan.CheckPolicySize(statements))
	}
	for i, group := range groupBy(grants, func(g plan.Grant) string { return g.Key }) {
		if statements := keyPolicy(group, o.RoleARNs); statements != nil {
			purpose := fmt.Sprintf("the key policy of %q and of each replica", group[0].Key)
			b.Add(plan.PolicyFile(fmt.Sprintf("key-policy-%d.json", i+1), purpose, statements...), nil)
		} else {
			b.Notef("Give --role-arn to get a key policy for %q.", group[0].Key)
		}
	}
	b.Notes = append(b.Notes,
		"kOps lets control-plane roles use every key, so only the key policy narrows access. "+
			"It shuts out all other users of the key.",
		"For an alias, the policy lets the role decrypt with any key beside it, under the same encryption context, "+
			"so that the alias can move. A key's ARN gives a narrower policy.")
	return b.Output, b.Err
}

// groupBy keeps the order of first mention, and drops grants whose name is empty.
func groupBy(grants []plan.Grant, name func(plan.Grant) string) (groups [][]plan.Grant) {
	for _, g := range grants {
		if i := slices.IndexFunc(groups, func(group []plan.Grant) bool { return name(group[0]) == name(g) }); i >= 0 {
			groups[i] = append(groups[i], g)
		} else if name(g) != "" {
			groups = append(groups, []plan.Grant{g})
		}
	}
	return groups
}

// keyPolicy lets the account manage a key but neither use it nor make grants,
// so that no IAM policy can give its use to a role that is not named here. Only a Deny also ends earlier grants.
func keyPolicy(grants []plan.Grant, ambient []string) []plan.Statement {
	var uses []plan.Statement
	var users []string
	for _, g := range grants {
		roles := ambient
		if g.Role != "" {
			roles = []string{g.Role}
		}
		if len(roles) == 0 {
			return nil // Nothing says who is to use the key.
		}
		s := g.Statement
		s.Principal, s.Resource, s.Condition = map[string][]string{"AWS": {"*"}}, []string{"*"}, maps.Clone(s.Condition)
		// IAM would store a role in Principal by its id, which a re-created role lacks.
		s.Condition["ArnEquals"] = map[string][]string{principalARN: roles}
		delete(s.Condition, plan.AliasOperator) // This policy is on the key itself.
		uses, users = append(uses, s), append(users, roles...)
	}
	uses = append(uses, plan.Statement{
		Effect: "Deny", Principal: map[string][]string{"AWS": {"*"}}, Resource: []string{"*"},
		Action:    []string{"kms:CreateGrant", "kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey*", "kms:ReEncrypt*"},
		Condition: plan.Condition{"ArnNotEquals": {principalARN: slices.Compact(slices.Sorted(slices.Values(users)))}},
	})
	owner, err := arn.Parse(grants[0].Key)
	if err != nil { // A bare key is in its user's account, and roles are valid ARNs.
		owner, _ = arn.Parse(users[0])
	}
	root := arn.ARN{Partition: owner.Partition, Service: "iam", AccountID: owner.AccountID, Resource: "root"}
	return slices.Insert(uses, 0, plan.Statement{
		Effect: "Allow", Principal: map[string][]string{"AWS": {root.String()}}, Resource: []string{"*"},
		Action: []string{
			"kms:CancelKeyDeletion", "kms:CreateAlias", "kms:Delete*", "kms:Describe*", "kms:Disable*", "kms:Enable*",
			"kms:Get*", "kms:ImportKeyMaterial", "kms:List*", "kms:PutKeyPolicy", "kms:ReplicateKey", "kms:RevokeGrant",
			"kms:RotateKeyOnDemand", "kms:ScheduleKeyDeletion", "kms:TagResource", "kms:UntagResource", "kms:Update*",
		},
	})
}
