package kops

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	socket  = "/srv/kubernetes/kube-apiserver/kmsplugin/socket.sock"
	profile = "role: Master\n  iam: {profile: 'arn:aws:iam::111122223333:instance-profile/other'}"
)

func write(t *testing.T, content string) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "file.yaml")
	if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

// migration has the options that replace the plugin of testdata, after pairs of replacements in its spec.
func migration(t *testing.T, edits ...string) plan.Options {
	t.Helper()
	data, err := os.ReadFile("testdata/cluster.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return plan.Options{
		Image:                "example/gateway:1",
		ClusterFile:          write(t, strings.NewReplacer(edits...).Replace(string(data))),
		EncryptionConfigFile: "testdata/encryption.yaml",
	}
}

func generate(t *testing.T, o plan.Options) map[string]string {
	t.Helper()
	out, err := Generate(o)
	if err != nil {
		t.Fatal(err)
	}
	files := map[string]string{}
	for _, f := range out.Files {
		files[f.Name] = string(f.Data)
	}
	return files
}

// holds checks for each text, or for its absence after a "!".
func holds(t *testing.T, file string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if text, absent := strings.CutPrefix(text, "!"); strings.Contains(file, text) == absent {
			t.Errorf("want %q (absent: %t) in:\n%s", text, absent, file)
		}
	}
}

func TestMergeReplacesAEPAndKeepsTheRest(t *testing.T) {
	t.Parallel()
	o := migration(t)
	files := generate(t, o)
	holds(t, files["cluster.yaml"], "# Owned by", "# Upgrade in spring.", "true # Since the audit.", "# The greeting.",
		"# The only control-plane",
		"content: hello", "s3:GetObject", "kms:Decrypt", "machineType: m7i.large", `KMSv1: "true"`, `mode: "0644"`,
		"- ControlPlane",
		"key: alias/shop", "region: us-east-1", "endpoint: http://127.0.0.1:1", "tier: a b", "retryTokens: 70",
		"--debug", "listen: "+socket,
		"AWS_STS_REGIONAL_ENDPOINTS", "path: /opt/roots", "!aws-encryption-provider", "!path: /srv/kubernetes\n")
	holds(t, files["encryption-config-1-read.yaml"], "name: aws-encryption-provider", "cachesize: 1000", socket,
		"!/srv/kubernetes/socket.sock")
	holds(t, files["commands.sh"], "name='shop.example.com'", "-f encryption-config-2-write.yaml", "!lifecycle")

	o.ClusterFile = write(t, files["cluster.yaml"])
	for _, present := range []string{o.EncryptionConfigFile, write(t, files["encryption-config-2-write.yaml"]), ""} {
		o.EncryptionConfigFile = present
		again := generate(t, o)
		if again["cluster.yaml"] != files["cluster.yaml"] {
			t.Errorf("with %q, a second merge gives:\n%s", present, again["cluster.yaml"])
		}
		if present == "" && len(again) != 2 {
			t.Errorf("an unseen EncryptionConfiguration would be replaced:\n%s", again["commands.sh"])
		}
	}
}

func TestOldClusterStaysOnV1(t *testing.T) {
	t.Parallel()
	o := migration(t, "1.34.3", "1.24.9")
	o.KMSVersion = "v1"
	files := generate(t, o)
	holds(t, files["encryption-config.yaml"], "name: aws-encryption-provider", socket, "!v2")
	holds(t, files["cluster.yaml"], "!KMSv1")
}

func TestOwnProfilesGetAPolicyAndOverrides(t *testing.T) {
	t.Parallel()
	o := migration(t, "role: Master", profile, "name: shop.example.com", `name: "a'; b"`)
	o.RoleARNs = []string{"arn:aws:iam::111122223333:role/team/control"}
	files := generate(t, o)
	holds(t, files["iam-policy.json"], "kms:Encrypt", "kms:EncryptionContext:tier")
	holds(t, files["commands.sh"], "--role-name='control'", lifecycleOverrides, `name='a'\''; b'`, "!other")
	holds(t, files["cluster.yaml"], "!kms:Encrypt")
}

