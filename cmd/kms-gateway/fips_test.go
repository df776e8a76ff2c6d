package main_test

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"path/filepath"
	"testing"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeazure"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakegcp"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const strictFIPS = "GODEBUG=fips140=only"

func awsOverTLS(t *testing.T) (*fakeaws.Server, testbed.Backend) {
	t.Helper()
	fake, err := fakeaws.New(fakeaws.Options{TLS: true})
	testbed.Must(t, err)
	t.Cleanup(fake.Close)
	return fake, testbed.Backend{Name: "aws", AWS: testbed.AWSBackend{Key: fake.CreateKey(fakeaws.KeySpec{}).ARN}}
}

func awaitRoundTrip(t *testing.T, n *testbed.Node) {
	t.Helper()
	n.Await("serves", func() error { return n.RoundTrip(t.Context()) })
}

func TestStrictFIPSModeReadsAndWritesEachFormat(t *testing.T) {
	t.Parallel()
	for _, format := range []string{"envelope", "direct"} {
		t.Run(format, func(t *testing.T) {
			t.Parallel()
			fake, aws := awsOverTLS(t)
			ring := testbed.Keyring{Format: format, Backends: []testbed.Backend{aws}}
			ordinary := testbed.StartNode(t, fake.Env(), ring)
			ring.StateDir = filepath.Join(t.TempDir(), "state")
			strict := testbed.StartNode(t, append(fake.Env(), strictFIPS), ring)
			awaitRoundTrip(t, ordinary)
			awaitRoundTrip(t, strict)
			sealed := []testbed.Sealed{ordinary.Seal(), strict.Seal()}
			testbed.Must(t, strict.Reload(strict.Config(ring)))
			strict.Restart(ring)
			awaitRoundTrip(t, strict)
			testbed.Must(t, strict.Opens(sealed...))
			testbed.Must(t, ordinary.Opens(sealed...))
		})
	}
}

func TestStrictFIPSModeRestartsFromTheKeyCacheInAnOutage(t *testing.T) {
	t.Parallel()
	fake, aws := awsOverTLS(t)
	ring := testbed.Ring(aws)
	ring.StateDir, ring.KeyCacheDir = filepath.Join(t.TempDir(), "state"), testbed.TmpfsDir(t)
	n := testbed.StartNode(t, append(fake.Env(), strictFIPS), ring)
	n.AwaitSlots(1)
	sealed := n.Seal()
	n.Stop()
	fake.Close()
	n.Restart(ring)
	n.Await("reads with no key service", func() error { return n.Opens(sealed) })
}

// startStrict starts a gateway with one backend, whose settings are given as YAML.
func startStrict(t *testing.T, settings string, env []string) *testbed.Gateway {
	t.Helper()
	socket := testbed.SocketPath(t)
	config := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
		"version: 1\nstateDir: ''\nkeyrings: [{listen: %q, backends: [{name: a, %s}]}]\n", socket, settings))
	return testbed.StartGateway(t, testbed.Options{
		Socket: socket, NoListen: true, Args: []string{"--config=" + config}, Env: append(env, strictFIPS),
	})
}

// azureSettings returns a function that completes a backend's settings with a login.
func azureSettings(fake *fakeazure.Server) func(login string, args ...any) string {
	fake.Rotate("k8s")
	cfg := fake.Config("k8s")
	return func(login string, args ...any) string {
		return fmt.Sprintf("azure: {key: %q, endpoint: %q, authorityHost: %q, caFile: %q, %s}",
			cfg.Key, cfg.Endpoint, cfg.AuthorityHost, cfg.CAFile, fmt.Sprintf(login, args...))
	}
}

