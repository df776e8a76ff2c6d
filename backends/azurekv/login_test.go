package azurekv_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/azurekv"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeazure"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	managed     = "managed identity"
	workload    = "workload identity"
	secret      = "client secret"
	certificate = "client certificate"
)

// login returns settings for one way to log in, and the files that they name.
func login(fake *fakeazure.Server, way string) (azurekv.Config, []string) {
	cfg := fake.Config("k8s")
	if way == secret {
		return cfg, []string{cfg.ClientSecret.SecretFile}
	}
	cfg.ClientSecret = nil
	switch way {
	case workload:
		cfg.WorkloadIdentity = &azurekv.WorkloadIdentity{
			TenantID:  fakeazure.TenantID,
			ClientID:  fakeazure.ClientID,
			TokenFile: fake.NewTokenFile(),
		}
		return cfg, []string{cfg.WorkloadIdentity.TokenFile}
	case certificate:
		certFile, keyFile := fake.NewCertificateFiles()
		cfg.Certificate = &azurekv.Certificate{
			TenantID: fakeazure.TenantID,
			ClientID: fakeazure.ClientID,
			CertFile: certFile,
			KeyFile:  keyFile,
		}
		return cfg, []string{certFile, keyFile}
	}
	cfg.ManagedIdentity = &azurekv.ManagedIdentity{Endpoint: fake.URL(fakeazure.Metadata)}
	return cfg, nil
}

func TestEachLoginGetsNewTokensOnRefreshAndRejection(t *testing.T) {
	t.Parallel()
	for _, way := range []string{managed, workload, secret, certificate} {
		t.Run(way, func(t *testing.T) {
			fake, _ := start(t)
			cfg, _ := login(fake, way)
			b := open(t, cfg)
			if b.Info().CredentialSource != way ||
				fake.Requests(fakeazure.Entra)+fake.Requests(fakeazure.Metadata)+fake.Requests(fakeazure.Vault) != 0 {
				t.Fatalf("New or Info made a call, or the source is wrong: %+v", b.Info())
			}
			wrapped := wrap(t, b)
			testbed.Must(t, b.Refresh(t.Context()))
			opens(t, b, wrapped)
			fake.RevokeTokens()
			opens(t, b, wrapped)
			if got := fake.Logins(); got != 3 {
				t.Errorf("%d logins, want 3", got)
			}
			if left := time.Until(b.Info().CredentialExpiry); left < 30*time.Minute || left > time.Hour+time.Minute {
				t.Errorf("the token is said to last %v", left)
			}
		})
	}
}

func TestLoginsShareTheirConnections(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	cfg, _ := login(fake, secret)
	b := open(t, cfg)
	wrapped := wrap(t, b)
	before := fake.Connections()
	for range 20 {
		testbed.Must(t, b.Refresh(t.Context()))
		opens(t, b, wrapped)
	}
	if opened := fake.Connections() - before; opened > 0 || fake.Logins() < 20 {
		t.Errorf("%d logins opened %d more connections", fake.Logins(), opened)
	}
}

func TestEachLoginReadsItsFilesAfresh(t *testing.T) {
	t.Parallel()
	for way, cure := range map[string]string{
		workload:    "federated credential",
		secret:      "secretFile",
		certificate: "has this client certificate",
	} {
		t.Run(way, func(t *testing.T) {
			fake, _ := start(t)
			cfg, files := login(fake, way)
			b := open(t, cfg)
			wrapped := wrap(t, b)
			fake.RevokeCredentials()
			if e := fails(t, b.Refresh(t.Context()), backends.Denied, cure); !e.BadCredentials {
				t.Error("the denial is not marked")
			}
			testbed.Must(t, os.Remove(files[0]))
			fails(t, b.Refresh(t.Context()), backends.Outage, files[0])
			opens(t, b, wrapped) // The token in hand serves on.

			_, renewed := login(fake, way)
			for i := range files {
				testbed.Must(t, os.Rename(renewed[i], files[i]))
			}
			fake.RevokeTokens()
			opens(t, b, wrapped)
		})
	}
}

func TestATokenIsRenewedWithoutADenial(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	fake.SetTokenLife(4 * time.Second)
	b := open(t, fake.Config("k8s"))
	wrapped := wrap(t, b)
	testbed.Eventually(t, "a second login", func() error {
		opens(t, b, wrapped)
		if fake.Logins() < 2 {
			return fmt.Errorf("%d logins", fake.Logins())
		}
		return nil
	})
}

