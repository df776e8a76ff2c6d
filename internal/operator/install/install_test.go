package install_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	key  = "arn:aws:kms:us-east-1:111122223333:key/mrk-1"
	role = "arn:aws:iam::111122223333:role/kms"
	oidc = "arn:aws:iam::111122223333:oidc-provider/issuer.example/a"
)

func generate(t *testing.T, target string, o plan.Options) map[string][]byte {
	t.Helper()
	o.Image = "image:1"
	out, err := install.Generate(target, o)
	testbed.Must(t, err)
	files := map[string][]byte{}
	for _, f := range out.Files {
		files[f.Name] = f.Data
		wantStart(t, f.Name, f.Data)
	}
	return files
}

func file(t *testing.T, text string) string { return testbed.WriteFile(t, "in.yaml", []byte(text)) }

func encryption(t *testing.T, resources string) string {
	return file(t,
		"apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources: ["+resources+"]")
}

// mentions looks for words in a file turned into compact JSON.
func mentions(t *testing.T, data []byte, words ...string) {
	t.Helper()
	text, err := yaml.YAMLToJSON(data)
	testbed.Must(t, err)
	testbed.Must(t, testbed.Mentions(string(text), words...))
}

func providers(t *testing.T, data []byte) string {
	var c apiv1.EncryptionConfiguration
	testbed.Must(t, yaml.UnmarshalStrict(data, &c))
	var words []string
	for _, r := range c.Resources {
		words = append(words, fmt.Sprint(r.Resources))
		for _, p := range r.Providers {
			switch {
			case p.KMS != nil:
				words = append(words, p.KMS.Name+"@"+strings.TrimPrefix(p.KMS.Endpoint, "unix://"))
			case p.AESCBC != nil:
				words = append(words, p.AESCBC.Keys[0].Secret)
			default:
				words = append(words, "identity")
			}
		}
	}
	return strings.Join(words, " ")
}

