package plan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws/arn"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
)

// Statement is an entry of an IAM policy.
type Statement struct {
	Effect    string
	Principal map[string][]string `json:",omitempty"`
	Action    []string
	Resource  []string  `json:",omitempty"`
	Condition Condition `json:",omitempty"`
}

// Condition maps an operator to keys and their values.
type Condition map[string]map[string][]string

// PolicyFile wraps statements in a policy document.
func PolicyFile(name, purpose string, statements ...Statement) File {
	return File{Name: name, Purpose: purpose, Data: JSON(struct {
		Version   string
		Statement []Statement
	}{"2012-10-17", statements})}
}

// CheckPolicySize refuses statements that IAM would not put on one role. It counts no white space between words.
func CheckPolicySize[S Statement | json.RawMessage](statements []S) error {
	const limit, wrapper = 10240, len(`{"Version":"2012-10-17","Statement":}`)
	text, err := json.Marshal(statements)
	if size := wrapper + len(text); size > limit {
		return fmt.Errorf("the IAM policy would have %d characters, and a role's inline policies may have %d in all; "+
			"remove keys that are no longer needed, or spread the keys over roles with assumeRole", size, limit)
	}
	return err
}

// Grant is what one AWS backend needs.
type Grant struct {
	// Key is the key as configured, and Role the role to assume for it, if any.
	Key, Role string
	Statement Statement
}

// Grants lists the needs of the config's AWS backends.
func (p *Plan) Grants() (grants []Grant, err error) {
	for _, b := range p.Config.Backends() {
		if b.AWS == nil {
			continue
		}
		if strings.ContainsAny(b.AWS.Key+b.AWS.AssumeRole, "*?$") {
			return nil, fmt.Errorf("backend %q: IAM would read *, ? or $ in its key or role as a pattern; "+
				"name exactly one", b.Name)
		}
		statement := keyStatement(b.AWS, p.partition(b.AWS), b.DecryptOnly || b.Retired)
		grants = append(grants, Grant{b.AWS.Key, b.AWS.AssumeRole, statement})
	}
	return grants, nil
}

// Statements returns the least that the gateway's own credentials need: the
// use of its keys, or of the roles that it assumes for them. It is empty if no
// backend is on AWS.
func (p *Plan) Statements() ([]Statement, error) {
	grants, err := p.Grants()
	var own []Grant
	var roles []string
	for _, g := range grants {
		if g.Role == "" {
			own = append(own, g)
		} else if !slices.Contains(roles, g.Role) {
			roles = append(roles, g.Role)
		}
	}
	statements := RoleStatements(own)
	if len(roles) > 0 {
		statements = append(statements, Statement{Effect: "Allow", Action: []string{"sts:AssumeRole"}, Resource: roles})
	}
	return statements, cmp.Or(err, CheckPolicySize(statements))
}

// RoleStatements returns what one role needs for these grants, each statement once.
func RoleStatements(grants []Grant) (statements []Statement) {
	add := func(s Statement) {
		if !slices.ContainsFunc(statements, func(have Statement) bool { return reflect.DeepEqual(have, s) }) {
			statements = append(statements, s)
		}
	}
	for _, g := range grants {
		add(g.Statement)
		if g.Statement.Condition[AliasOperator] != nil {
			add(formerTargets(g.Statement))
		}
	}
	return statements
}

// AliasOperator is that of the condition that ties a statement to an alias's present key.
const AliasOperator = "ForAnyValue:StringEquals"

// formerTargets keeps data readable once an alias has moved. No condition can name the keys that it has left, so
// only the encryption context narrows this: the same one, or none.
func formerTargets(s Statement) Statement {
	s.Action, s.Condition = []string{"kms:Decrypt"}, maps.Clone(s.Condition)
	delete(s.Condition, AliasOperator)
	if len(s.Condition) == 0 {
		s.Condition["Null"] = map[string][]string{"kms:EncryptionContextKeys": {"true"}}
	}
	return s
}

func keyStatement(c *awskms.Config, partition string, decryptOnly bool) Statement {
	s := Statement{Effect: "Allow", Action: []string{"kms:Encrypt", "kms:Decrypt"}, Condition: Condition{}}
	if decryptOnly {
		s.Action = []string{"kms:Decrypt"}
	}
	key, err := arn.Parse(c.Key)
	if err != nil { // A bare id or alias.
		key = arn.ARN{Partition: partition, Service: "kms", AccountID: "*", Resource: c.Key}
		if !strings.HasPrefix(c.Key, "alias/") {
			key.Resource = "key/" + c.Key
		}
	}
	if strings.HasPrefix(key.Resource, "alias/") {
		// IAM judges the key behind an alias, never the alias's own ARN.
		s.Condition[AliasOperator] = map[string][]string{"kms:ResourceAliases": {key.Resource}}
		key.Resource = "key/*"
	}
	for _, region := range append([]string{cmp.Or(c.Region, key.Region, "*")}, c.ReplicaRegions...) {
		key.Region = region
		s.Resource = append(s.Resource, key.String())
	}
	if len(c.EncryptionContext) > 0 {
		literal := strings.NewReplacer("$", "${$}").Replace // Else ${...} would be a policy variable.
		pairs, names := map[string][]string{}, []string(nil)
		for _, name := range slices.Sorted(maps.Keys(c.EncryptionContext)) {
			pairs["kms:EncryptionContext:"+name] = []string{literal(c.EncryptionContext[name])}
			names = append(names, literal(name))
		}
		s.Condition["StringEquals"] = pairs
		s.Condition["ForAllValues:StringEquals"] = map[string][]string{"kms:EncryptionContextKeys": names}
	}
	return s
}

// partition returns that of a bare id or alias, which is its caller's. Without
// a role or a region to tell, it is a wildcard: no role reaches beyond its own.
func (p *Plan) partition(c *awskms.Config) string {
	for _, name := range append([]string{c.AssumeRole}, p.RoleARNs...) {
		if role, err := arn.Parse(name); err == nil {
			return role.Partition
		}
	}
	if c.Region == "" {
		return "*"
	}
	for prefix, partition := range map[string]string{
		"cn-": "aws-cn", "us-gov-": "aws-us-gov", "eusc-": "aws-eusc",
		"us-iso-": "aws-iso", "us-isob-": "aws-iso-b", "eu-isoe-": "aws-iso-e", "us-isof-": "aws-iso-f",
	} {
		if strings.HasPrefix(c.Region, prefix) {
			return partition
		}
	}
	return "aws"
}