func TestWorkloadIdentityDefaultsToTheEnvironment(t *testing.T) {
	fake, _ := start(t)
	cfg, files := login(fake, workload)
	cfg.WorkloadIdentity = &azurekv.WorkloadIdentity{}
	t.Setenv("AZURE_TENANT_ID", fakeazure.TenantID)
	t.Setenv("AZURE_CLIENT_ID", fakeazure.ClientID)
	t.Setenv("AZURE_FEDERATED_TOKEN_FILE", "")
	fails(t, wrapError(t, open(t, cfg)), backends.Outage, "AZURE_FEDERATED_TOKEN_FILE")
	t.Setenv("AZURE_FEDERATED_TOKEN_FILE", files[0])
	wrap(t, open(t, cfg))
}

func TestCertificateAndKeyMayShareAFile(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	cfg, files := login(fake, certificate)
	cfg.Certificate.KeyFile = ""
	fails(t, wrapError(t, open(t, cfg)), backends.Outage, "unencrypted RSA key")
	var both []byte
	for _, file := range files {
		text, err := os.ReadFile(file)
		testbed.Must(t, err)
		both = append(text, both...)
	}
	cfg.Certificate.CertFile = testbed.WriteFile(t, "both.pem", both)
	wrap(t, open(t, cfg))
}

func TestAnUnknownIdentityIsDenied(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	cfg, _ := login(fake, managed)
	cfg.ManagedIdentity.ClientID = fakeazure.ClientID
	wrap(t, open(t, cfg))
	cfg.ManagedIdentity.ClientID = fakeazure.TenantID
	fails(t, wrapError(t, open(t, cfg)), backends.Denied, "assign the identity")

	for _, id := range []string{fakeazure.TenantID, fakeazure.ClientID} {
		cfg = fake.Config("k8s")
		cfg.ClientSecret.TenantID, cfg.ClientSecret.ClientID = id, id
		fails(t, wrapError(t, open(t, cfg)), backends.Denied, "check tenantId and clientId")
	}
}

func TestFailedLoginsAreSortedAndTriedOnce(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	for _, c := range []struct {
		way             string
		status          int
		name            string
		number          int
		kind            backends.Kind
		phrase          string
		throttled, skew bool
	}{
		{
			way:    secret,
			status: 401,
			name:   "invalid_client",
			number: 7000222,
			kind:   backends.Denied,
			phrase: "has expired",
		},
		{way: secret, status: 400, name: "invalid_request", number: 90055, phrase: "AADSTS90055", throttled: true},
		{way: secret, status: 400, name: "invalid_request", number: 90033, phrase: "answers"},
		{way: secret, status: 400, name: "temporarily_unavailable", phrase: "HTTP 400"},
		{way: secret, status: 403, phrase: "HTTP 403"},
		{way: secret, status: 503, name: "invalid_client", phrase: "HTTP 503"},
		{way: secret, status: 200, phrase: "not what Azure would send"},
		{way: workload, status: 400, name: "invalid_request", number: 90061, phrase: "issuer"},
		{way: workload, status: 401, name: "invalid_client", number: 700024, phrase: "live token"},
		{way: certificate, status: 401, name: "invalid_client", number: 700024, phrase: "clock", skew: true},
		{way: managed, status: 404, name: "invalid_request", phrase: "HTTP 404"},
		{way: managed, status: 410, phrase: "HTTP 410"},
		{way: managed, status: 429, phrase: "throttled", throttled: true},
		{way: managed, status: 200, phrase: "not what Azure would send"},
	} {
		service := fakeazure.Entra
		if c.way == managed {
			service = fakeazure.Metadata
		}
		cfg, _ := login(fake, c.way)
		before := fake.Requests(service)
		undo := fake.Fail(service, fakeazure.Fault{
			Status: c.status,
			Body:   fmt.Sprintf(`{"error":%q,"error_codes":[%d],"error_description":%q}`, c.name, c.number, dek),
		})
		e := fails(t, open(t, cfg).Refresh(t.Context()), c.kind, c.phrase)
		if sent := fake.Requests(service) - before; sent != 1 || e.Throttled != c.throttled || e.ClockSkew != c.skew {
			t.Errorf("%+v: %d requests, and %#v", c, sent, e)
		}
		undo()
	}
}

func TestAnErrorPageInPlaceOfALoginIsAnOutage(t *testing.T) {
	t.Parallel()
	fake, _ := start(t)
	for way, service := range map[string]fakeazure.Service{
		secret: fakeazure.Entra, certificate: fakeazure.Entra, workload: fakeazure.Entra, managed: fakeazure.Metadata,
	} {
		cfg, _ := login(fake, way)
		b := open(t, cfg)
		undo := fake.Fail(service, fakeazure.ErrorPage())
		fails(t, wrapError(t, b), backends.Outage, "HTTP 403")
		undo()
		wrap(t, b)
	}
}