func TestStepsKeepEveryProvider(t *testing.T) {
	t.Parallel()
	const ours, old = "kms-gateway@/var/run/kmsplugin/socket.sock", "kms-gateway@/old/s"
	const secret = "KEYSKEYSKEYSKEYSKEYSKEYSKEYSKEYS"
	for resources, want := range map[string][]string{
		`{resources: [events], providers: [{identity: {}}]}, ` +
			`{resources: ["*.*"], providers: [{aescbc: {keys: [{name: a, secret: ` + secret + `}]}}]}`: {
			"[events] identity [*.*] " + secret + " " + ours, "[events] identity [*.*] " + ours + " " + secret},
		`{resources: [events], providers: [{identity: {}}]}`: {
			"[events] identity [secrets] identity " + ours, "[events] identity [secrets] " + ours + " identity"},
		`{resources: [secrets], providers: [{kms: {name: kms-gateway, endpoint: "unix:///old/s"}}]}`: {
			"[secrets] " + old + " kms-gateway-2@/old/s", "[secrets] kms-gateway-2@/old/s " + old},
		`{resources: [secrets], providers: [{kms: {apiVersion: v2, name: aep, endpoint: "unix:///@s"}}, ` +
			`{identity: {}}]}`: {
			"[secrets] aep@/@s identity"},
	} {
		files := generate(t, "systemd", plan.Options{Key: key, EncryptionConfigFile: encryption(t, resources)})
		var got []string
		var last []byte
		for _, name := range slices.Sorted(maps.Keys(files)) {
			if strings.HasPrefix(name, "encryption") {
				got, last = append(got, providers(t, files[name])), files[name]
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		again := generate(t, "systemd", plan.Options{Key: key, EncryptionConfigFile: file(t, string(last))})
		if string(again["encryption-config.yaml"]) != string(last) ||
			string(again["config.yaml"]) != string(files["config.yaml"]) {
			t.Errorf("a second run changed %s", last)
		}
	}
}

func TestAwkwardValuesStayText(t *testing.T) {
	t.Parallel()
	context := map[string]string{"<<": " a\n\"b\": 'c'\n---\n", "null": "010", "e": "", "v": "${aws:username} %n"}
	files := generate(t, "static-pod", plan.Options{
		Key:               key,
		EncryptionContext: context,
		OTLPEndpoint:      "http://h/$(HOME)",
	})
	parsed, err := config.Parse(files["config.yaml"], "/")
	testbed.Must(t, err)
	if k := parsed.Keyrings[0]; k.Format != "envelope" || !maps.Equal(k.Backends[0].AWS.EncryptionContext, context) {
		t.Errorf("the config became %s", files["config.yaml"])
	}
	mentions(t, files["kms-gateway.yaml"], `"value":"http://h/$$(HOME)"`)
	mentions(t, generate(t, "iam", plan.Options{Key: key, EncryptionContext: context})["iam-policy.json"],
		`["${$}{aws:username} %n"]`)

	files = generate(t, "systemd", plan.Options{
		OTLPEndpoint: `http://h/?"%n"$A`,
		ConfigFile: file(t,
			`{version: 1, keyrings: [{listen: '/a "%n" $B\#/s', backends: [{name: a, aws: {key: k}}]}]}`),
	})
	testbed.Must(t, testbed.Mentions(string(files["kms-gateway.service"]),
		`mkdir -p "/a \"%%n\" $$B\\#"`, `ReadWritePaths="-/a \"%%n\" $B\\#"`, `ENDPOINT=http://h/?\"%%n\"$A"`))
	mentions(t, files["encryption-config-2-write.yaml"], `unix:///a%20%22%25n%22%20$B%5C%23/s`)
}

func TestPodMountsEachNamedFile(t *testing.T) {
	t.Parallel()
	files := generate(t, "static-pod", plan.Options{
		ConfigFile: file(t, `{version: 1, keyrings: [{listen: /run/kms/s, outageLease: 90m, backends: [
  {name: p, plugin: {key: k, socket: "unix:///run/old/s"}},
  {name: v, vault: {address: "https://v", key: k, caFile: /etc/absent-ca.pem,
    appRole: {roleId: r, secretIdFile: /etc/absent/id}}}]}]}`),
	})
	var pod corev1.Pod
	testbed.Must(t, yaml.UnmarshalStrict(files["kms-gateway.yaml"], &pod))
	got := map[string]bool{}
	for _, m := range pod.Spec.Containers[0].VolumeMounts {
		got[m.MountPath] = m.ReadOnly
	}
	want := map[string]bool{
		"/run/kms":             false,
		"/var/lib/kms-gateway": false,
		"/run/old":             false,
		"/etc/kms-gateway":     true,
		"/etc/absent-ca.pem":   true,
		"/etc/absent":          true,
	}
	if !maps.Equal(got, want) {
		t.Errorf("the mounts, and whether each is read-only: %v", got)
	}
	mentions(t, files["kms-gateway.yaml"], `"drop":["ALL"]`, `"readOnlyRootFilesystem":true`,
		`"host":"127.0.0.1","path":"/livez","port":8083`)
	mentions(t, files["config.yaml"], `"outageLease":"1h30m0s"`, `"caFile":"/etc/absent-ca.pem","key":"k"}`)
}

func TestIAMIsLeast(t *testing.T) {
	t.Parallel()
	files := generate(t, "iam", plan.Options{
		RoleARNs: []string{role},
		ConfigFile: file(t, `{version: 1, keyrings: [{listen: /run/kms/s, backends: [
  {name: a, aws: {key: "`+key+`", replicaRegions: [us-west-2], encryptionContext: {c: d}}},
  {name: b, decryptOnly: true, aws: {key: alias/old, region: eu-west-1, assumeRole: "`+role+`2"}}]}]}`),
	})
	mentions(t, files["iam-policy.json"], `"Resource":["`+key+`","arn:aws:kms:us-west-2:111122223333:key/mrk-1"]`,
		`"kms:EncryptionContext:c":["d"]`,
		`{"Action":["sts:AssumeRole","sts:TagSession"],"Effect":"Allow","Resource":["`+role+`2"]}`)
	mentions(t, files["role-policy-1.json"], `"Action":["kms:Decrypt"]`, `"kms:ResourceAliases":["alias/old"]`,
		"arn:aws:kms:eu-west-1:*:key/*")
	mentions(t, files["key-policy-1.json"], `"ArnEquals":{"aws:PrincipalArn":["`+role+`"]}`, "111122223333:root",
		`"kms:EncryptionContext:c"`, `"kms:ImportKeyMaterial"`)
	mentions(t, files["key-policy-2.json"],
		`{"Action":["kms:Decrypt"],"Condition":{"ArnEquals":{"aws:PrincipalArn":["`+role+`2"]}},`+
			`"Effect":"Allow","Principal":{"AWS":["*"]},"Resource":["*"]}`,
		`"Principal":{"AWS":["arn:aws:iam::111122223333:root"]}`)
}

func TestPartitionOfABareKey(t *testing.T) {
	t.Parallel()
	const chinaRole = "arn:aws-cn:iam::111122223333:role/kms"
	for _, tc := range []struct{ settings, role, want string }{
		{settings: "region: eu-west-1", want: "aws:kms:eu-west-1"},
		{settings: "region: cn-north-1", want: "aws-cn:kms:cn-north-1"},
		{settings: "region: us-gov-west-1", want: "aws-us-gov:kms:us-gov-west-1"},
		{settings: "region: eusc-de-east-1", want: "aws-eusc:kms:eusc-de-east-1"},
		{settings: "region: us-iso-east-1", want: "aws-iso:kms:us-iso-east-1"},
		{settings: "region: us-isob-east-1", want: "aws-iso-b:kms:us-isob-east-1"},
		{settings: "region: eu-isoe-west-1", want: "aws-iso-e:kms:eu-isoe-west-1"},
		{settings: "region: us-isof-south-1", want: "aws-iso-f:kms:us-isof-south-1"},
		{role: chinaRole, want: "aws-cn:kms:*"},
		{want: "*:kms:*"},
	} {
		o := plan.Options{ConfigFile: file(t,
			`{version: 1, keyrings: [{listen: /run/kms/s, backends: [{name: a, aws: {key: k1, `+tc.settings+`}}]}]}`)}
		if tc.role != "" {
			o.RoleARNs = []string{tc.role}
		}
		mentions(t, generate(t, "iam", o)["iam-policy.json"], `"arn:`+tc.want+`:*:key/k1"`)
	}
}

func TestSidecarIdentity(t *testing.T) {
	t.Parallel()
	o := plan.Options{Key: key, Namespace: "a", OIDCProvider: oidc, RoleARNs: []string{role}}
	files := generate(t, "sidecar", o)
	mentions(t, files["trust-policy.json"], `"issuer.example/a:sub":["system:serviceaccount:a:kms-gateway"]`)
	mentions(t, files["kops-permissions.yaml"], `"aws":{"inlinePolicy":"[`)
	mentions(t, files["sidecar-patch.yaml"], role, "AWS_WEB_IDENTITY_TOKEN_FILE", `"serviceAccountName":"kms-gateway"`,
		`"expirationSeconds":86400`)
	o.PolicyARNs = []string{"arn:aws:iam::111122223333:policy/p"}
	list, err := json.Marshal(o.PolicyARNs)
	testbed.Must(t, err)
	mentions(t, generate(t, "sidecar", o)["kops-permissions.yaml"], `"aws":{"policyARNs":`+string(list)+"}")
	kube2iam := generate(t, "sidecar", plan.Options{Key: key, Namespace: "a", Kube2IAMRole: "kms"})
	mentions(t, kube2iam["sidecar-patch.yaml"], `"iam.amazonaws.com/role":"kms"`)
}

func TestRewrapJobRights(t *testing.T) {
	t.Parallel()
	files := generate(t, "rewrap-job", plan.Options{})
	mentions(t, files["rewrap-2-role.yaml"], `"kind":"ClusterRole","metadata":{"name":"kms-gateway-rewrap"}`,
		`"rules":[{"apiGroups":[""],"resources":["secrets"],"verbs":["list","patch"]}]`)
	if len(files) != 12 || strings.Contains(string(files["rewrap-5-job.yaml"]), "kubeconfig") {
		t.Errorf("with no --server there are %d files, and the Job is %s", len(files), files["rewrap-5-job.yaml"])
	}
	files = generate(t, "rewrap-job", plan.Options{Namespace: "010", Resources: []string{"widgets.example.com"}})
	mentions(t, files["rewrap-2-role.yaml"], `"kind":"Role"`, `"namespace":"010"`,
		`"rules":[{"apiGroups":["example.com"],"resources":["widgets"],"verbs":["list","patch"]}]`)
	mentions(t, files["rewrap-5-job.yaml"], `"--resource=widgets.example.com","--namespace=010"]`)
}

func TestKubeadmMergeKeepsTheRestAndIsIdempotent(t *testing.T) {
	t.Parallel()
	o := plan.Options{
		Key: key,
		ClusterFile: file(t,
			"{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, clusterName: c, "+
				"apiServer: {certSANs: [a]}}"),
	}
	files := generate(t, "kubeadm", o)
	mentions(t, files["kubeadm.yaml"], `"clusterName":"c"`, `"certSANs":["a"]`, `"mountPath":"/var/run/kmsplugin"`,
		`"mountPath":"/etc/kubernetes/encryption"`)
	o.ClusterFile, o.Image = file(t, string(files["kubeadm.yaml"])), "image:1"
	if _, err := install.Generate("kubeadm", o); err == nil || !strings.Contains(err.Error(), "--encryption-config") {
		t.Errorf("with the present providers unknown: %v", err)
	}
	o.EncryptionConfigFile = file(t, string(files["encryption-config-2-write.yaml"]))
	if again := generate(t, "kubeadm", o)["kubeadm.yaml"]; string(again) != string(files["kubeadm.yaml"]) {
		t.Errorf("a second run gave %s", again)
	}
}

func TestBadInputIsRefused(t *testing.T) {
	t.Parallel()
	twoSockets := encryption(t,
		`{resources: [secrets], providers: [{kms: {name: a, endpoint: "unix:///a/s"}}, `+
			`{kms: {name: b, endpoint: "unix:///b/s"}}]}`)
	for _, c := range []struct {
		target, want string
		o            plan.Options
	}{
		{"helm", "choose from", plan.Options{}},
		{"systemd", "either --key or --config", plan.Options{}},
		{"systemd", "holds a space", plan.Options{Key: "a\nb"}},
		{"systemd", "--otlp-endpoint", plan.Options{Key: key, OTLPEndpoint: "http://h/#\nUser=x"}},
		{
			"systemd",
			"control character",
			plan.Options{
				ConfigFile: file(t,
					`{version: 1, keyrings: [{listen: "/a\nb/s", backends: [{name: a, aws: {key: k}}]}]}`),
			},
		},
		{"systemd", `"/b/s"`, plan.Options{Key: key, EncryptionConfigFile: twoSockets}},
		{
			"systemd",
			"unknown field",
			plan.Options{
				Key:                  key,
				EncryptionConfigFile: encryption(t, "{resources: [secrets], providers: [{new: {}}]}"),
			},
		},
		{"systemd", "does not apply", plan.Options{Key: key, Namespace: "a"}},
		{"static-pod", "--image", plan.Options{Key: key}},
		{"static-pod", "cannot have a ServiceAccount", plan.Options{Key: key, OIDCProvider: oidc}},
		{
			"sidecar",
			"needs --oidc-provider",
			plan.Options{Key: key, Image: "i", Namespace: "a", RoleARNs: []string{role}},
		},
		{
			"sidecar",
			"--policy-arn",
			plan.Options{
				Key:          key,
				Image:        "i",
				Namespace:    "a",
				RoleARNs:     []string{role},
				OIDCProvider: oidc,
				PolicyARNs:   []string{role},
			},
		},
		{"iam", "does not apply", plan.Options{Key: key, Force: true}},
		{"rewrap-job", "--image", plan.Options{}},
		{"rewrap-job", "takes only", plan.Options{Image: "i", KMSVersion: "v1"}},
		{"rewrap-job", "or a wildcard", plan.Options{Image: "i", Resources: []string{"*"}}},
		{"rewrap-job", "--resource", plan.Options{Image: "i", Resources: []string{"pods/exec"}}},
		{"rewrap-job", "--namespace", plan.Options{Image: "i", Namespace: "$(A)"}},
		{"rewrap-job", "https URL", plan.Options{Image: "i", Server: "http://h"}},
		{"rewrap-job", "https URL", plan.Options{Image: "i", Server: "https://h\nusers: []"}},
		{"iam", "as a pattern", plan.Options{Key: "*"}},
		{
			"iam",
			"role's ARN",
			plan.Options{Key: key, RoleARNs: []string{"arn:aws:iam::111122223333:instance-profile/p"}},
		},
	} {
		if _, err := install.Generate(c.target, c.o); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.target, err, c.want)
		}
	}
}
