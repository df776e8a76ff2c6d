package install_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func configOf(t *testing.T, listen, backends string) string {
	return file(t, fmt.Sprintf("{version: 1, keyrings: [{listen: %q, backends: [%s]}]}", listen, backends))
}

func TestPolicyOfAnAliasOutlastsAMove(t *testing.T) {
	t.Parallel()
	for context, condition := range map[string]string{
		"{}": `"Null":{"kms:EncryptionContextKeys":["true"]}`,
		"{c: d}": `"ForAllValues:StringEquals":{"kms:EncryptionContextKeys":["c"]},` +
			`"StringEquals":{"kms:EncryptionContext:c":["d"]}`,
	} {
		o := plan.Options{ConfigFile: configOf(t, "/run/kms/s",
			"{name: a, aws: {key: 'arn:aws:kms:eu-west-1:111122223333:alias/a', encryptionContext: "+context+"}}")}
		mentions(t, generate(t, "iam", o)["iam-policy.json"], `{"Action":["kms:Decrypt"],"Condition":{`+condition+
			`},"Effect":"Allow","Resource":["arn:aws:kms:eu-west-1:111122223333:key/*"]}`)
	}
}

func TestKeyPolicyEndsGrantsAndARetiredKeyOnlyDecrypts(t *testing.T) {
	t.Parallel()
	files := generate(t, "iam", plan.Options{RoleARNs: []string{role}, ConfigFile: configOf(t, "/run/kms/s",
		"{name: a, aws: {key: '"+key+"'}, retired: true}, {name: b, aws: {key: b}}")})
	mentions(t, files["key-policy-1.json"], `{"ArnNotEquals":{"aws:PrincipalArn":["`+role+`"]}},"Effect":"Deny"`)
	mentions(t, files["iam-policy.json"], `{"Action":["kms:Decrypt"],"Effect":"Allow","Resource":["`+key+`"]}`)
}

func TestAPolicyThatIAMWouldNotTakeIsRefused(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ target, role string }{{"iam", ""}, {"iam", role}, {"kops", ""}} {
		var backends string
		for i := range 4 {
			backends += fmt.Sprintf("{name: b%d, aws: {key: k%[1]d, assumeRole: %q, encryptionContext: {c: %s}}},",
				i, c.role, strings.Repeat("x", 2600))
		}
		_, err := install.Generate(c.target, plan.Options{Image: "i", ConfigFile: configOf(t, "/run/kms/s", backends)})
		testbed.Must(t, testbed.Mentions(fmt.Sprint(err), "may have 10240"))
	}
}
