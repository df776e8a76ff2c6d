package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// TestMain keeps every request on loopback: there is no proxy, no ambient AWS
// setting, and a name server of our own that knows no name.
func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(name, "AWS_") || strings.HasSuffix(strings.ToUpper(name), "_PROXY") {
			_ = os.Unsetenv(name)
		}
	}
	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	go func() {
		query := make([]byte, 1500)
		for {
			if n, client, err := server.ReadFrom(query); err == nil && n > 3 {
				query[2], query[3] = 0x81, 0x83 // A reply: no such name.
				_, _ = server.WriteTo(query[:n], client)
			}
		}
	}()
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", server.LocalAddr().String())
	}}
	os.Exit(m.Run())
}

func setenv(t *testing.T, env ...string) {
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

func startAWS(t *testing.T, o fakeaws.Options) *fakeaws.Server {
	t.Helper()
	aws, err := fakeaws.New(o)
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	setenv(t, aws.Env()...)
	return aws
}

// configFlag writes a config with one keyring and no health port.
func configFlag(t *testing.T, socket, settings string, backends ...testbed.Backend) string {
	t.Helper()
	list, err := json.Marshal(backends)
	testbed.Must(t, err)
	return "--config=" + testbed.WriteFile(t, "config.yaml",
		fmt.Appendf(nil, `{version: 1, healthAddress: "", stateDir: %q, keyrings: [{listen: %q, %s backends: %s}]}`,
			filepath.Join(filepath.Dir(socket), "state"), socket, settings, list))
}

func localKey(t *testing.T) testbed.Backend {
	return testbed.Backend{
		Name:  "local",
		Local: testbed.LocalBackend{KeyFile: testbed.WriteFile(t, "key", []byte(strings.Repeat("A", 43)+"="))},
	}
}

func try(t *testing.T, o Options, daemonFlags ...string) ([]verdict.Finding, error) {
	t.Helper()
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	o.Flags = config.AddFlags(set)
	if o.Timeout == 0 {
		o.Timeout = testbed.Patience
	}
	testbed.Must(t, set.Parse(daemonFlags))
	return Run(t.Context(), o)
}

func aboutFiles(f verdict.Finding) bool { return f.Check == fileMounted || f.Check == fileAccess }

// examine leaves out the findings about named files, which fileFindings gives.
func examine(t *testing.T, o Options, daemonFlags ...string) []verdict.Finding {
	t.Helper()
	all, err := try(t, o, daemonFlags...)
	testbed.Must(t, err)
	return slices.DeleteFunc(all, aboutFiles)
}

// wantFaults demands exactly these failures and warnings, each as "RESULT CHECK"
// and each with a cure, and the words somewhere.
func wantFaults(t *testing.T, all []verdict.Finding, faults string, words ...string) {
	t.Helper()
	var got []string
	var text strings.Builder
	for _, f := range all {
		fmt.Fprintln(&text, f.Result, f.Check, f.Subject, f.Detail, f.Cure)
		if f.Result != verdict.OK && f.Check != "latency" { // A busy machine is slow.
			got = append(got, string(f.Result)+" "+f.Check)
		}
		if (f.Cure == "") != (f.Result == verdict.OK) || f.Cure != "" && strings.Contains(f.Detail, f.Cure) {
			t.Errorf("want one cure for a fault and none otherwise: %+v", f)
		}
	}
	slices.Sort(got)
	if strings.Join(got, ", ") != faults {
		t.Errorf("want %q, got:\n%s", faults, &text)
	}
	if err := testbed.Mentions(text.String(), words...); err != nil {
		t.Error(err)
	}
}
