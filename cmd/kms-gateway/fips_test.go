package main_test

import (
	"fmt"
	"testing"

	"filippo.io/age"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestStrictFIPSModeServesAndRefusesEscrow(t *testing.T) {
	t.Parallel()
	identity, err := age.GenerateX25519Identity()
	testbed.Must(t, err)
	aws := newCloud(t)
	options := func(further string) testbed.Options {
		socket := testbed.SocketPath(t)
		config := testbed.WriteFile(t, "config.yaml", fmt.Appendf(nil,
			"version: 1\nstateDir: ''\nkeyrings: [{listen: %q, backends: [{name: a, aws: {key: %q}}, %s]}]\n",
			socket, aws.key.ARN, further))
		return testbed.Options{
			Socket: socket, NoListen: true, Args: []string{"--config=" + config},
			Env: append(aws.Env(), "GODEBUG=fips140=only"),
		}
	}
	testbed.StartHealthy(t, options(""))

	refused := testbed.StartGateway(t, options(fmt.Sprintf("{name: e, escrow: {recipient: %s}}", identity.Recipient())))
	refused.WantExit(78)
	testbed.Must(t, testbed.Mentions(refused.Output(), "fips140=only forbids", "do without escrow"))
}