func TestFragment(t *testing.T) {
	t.Parallel()
	files := generate(t, plan.Options{Image: "example/gateway:1", Key: "alias/shop"})
	holds(t, files["cluster-fragment.yaml"], "encryptionConfig: true", "master: |", "listen: "+socket,
		"hostNetwork: true", "port: 8083")
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	otherKey := write(t, "{version: 1, keyrings: [{listen: "+socket+", "+
		"backends: [{name: a, aws: {key: alias/shop, region: us-east-1}}]}]}")
	for _, c := range []struct{ want, old, now, key, config string }{
		{want: "differs from the plugin's", key: "alias/other"},
		{want: "would strand", config: otherKey},
		{want: "--role-arn", old: "role: Master", now: profile},
		{want: "--kms-version v1", old: "1.34.3", now: "1.24.9"},
		{want: "unknown flag", old: "--debug", now: "--novel"},
		{want: "refers to a variable", old: "alias/shop", now: "$(KEY)"},
		{want: "JSON array", old: `[{"Effect"`, now: `{"Effect"`},
		{want: "no Cluster", old: "kind: Cluster", now: "kind: Other"},
		{want: "several Clusters", old: "kind: InstanceGroup", now: "kind: Cluster"},
		{want: "anchor", old: "fileAssets:", now: "fileAssets: &all"},
	} {
		o := migration(t, cmp.Or(c.old, "\x00"), c.now)
		o.Key, o.ConfigFile = c.key, c.config
		if _, err := Generate(o); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("want an error with %q, got %v", c.want, err)
		}
	}
	o := migration(t)
	o.ClusterFile, o.Key = "", "alias/other"
	if _, err := Generate(o); err == nil || !strings.Contains(err.Error(), "--cluster") {
		t.Errorf("without the present keys: %v", err)
	}
	o = migration(t)
	o.EncryptionConfigFile = ""
	if _, err := Generate(o); err == nil || !strings.Contains(err.Error(), "--encryption-config") {
		t.Errorf("without the present EncryptionConfiguration: %v", err)
	}
}

func TestSocketFollowsTheImage(t *testing.T) {
	t.Parallel()
	for image, want := range map[string]string{"cos-cloud/cos-stable-1": "/etc" + socket, "a/flatcar": socket} {
		files := generate(t, migration(t, "role: Master", "role: Master\n  image: "+image))
		holds(t, files["cluster.yaml"], "listen: "+want)
		holds(t, files["encryption-config-2-write.yaml"], "unix://"+want)
	}
}

func TestMixedImagesAreRefusedOnlyInTheControlPlane(t *testing.T) {
	t.Parallel()
	for role, refused := range map[string]bool{"Master": true, "APIServer": true, "Node": false} {
		o := migration(t, "role: Master", "role: Master\n  image: a/flatcar")
		spec, err := os.ReadFile(o.ClusterFile)
		if err != nil {
			t.Fatal(err)
		}
		o.ClusterFile = write(t,
			string(spec)+"\n---\nkind: InstanceGroup\nspec: {role: "+role+", image: cos-cloud/cos-stable-1}\n")
		_, err = Generate(o)
		if (err != nil) != refused || refused && !strings.Contains(err.Error(), "one kind of image") {
			t.Errorf("with a %s on Container-Optimized OS: %v", role, err)
		}
	}
}

func TestNotes(t *testing.T) {
	t.Parallel()
	const version = "kubernetesVersion:"
	const proxy = "egressProxy: {httpProxy: {host: proxy.example, port: 3128}}\n  " + version
	for _, c := range []struct {
		want  string
		edits []string
	}{
		{"!egressProxy", nil},
		{"does not give egressProxy", []string{version, proxy}},
		{"!egressProxy", []string{version, proxy, "AWS_STS_REGIONAL_ENDPOINTS", "HTTPS_PROXY"}},
		{"!egressProxy", []string{version, proxy, "AWS_STS_REGIONAL_ENDPOINTS", "https_proxy"}},
		{"restarts the API server", []string{"1.34.3", "1.30.9"}},
		{"!restarts the API server", []string{"1.34.3", "1.31.0"}},
	} {
		out, err := Generate(migration(t, c.edits...))
		if err != nil {
			t.Fatal(err)
		}
		holds(t, strings.Join(out.Notes, "\n"), c.want)
	}
}

func TestAEPCannotRunBesideTheEnvelopeFormat(t *testing.T) {
	t.Parallel()
	o := migration(t)
	o.ConfigFile = write(t, "{version: 1, keyrings: [{listen: "+socket+", backends: [{name: a, "+
		"aws: {key: alias/shop, region: us-east-1, encryptionContext: {cluster: shop, tier: a b}}}]}]}")
	if _, err := Generate(o); err == nil || !strings.Contains(err.Error(), "format: direct") {
		t.Errorf("got %v", err)
	}
}

func TestNodesKeepTheirRightsUntilTheyAreReplaced(t *testing.T) {
	t.Parallel()
	o := plan.Options{Image: "example/gateway:1", RoleARNs: []string{"arn:aws:iam::111122223333:role/control"}}
	spec := "{apiVersion: kops.k8s.io/v1alpha2, kind: Cluster, metadata: {name: c}}"
	for _, role := range []string{"", ", decryptOnly: true"} {
		o.ClusterFile = write(t, spec)
		o.ConfigFile = write(t, "{version: 1, keyrings: [{listen: "+socket+", backends: ["+
			"{name: a, aws: {key: a}"+role+"}, {name: b, aws: {key: b}}]}]}")
		files := generate(t, o)
		spec = files["cluster.yaml"]
		holds(t, strings.Join(strings.Fields(files["iam-policy.json"]), ""),
			`["kms:Encrypt","kms:Decrypt"],"Resource":["arn:aws:kms:*:*:key/a"]`)
	}
	holds(t, spec, `mode: "0600"`)
}
