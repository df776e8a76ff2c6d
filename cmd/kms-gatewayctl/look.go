package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// metricsLimit is short, since these commands are also run while the API server hangs.
const metricsLimit = 10 * time.Second

// look is a command's one look at the node. It gives values to the flags that were left out.
type look struct {
	cmd    *cobra.Command
	server *node.APIServer
	// file is nil if the server encrypts nothing.
	file *encryptionfile.File
	// gateways are the plugins of that file that answer as gateways, and silent has the errors of the others.
	gateways []node.Plugin
	silent   []error
}

// lookAtNode fails where it finds no single API server, and then asks for the flags in instead.
func lookAtNode(cmd *cobra.Command, instead string) (*look, error) {
	server, err := node.FindAPIServer()
	if err != nil {
		return nil, fmt.Errorf("%w; give %s", err, instead)
	}
	l := &look{cmd: cmd, server: server}
	l.say(fmt.Sprintf("kube-apiserver, as process %d on %s", server.PID, server.URL))
	if server.EncryptionConfig == "" {
		return l, nil
	}
	l.file, err = encryptionfile.Read(server.EncryptionConfig)
	if err != nil && given(cmd, "encryption-config") {
		return l, nil
	}
	if err != nil {
		return nil, err
	}
	for _, p := range server.Plugins(cmd.Context(), l.file) {
		if p.Err == nil {
			l.gateways = append(l.gateways, p)
		} else {
			l.silent = append(l.silent, p.Err)
		}
	}
	return l, nil
}

func given(cmd *cobra.Command, flags ...string) bool {
	return slices.ContainsFunc(flags, cmd.Flags().Changed)
}

func (l *look) say(found string) { l.cmd.PrintErrln("Found", text.Printable(found)) }

// fill sets a flag, unless it was given.
func (l *look) fill(flag string, values ...string) {
	if given(l.cmd, flag) {
		return
	}
	for _, value := range values {
		if value != "" && l.cmd.Flags().Set(flag, value) == nil {
			l.say("--" + flag + " " + value)
		}
	}
}

// fillEtcd fills in the flags of [sourceFlags].
func (l *look) fillEtcd(from *sourceFlags) {
	etcd := l.server.Etcd
	l.fill("endpoints", strings.Join(etcd.Endpoints, ","))
	l.fill("other-endpoints", etcd.Others...)
	l.fill(from.namePrefix+"cacert", etcd.CACert)
	l.fill(from.namePrefix+"cert", etcd.Cert)
	l.fill(from.namePrefix+"key", etcd.Key)
	l.fill("etcd-prefix", etcd.Prefix)
}

// fillGateway fills in --config, and takes over the gateway's cloud environment where this process has
// none of its own. It returns the command line of a gateway that has no config file.
func (l *look) fillGateway() (args []string, err error) {
	if given(l.cmd, "config") || len(l.gateways)+len(l.silent) == 0 {
		return nil, nil
	}
	if len(l.gateways) == 0 {
		return nil, failed(fmt.Errorf("%w; to go on without it, give --config", errors.Join(l.silent...)))
	}
	var gateway node.Process
	for _, g := range l.gateways {
		process, err := g.Process(l.cmd.Context())
		if err != nil {
			return nil, fmt.Errorf("cannot look at the gateway on %s: %w; give --config", g.Socket, err)
		}
		if gateway.PID != 0 && gateway.PID != process.PID {
			return nil, errors.New("the API server calls several gateways; give --config")
		}
		gateway = process
	}
	path, err := l.gateways[0].ConfigFile(gateway)
	if err != nil {
		return nil, fmt.Errorf("%w; give --config", err)
	}
	for name, value := range gateway.CloudEnvironment() {
		if _, isSet := os.LookupEnv(name); !isSet {
			_ = os.Setenv(name, value) // It was valid in the other process.
		}
	}
	if path == "" {
		l.say(fmt.Sprintf("a gateway that runs from flags, as process %d", gateway.PID))
		return gateway.Args, nil
	}
	l.fill("config", path)
	return nil, nil
}

// fileInForce says whether the API server runs l.file.
func (l *look) fileInForce() verdict.Verdict {
	ctx, cancel := context.WithTimeout(l.cmd.Context(), metricsLimit)
	defer cancel()
	var view servermetrics.View // It stays zero if no kubeconfig opens /metrics.
	api, err := kube.Target{}.Via(l.server.URL).Client("kms-gatewayctl")
	if err == nil {
		view, _ = servermetrics.Read(ctx, api)
	}
	return node.InForce(l.file, l.server.Started, view)
}

// inForce says whether the API server and the gateway run the files that are on the node.
func (l *look) inForce() (v verdict.Verdict) {
	if l.file == nil {
		v.Saw("the API server has no EncryptionConfiguration")
		return v
	}
	v = l.fileInForce()
	for _, g := range l.gateways {
		process, _ := g.Process(l.cmd.Context()) // If it is out of sight, its path may hold here as well.
		file, err := config.ReadFile(process.Path(g.Status.GetConfigFile()))
		if g.Status.GetConfigFile() != "" && (err != nil || file.Hash() != g.Status.GetConfigHash()) {
			v.Doubt(fmt.Sprintf(`the gateway on %s does not run what %s holds now; run "kms-gatewayctl reload"`,
				g.Socket, g.Status.GetConfigFile()))
		}
	}
	return v
}
