package awskms_test

import (
	"errors"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/credentials/ssocreds"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
)

// fence refuses each request that would leave loopback, before any lookup or
// dial, and records the host of the latest.
type fence struct{ refused atomic.Pointer[string] }

func (f *fence) install(transport *http.Transport) {
	transport.Proxy = func(r *http.Request) (proxy *url.URL, err error) {
		if host := r.URL.Hostname(); host != "127.0.0.1" {
			f.refused.Store(&host)
			err = errors.New("refused by the test")
		}
		return proxy, err
	}
}

func (f *fence) host() string {
	if host := f.refused.Load(); host != nil {
		return *host
	}
	return ""
}

func unsetEndpoints(t *testing.T) {
	for _, name := range []string{"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_KMS", "AWS_ENDPOINT_URL_STS"} {
		must(t, os.Unsetenv(name)) // start has arranged to restore it.
	}
}

func TestEveryEndpointSettingCoversEverySTSClient(t *testing.T) {
	const wrong = "http://wrong.invalid"
	services := func(sts string) string { return "services=s\n[services s]\nsts =\n  endpoint_url = " + sts + "\n" }
	// Each setting returns variables, and the end of the profile.
	settings := map[string]func(sts string) ([]string, string){
		"variable": func(sts string) ([]string, string) { return []string{"AWS_ENDPOINT_URL=" + sts}, "" },
		//nolint:unparam // The other entries set variables.
		"endpoint_url": func(sts string) ([]string, string) { return nil, "endpoint_url=" + sts },
		"variable of STS first": func(sts string) ([]string, string) {
			return []string{"AWS_ENDPOINT_URL=" + wrong, "AWS_ENDPOINT_URL_STS=" + sts}, ""
		},
		"variable before services": func(sts string) ([]string, string) {
			return []string{"AWS_ENDPOINT_URL=" + sts}, services(wrong)
		},
		//nolint:unparam // As above.
		"services before endpoint_url": func(sts string) ([]string, string) {
			return nil, "endpoint_url=" + wrong + "\n" + services(sts)
		},
	}
	for name, setting := range settings {
		for _, source := range []string{"web identity", "profile with a role"} {
			t.Run(name+"/"+source, func(t *testing.T) {
				fake, key := start(t)
				unsetEndpoints(t)
				env, profile := setting(fake.URL(fakeaws.STS))
				if source == "web identity" {
					useWebIdentity(t, fake.IssueToken("kms"))
				} else {
					role := "credential_source=Ec2InstanceMetadata\nrole_arn=" + fakeaws.RoleARN("kms") + "\n"
					profile = role + profile
				}
				setenv(t, append(env, "AWS_CONFIG_FILE="+writeFile(t, "[default]\n"+profile))...)
				var f fence
				roundTrip(t, openIn(t, time.Now, f.install, awskms.Config{
					Key: key.ARN, Endpoint: fake.URL(fakeaws.KMS),
					AssumeRole: fakeaws.RoleARN("last"), AllowedRoles: []string{"last"},
				}))
				equal(t, "host outside", f.host(), "")
			})
		}
	}
}

func TestWhereCredentialsAreSought(t *testing.T) {
	const sso = "[default]\nsso_start_url=https://start.invalid\nsso_region=us-east-1\n" +
		"sso_account_id=111122223333\nsso_role_name=kms\n"
	t.Run("single sign-on", func(t *testing.T) {
		_, key := start(t)
		unsetEndpoints(t)
		setenv(t, "AWS_ENDPOINT_URL=https://all.invalid", "AWS_CONFIG_FILE="+writeFile(t, sso))
		cache, err := ssocreds.StandardCachedTokenFilepath("https://start.invalid")
		must(t, err)
		must(t, os.MkdirAll(filepath.Dir(cache), 0o700))
		must(t, os.WriteFile(cache, []byte(`{"accessToken":"a","expiresAt":"2999-01-01T00:00:00Z"}`), 0o600))
		var f fence
		wantError(t, tryWrap(t, openIn(t, time.Now, f.install, awskms.Config{Key: key.ARN})), backends.Outage)
		equal(t, "host", f.host(), "all.invalid")
	})
	for host, env := range map[string][]string{
		"sts-fips.us-east-1.amazonaws.com": {"AWS_USE_FIPS_ENDPOINT=true"},
		"sts.us-east-1.amazonaws.com": {
			"AWS_ENDPOINT_URL=https://all.invalid", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS=true",
		},
	} {
		t.Run(host, func(t *testing.T) {
			fake, key := start(t)
			unsetEndpoints(t)
			setenv(t, env...)
			useWebIdentity(t, fake.IssueToken("kms"))
			var f fence
			wantError(t, tryWrap(t, openIn(t, time.Now, f.install, awskms.Config{Key: key.ARN})), backends.Outage)
			equal(t, "host", f.host(), host)
		})
	}
}

