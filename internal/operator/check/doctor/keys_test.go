package doctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

func TestAWSCausesAreToldApart(t *testing.T) {
	type rig struct {
		*fakeaws.Server
		t   *testing.T
		key fakeaws.Key
	}
	fault := func(service fakeaws.Service, f fakeaws.Fault) func(rig) {
		return func(r rig) { r.SetFault(service, fakeaws.AnyRegion, f) }
	}
	role := "--assume-role=" + fakeaws.RoleARN("kms")
	for _, c := range []struct {
		name, flag, faults, words string
		tls                       bool
		timeout                   time.Duration
		prepare                   func(rig)
	}{
		{name: "instance role", words: "assumed-role/node/|from the metadata service|until 2|encrypts and opens"},
		{
			name:  "assumed role",
			flag:  role,
			words: "assumed-role/kms/|from sts:AssumeRole, by way of the metadata service",
		},
		{
			name:    "variables",
			words:   "assumed-role/laptop/|AWS_ACCESS_KEY_ID",
			prepare: func(r rig) { setenv(r.t, r.IssueCredentials("laptop").Env()...) },
		},
		{
			name:    "no STS",
			words:   "role node (the service did not confirm it)",
			prepare: fault(fakeaws.STS, fakeaws.ErrorCode(400, "Nope", "")),
		},
		{
			name:    "no role",
			faults:  "fail credentials",
			words:   "attach a role",
			prepare: func(r rig) { r.SetInstanceRole("") },
		},
		{name: "expired", faults: "fail credentials", words: "renew", prepare: func(r rig) {
			setenv(r.t, r.IssueCredentials("laptop").Env()...)
			r.ExpireCredentials()
		}},
		{
			name:   "DNS",
			flag:   "--kms-endpoint=https://kms.invalid",
			faults: "fail dns",
			words:  "correct the name kms.invalid",
		},
		{
			name:    "TLS",
			tls:     true,
			faults:  "fail tls",
			words:   "AWS_CA_BUNDLE",
			prepare: func(r rig) { r.t.Setenv("AWS_CA_BUNDLE", "") },
		},
		{
			name:    "TLS of STS",
			tls:     true,
			flag:    role,
			faults:  "fail tls",
			words:   "AWS_CA_BUNDLE",
			prepare: func(r rig) { r.t.Setenv("AWS_CA_BUNDLE", "") },
		},
		{name: "no TLS", faults: "fail tls", words: "speaks TLS", prepare: func(r rig) {
			r.t.Setenv("AWS_ENDPOINT_URL_KMS", strings.Replace(r.URL(fakeaws.KMS), "http:", "https:", 1))
		}},
		{
			name:    "clock",
			faults:  "fail clock",
			words:   "NTP",
			prepare: func(r rig) { r.SetClockOffset(20 * time.Minute) },
		},
		{
			name:    "no Decrypt",
			faults:  "fail permission",
			words:   "principal kms:Decrypt|assumed-role/node/",
			prepare: func(r rig) { r.Deny(fakeaws.NodeRole, fakeaws.Decrypt) },
		},
		{
			name:    "no AssumeRole",
			flag:    role,
			faults:  "fail permission",
			words:   "trust policy",
			prepare: func(r rig) { r.Deny(fakeaws.NodeRole, fakeaws.AssumeRole) },
		},
		{name: "wrong role", flag: "--allowed-roles=kms", faults: "fail permission", words: "an allowed role"},
		{
			name:    "disabled",
			faults:  "fail key-state",
			words:   "enable the key",
			prepare: func(r rig) { r.SetKeyState(r.key, fakeaws.Disabled) },
		},
		{
			name:    "being deleted",
			faults:  "fail key-state",
			words:   "cancel",
			prepare: func(r rig) { r.SetKeyState(r.key, fakeaws.PendingDeletion) },
		},
		{
			name:   "closed port",
			flag:   "--kms-endpoint=http://" + testbed.FreeAddress(t),
			faults: "fail network",
			words:  "firewalls",
		},
		{name: "hang", timeout: 2 * time.Second, faults: "fail network", prepare: func(r rig) {
			setenv(r.t, r.IssueCredentials("laptop").Env()...)
			fault(fakeaws.KMS, fakeaws.Hang())(r)
		}},
		{name: "throttled", faults: "fail service", words: "quota", prepare: fault(fakeaws.KMS, fakeaws.Throttle())},
		{name: "wrong plaintext", faults: "fail round-trip", prepare: fault(fakeaws.KMS, fakeaws.WrongPlaintext())},
		{name: "idle flag", flag: "--health-kms-version=v3", faults: "warn config"},
	} {
		t.Run(c.name, func(t *testing.T) {
			aws := startAWS(t, fakeaws.Options{TLS: c.tls})
			key := aws.CreateKey(fakeaws.KeySpec{})
			if c.prepare != nil {
				c.prepare(rig{aws, t, key})
			}
			all := examine(t, Options{Timeout: c.timeout}, "--key="+key.ARN, "--listen="+testbed.SocketPath(t),
				"--health-port=", cmp.Or(c.flag, "--socket-mode=0600"))
			wantFaults(t, all, c.faults, strings.Split(c.words, "|")...)
		})
	}
}