func TestStrictFIPSModeServesFromOtherBackends(t *testing.T) {
	t.Parallel()
	google := fakegcp.New()
	t.Cleanup(google.Close)
	gcp := fmt.Sprintf("key: %q, endpoint: %q", google.CreateKey(), google.URL())
	account := testbed.WriteFile(t, "account.json", google.ServiceAccountKey("kms@project.iam.gserviceaccount.com"))

	microsoft := fakeazure.Start(t)
	azure, app := azureSettings(microsoft), "tenantId: "+fakeazure.TenantID+", clientId: "+fakeazure.ClientID
	certFile, keyFile := microsoft.NewCertificateFiles()

	secret := make([]byte, 32)
	rand.Read(secret)
	localKey := testbed.WriteFile(t, "local.key", base64.StdEncoding.AppendEncode(nil, secret))
	inner, _ := newCloud(t).serve()

	for name, settings := range map[string]string{
		"local":             fmt.Sprintf("local: {keyFile: %q}", localKey),
		"plugin":            fmt.Sprintf("plugin: {key: inner, socket: %q}", inner.Socket),
		"gcp metadata":      fmt.Sprintf("gcp: {%s}", gcp),
		"gcp key file":      fmt.Sprintf("gcp: {%s, credentialsFile: %q}", gcp, account),
		"azure managed":     azure("managedIdentity: {endpoint: %q}", microsoft.URL(fakeazure.Metadata)),
		"azure workload":    azure("workloadIdentity: {%s, tokenFile: %q}", app, microsoft.NewTokenFile()),
		"azure secret":      azure("clientSecret: {%s, secretFile: %q}", app, microsoft.NewSecretFile()),
		"azure certificate": azure("certificate: {%s, certFile: %q, keyFile: %q}", app, certFile, keyFile),
	} {
		t.Run(name, func(t *testing.T) {
			g := startStrict(t, settings, google.Env())
			g.Await("is healthy", g.Healthy)
			client := testbed.Dial(t, g.Socket)
			g.Await("serves", func() error { return client.RoundTrip(t.Context()) })
		})
	}
}

func TestStrictFIPSModeRefusesAtStartWhatCannotComply(t *testing.T) {
	t.Parallel()
	identity, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	c := newCloud(t)
	aws := fmt.Sprintf("aws: {key: %q}", c.key.ARN)
	profiles := "AWS_CONFIG_FILE=" + testbed.WriteFile(t, "aws-config", []byte(
		"[default]\nsso_session=s\nsso_account_id=111122223333\nsso_role_name=kms\n"+
			"[sso-session s]\nsso_start_url=https://start.invalid\nsso_region=us-east-1\n"+
			"[profile old]\nsso_start_url=https://start.invalid\nsso_region=us-east-1\n"+
			"sso_account_id=111122223333\nsso_role_name=kms\n"+
			"[profile short]\naws_access_key_id=test\naws_secret_access_key=test\n"+
			"[profile viashort]\nsource_profile=short\nrole_arn=arn:aws:iam::111122223333:role/kms\n"+
			"[profile chained]\nsource_profile=old\nrole_arn=arn:aws:iam::111122223333:role/kms\n"))
	microsoft := fakeazure.Start(t)
	azure := azureSettings(microsoft)
	certFile, _ := microsoft.NewCertificateFiles()

	for _, refused := range []struct {
		cause, settings string
		env             []string
	}{
		{"do without escrow", fmt.Sprintf("%s}, {name: e, escrow: {recipient: %s}", aws, identity.Recipient()), nil},
		{"single sign-on", aws, []string{profiles}},
		{"single sign-on", aws, []string{profiles, "AWS_PROFILE=chained"}},
		{"so short", aws, []string{"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=123456789"}},
		{"so short", aws, []string{profiles, "AWS_PROFILE=viashort"}},
		{"AD FS", azure("certificate: {tenantId: adfs, clientId: c, certFile: %q}", certFile), nil},
		{
			"Service Fabric", azure("managedIdentity: {endpoint: %q}", microsoft.URL(fakeazure.Metadata)),
			[]string{"IDENTITY_SERVER_THUMBPRINT=00"},
		},
	} {
		t.Run(refused.cause, func(t *testing.T) {
			g := startStrict(t, refused.settings, append(c.Env(), refused.env...))
			g.WantExit(78)
			testbed.Must(t, testbed.Mentions(g.Output(), "fips140=only forbids", refused.cause))
		})
	}
}

func TestStrictFIPSModeOutlivesAShortSecretFromAProgram(t *testing.T) {
	t.Parallel()
	c := newCloud(t)
	answer := testbed.WriteFile(t, "answer", []byte(`{"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "test"}`))
	profile := testbed.WriteFile(t, "aws-config", []byte("[default]\ncredential_process=cat "+answer+"\n"))
	g := startStrict(t, fmt.Sprintf("aws: {key: %q}", c.key.ARN), append(c.Env(), "AWS_CONFIG_FILE="+profile))
	g.Await("says why", g.Unhealthy("so short"))
}