func TestEndpointOfAReplica(t *testing.T) {
	const (
		mrk      = "arn:aws:kms:us-east-1:111122223333:key/mrk-1"
		homeFIPS = "https://kms-fips.us-east-1.amazonaws.com"
		west     = "kms.us-west-2.amazonaws.com"
		westFIPS = "kms-fips.us-west-2.amazonaws.com"
	)
	for name, tc := range map[string]struct{ key, endpoint, own, variable, want string }{
		"default":       {key: mrk, want: west},
		"home's":        {key: mrk, endpoint: "https://kms.us-east-1.amazonaws.com", want: west},
		"FIPS":          {key: mrk, endpoint: homeFIPS, want: westFIPS},
		"FIPS, bare id": {key: "mrk-1", endpoint: homeFIPS, want: westFIPS},
		"FIPS in a VPC": {key: mrk, endpoint: "https://vpce-1.kms-fips.us-east-1.vpce.amazonaws.com", want: westFIPS},
		"FIPS by URL":   {key: mrk, variable: "AWS_ENDPOINT_URL_KMS=" + homeFIPS, want: westFIPS},
		"FIPS switch":   {key: mrk, variable: "AWS_USE_FIPS_ENDPOINT=true", want: westFIPS},
		"dual stack":    {key: mrk, endpoint: "https://kms.us-east-1.api.aws", want: "kms.us-west-2.api.aws"},
		"dual and FIPS": {key: mrk, endpoint: "https://kms-fips.us-east-1.api.aws", want: "kms-fips.us-west-2.api.aws"},
		"shared":        {key: mrk, endpoint: "https://kms.proxy.invalid", want: "kms.proxy.invalid"},
		"shared by URL": {key: mrk, variable: "AWS_ENDPOINT_URL=https://all.invalid", want: "all.invalid"},
		"its own":       {key: mrk, endpoint: homeFIPS, own: "https://own.invalid", want: "own.invalid"},
	} {
		t.Run(name, func(t *testing.T) {
			start(t)
			unsetEndpoints(t)
			if tc.variable != "" {
				setenv(t, tc.variable)
			}
			cfg := awskms.Config{Key: tc.key, Endpoint: tc.endpoint, ReplicaRegions: []string{"us-west-2"}}
			if tc.own != "" {
				cfg.ReplicaEndpoints = map[string]string{"us-west-2": tc.own}
			}
			var f fence
			replica := openIn(t, time.Now, f.install, cfg).(backends.Replicated).Replicas()[0]
			wantError(t, tryWrap(t, replica), backends.Outage, "refused by the test")
			equal(t, "host", f.host(), tc.want)
		})
	}
}

func TestConnectionsOfABurstCloseWhileCallsGoOn(t *testing.T) {
	const burst = 20
	fake, key := start(t)
	shorten := func(transport *http.Transport) {
		equal(t, "idle timeout", transport.IdleConnTimeout, 90*time.Second)
		transport.IdleConnTimeout = 200 * time.Millisecond
	}
	b := openIn(t, time.Now, shorten, awskms.Config{Key: key.ARN})
	fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, fakeaws.Hang())
	var calls sync.WaitGroup
	for range burst {
		calls.Go(func() { equal(t, "error", tryWrap(t, b), nil) })
	}
	deadline := time.Now().Add(time.Minute)
	for fake.OpenConnections(fakeaws.KMS) < burst && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
	}
	equal(t, "connections in the burst", fake.OpenConnections(fakeaws.KMS), burst)
	fake.ClearFaults()
	calls.Wait()
	for fake.OpenConnections(fakeaws.KMS) > 2 {
		if time.Now().After(deadline) {
			t.Fatalf("%d connections stay open", fake.OpenConnections(fakeaws.KMS))
		}
		roundTrip(t, b)
		time.Sleep(10 * time.Millisecond)
	}
}