func TestReplicasOldKeysAndEscrow(t *testing.T) {
	aws := startAWS(t, fakeaws.Options{})
	key := aws.CreateKey(fakeaws.KeySpec{Replicas: []string{"us-west-2", "eu-west-1"}})
	old := aws.CreateKey(fakeaws.KeySpec{})
	identity, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	retired := testbed.Backend{Name: "old", AWS: testbed.AWSBackend{Key: old.ARN}, DecryptOnly: true}
	flag := configFlag(t, testbed.SocketPath(t), "", retired,
		testbed.Backend{
			Name: "primary",
			AWS:  testbed.AWSBackend{Key: key.ARN, ReplicaRegions: []string{"us-west-2", "eu-west-1"}},
		},
		testbed.Backend{Name: "safe", Escrow: testbed.EscrowBackend{Recipient: identity.Recipient().String()}})
	wantFaults(t, examine(t, Options{}, flag), "", "ok round-trip primary us-west-2", "ok round-trip primary eu-west-1",
		"ok round-trip old", "kept offline")
	if got := aws.Calls(fakeaws.Decrypt, "us-west-2"); got != 2 {
		t.Errorf("the replica opened %d ciphertexts, want its own and home's", got)
	}

	aws.SetKeyState(key.In("eu-west-1"), fakeaws.Disabled)
	aws.SetKeyState(old, fakeaws.PendingDeletion)
	wantFaults(t, examine(t, Options{}, flag), "fail key-state, fail key-state", "fail key-state primary eu-west-1",
		"fail key-state old")

	aws.SetKeyState(old, fakeaws.Enabled)
	aws.Deny(fakeaws.NodeRole, fakeaws.Encrypt)
	flag = configFlag(t, testbed.SocketPath(t), "", localKey(t), retired)
	wantFaults(t, examine(t, Options{}, flag), "", "may decrypt")
	aws.DenyOnKey(old, fakeaws.Decrypt)
	wantFaults(t, examine(t, Options{}, flag), "fail permission", "fail permission old kms:Decrypt")

	calls := aws.CallsFor(old)
	retired.Retired = true
	wantFaults(t, examine(t, Options{}, configFlag(t, testbed.SocketPath(t), "", localKey(t), retired)), "")
	if aws.CallsFor(old) != calls {
		t.Error("a retired backend was called")
	}
}

func TestAKeyThatCannotBeAskedIsNotOK(t *testing.T) {
	t.Parallel()
	b := fakebackend.New(fakebackend.NewKey("old"))
	b.Set(func(_ context.Context, operation string) error {
		if operation == "wrap" {
			return &backends.Error{Kind: backends.Denied, Err: io.EOF}
		}
		return nil
	})
	one := trial{Member: policy.Member{Backend: b, DecryptOnly: true}, timeout: testbed.Patience}
	one.everywhere(t.Context())
	wantFaults(t, one.report, "fail round-trip", "audit --config")
}

// The names here reach only the name server of TestMain, which knows none.
func TestEndpointsInTheClear(t *testing.T) {
	const remote = "http://keys.invalid:8200"
	aws := startAWS(t, fakeaws.Options{})
	key := aws.CreateKey(fakeaws.KeySpec{Replicas: []string{"us-west-2"}}).ARN
	for _, backend := range []string{
		`vault: {key: k, tokenFile: /absent, address: "%s"}`,
		`gcp: {key: projects/p/locations/l/keyRings/r/cryptoKeys/k, credentialsFile: /absent, endpoint: "%s"}`,
		`azure: {key: "https://v.vault.azure.net/keys/k", managedIdentity: {endpoint: "%s"}}`,
		`aws: {key: "` + key + `", endpoint: "%s"}`,
		`aws: {key: "` + key + `", replicaRegions: [us-west-2], replicaEndpoints: {us-west-2: "%s"}}`,
	} {
		name := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
			`{version: 1, healthAddress: "", keyrings: [{listen: %q, backends: [{name: a, `+backend+`}]}]}`,
			testbed.SocketPath(t), remote))
		wantFaults(t, examine(t, Options{}, "--config="+name), "fail cleartext", remote)
		file, err := config.ReadFile(name)
		testbed.Must(t, err)
		warnings, _, err := file.Review()
		testbed.Must(t, err)
		testbed.Must(t, testbed.Mentions(fmt.Sprint(warnings), remote, "in the clear"))
	}
	t.Setenv("AWS_ENDPOINT_URL_KMS", remote)
	flag := configFlag(t, testbed.SocketPath(t), "", testbed.Backend{Name: "a", AWS: testbed.AWSBackend{Key: key}})
	wantFaults(t, examine(t, Options{}, flag), "fail cleartext, fail dns", remote)
}

