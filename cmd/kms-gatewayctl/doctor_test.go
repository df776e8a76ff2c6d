package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestANewKeyThatMayNotDecryptFailsDoctorReloadAndStatus(t *testing.T) {
	aws, err := fakeaws.New(fakeaws.Options{})
	testbed.Must(t, err)
	t.Cleanup(aws.Close)
	for _, variable := range aws.Env() {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	writer := aws.CreateKey(fakeaws.KeySpec{})
	readable, barred := aws.CreateKey(fakeaws.KeySpec{}), aws.CreateKey(fakeaws.KeySpec{})
	aws.DenyOnKey(readable, fakeaws.Encrypt)
	aws.DenyOnKey(barred, fakeaws.Encrypt, fakeaws.Decrypt)
	for _, format := range []string{"envelope", "direct"} {
		dir, socket, health := t.TempDir(), testbed.SocketPath(t), testbed.FreeAddress(t)
		file := dir + "/config.yaml"
		write := func(more string) {
			testbed.Must(t, os.WriteFile(file, fmt.Appendf(nil, `{version: 1, healthAddress: %q, stateDir: %q, `+
				`keyrings: [{listen: %q, format: %s, backends: [{name: a, aws: {key: %q}}, %s]}]}`,
				health, dir+"/state", socket, format, writer.ARN, more), 0o600))
		}
		want := func(status int, key fakeaws.Key, role string, words ...string) {
			write(fmt.Sprintf("{name: b, aws: {key: %q}, %s: true}", key.ARN, role))
			for _, args := range [][]string{
				{"doctor", "--config", file}, {"reload", "--socket", socket}, {"status", "--socket", socket},
			} {
				out, problem := ctl(t, status, args...)
				wantText(t, out+problem, words...)
			}
		}
		write("")
		start := func() *testbed.Gateway {
			return testbed.StartHealthy(t, testbed.Options{
				NoListen: true, Health: health, Env: aws.Env(), Args: []string{"--config=" + file},
			})
		}
		running := start()
		want(exitFailed, barred, "decryptOnly", "kms:Decrypt")
		want(0, readable, "decryptOnly")
		calls := aws.CallsFor(barred)
		want(0, barred, "retired")
		if aws.CallsFor(barred) != calls {
			t.Errorf("%s: a retired backend was called", format)
		}

		running.Stop()
		write(fmt.Sprintf("{name: b, aws: {key: %q}, decryptOnly: true}", barred.ARN))
		start().Await("fails its status", func() error {
			var out strings.Builder
			run(t.Context(), []string{"status", "--socket", socket}, &out, &out)
			return testbed.Mentions(out.String(), "backend b may not decrypt")
		})
	}
}