func TestOnlyTheConfiguredEscrowsPrivateKeyIsAFault(t *testing.T) {
	t.Parallel()
	ours, err := age.GenerateHybridIdentity()
	testbed.Must(t, err)
	other, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	flag := configFlag(t, testbed.SocketPath(t), "", localKey(t),
		testbed.Backend{Name: "safe", Escrow: testbed.EscrowBackend{Recipient: ours.Recipient().String()}})
	notes := filepath.Dir(strings.TrimPrefix(flag, "--config=")) + "/notes"
	for key, faults := range map[string]string{other.String(): "", ours.String(): "fail escrow-key"} {
		testbed.Must(t, os.WriteFile(notes, []byte("The key is "+key+".\n"), 0o600))
		wantFaults(t, examine(t, Options{}, flag), faults)
	}
}

// A type of backend that doctor has never heard of gets the same diagnoses.
func TestAnyBackendIsDiagnosed(t *testing.T) {
	t.Parallel()
	dated := func(notBefore time.Duration) error {
		return &tls.CertificateVerificationError{
			Err: x509.CertificateInvalidError{
				Reason: x509.Expired,
				Cert:   &x509.Certificate{NotBefore: time.Now().Add(notBefore)},
			},
		}
	}
	cause := errors.New("no")
	for _, c := range []struct {
		operation, check string
		err              error
	}{
		{"refresh", "credentials", cause},
		{"refresh", "dns", &net.DNSError{Name: "login.invalid", IsTimeout: true}},
		{"wrap", "clock", dated(time.Hour)},
		{"wrap", "tls", dated(-time.Hour)},
		{"wrap", "tls", x509.HostnameError{Certificate: &x509.Certificate{}, Host: "a"}},
		{"wrap", "tls", x509.UnknownAuthorityError{}},
		{"wrap", "tls", &net.OpError{Op: "remote error", Err: cause}},
		{"wrap", "clock", &backends.Error{ClockSkew: true, Err: cause}},
		{"wrap", "credentials", &backends.Error{Kind: backends.Denied, BadCredentials: true, Err: cause}},
		{"unwrap", "permission", &backends.Error{Kind: backends.Denied, Err: cause}},
		{"unwrap", "key-state", &backends.Error{Kind: backends.KeyUnusable, Err: cause}},
		{"unwrap", "service", cause},
	} {
		b := fakebackend.New(fakebackend.NewKey("k"))
		b.Set(func(_ context.Context, operation string) error {
			if operation == c.operation {
				return fmt.Errorf("wrapped: %w", c.err)
			}
			return nil
		})
		cfg := gateway.Config{Keyrings: []gateway.Keyring{{Backends: []policy.Member{{Name: "new", Backend: b}}}}}
		wantFaults(t, checkKeys(t.Context(), cfg, Options{Timeout: testbed.Patience}), "fail "+c.check)
	}
}

func TestASlowBackendAndAForeignReplica(t *testing.T) {
	t.Parallel()
	b := fakebackend.New(fakebackend.NewKey("k"))
	b.Others = []backends.Backend{fakebackend.New(fakebackend.NewKey("k"))}
	cfg := gateway.Config{
		Keyrings: []gateway.Keyring{
			{
				Terms:    policy.Terms{Settings: policy.Settings{AttemptTimeout: 1}},
				Backends: []policy.Member{{Name: "new", Backend: b}},
			},
		},
	}
	wantFaults(t, checkKeys(t.Context(), cfg, Options{Timeout: testbed.Patience}), "fail round-trip",
		"warn latency new", "same key")
}

func TestARetiredBackendIsNotCalledAndNeedsNoFile(t *testing.T) {
	aws := startAWS(t, fakeaws.Options{})
	live := testbed.Backend{Name: "live", AWS: testbed.AWSBackend{Key: aws.CreateKey(fakeaws.KeySpec{}).ARN}}
	far := aws.CreateKey(fakeaws.KeySpec{Region: "eu-west-1"})
	old := testbed.Backend{Name: "old", AWS: testbed.AWSBackend{Key: far.ARN}}
	gone := localKey(t)
	gone.Local.KeyFile += "-absent"
	all, err := try(t, Options{}, configFlag(t, testbed.SocketPath(t), "", live, old.Retire(), gone.Retire()))
	testbed.Must(t, err)
	wantFaults(t, all, "", "retired old", "retired local")
	if calls := aws.Calls(fakeaws.Encrypt, "eu-west-1") + aws.Calls(fakeaws.Decrypt, "eu-west-1"); calls != 0 {
		t.Errorf("the retired key got %d calls", calls)
	}
}

func TestKeyringsThatShareARoleAreToldTheRule(t *testing.T) {
	aws := startAWS(t, fakeaws.Options{})
	file := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil, `{version: 1, healthAddress: "", keyrings: [
		{listen: %q, backends: [{name: a, aws: {key: %q}}]}, {listen: %q, backends: [{name: a, aws: {key: %q}}]}]}`,
		testbed.SocketPath(t), aws.CreateKey(fakeaws.KeySpec{}).ARN,
		testbed.SocketPath(t), aws.CreateKey(fakeaws.KeySpec{}).ARN))
	wantFaults(t, examine(t, Options{}, "--config="+file), "", "no other keyring names", "as decryptOnly")
}
