package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/observe"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// evidenceFlags say how rewrap learns where objects land.
type evidenceFlags struct {
	kube.Target
	sockets          []string
	encryptionConfig string
	namespace        string
	apiServers       int
}

func (e *evidenceFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	targetFlags(cmd, &e.Target)
	f.StringVar(&e.encryptionConfig, "encryption-config", "",
		"the file that this node's API server reads (default: found from its process)")
	f.StringArrayVar(&e.sockets, "socket", nil,
		`a gateway of this node; repeat for several, or give "" to go by the agents' reports (default: the file's)`)
	f.StringVar(&e.namespace, "reports-namespace", cluster.DefaultNamespace, "the namespace of the agents' reports")
	apiServersFlag(cmd, &e.apiServers)
}

// find returns the API server to write through, and what watches it: this node if it can, or else the agents.
func (e *evidenceFlags) find(cmd *cobra.Command) (rest.Interface, rewrap.Witness, error) {
	api, agents, err := e.connect(e.Target)
	if err != nil {
		return nil, nil, err
	}
	own, witness, notHere := e.onNode(cmd, api.Get().URL())
	if notHere == nil || given(cmd, "encryption-config") && e.encryptionConfig != "" {
		return own, witness, notHere
	}
	return api, &rewrap.FromReports{Client: agents, APIServers: e.apiServers, Say: sayTo(cmd), Otherwise: fmt.Sprintf(
		`no agent reports, and this node does not tell where objects land (%v); run this as root on a `+
			`control-plane node, or install the agents with "manifests agent"`, notHere)}, nil
}

// connect returns a client of the objects, and one of the agents' reports, which both go to target.
func (e *evidenceFlags) connect(target kube.Target) (*rest.RESTClient, *cluster.Client, error) {
	api, err := target.Client(rewrap.Program)
	if err != nil {
		return nil, nil, err
	}
	agents, err := target.Reports(rewrap.Program, e.namespace)
	return api, agents, err
}

// onNode asks only this node's API server, since the configured address may be that of a dead load balancer.
func (e *evidenceFlags) onNode(cmd *cobra.Command, configured *url.URL) (rest.Interface, rewrap.Witness, error) {
	if slices.Contains(e.sockets, "") {
		return nil, nil, errors.New(`--socket is ""`)
	}
	server := &node.APIServer{}
	l, err := lookAtNode(cmd, "--encryption-config")
	switch {
	case err == nil:
		server = l.server
	case e.encryptionConfig == "":
		return nil, nil, err
	}
	api, agents, err := e.ownServer(cmd, configured, server.URL)
	if err != nil {
		return nil, nil, err
	}
	path := cmp.Or(e.encryptionConfig, server.EncryptionConfig)
	if path == "" {
		return nil, nil, errors.New("its API server has no EncryptionConfiguration")
	}
	file, err := encryptionfile.Read(path)
	if err != nil {
		return nil, nil, err
	}
	witness := &rewrap.OnNode{Agents: agents}
	for _, p := range e.gateways(cmd, server, file) {
		gateway := &observe.Node{Socket: p.Socket, Endpoint: p.Endpoint, EncryptionConfig: path, Server: api}
		if path == server.EncryptionConfig {
			gateway.Started = server.Started
		}
		witness.Gateways = append(witness.Gateways, gateway)
	}
	return api, witness, nil
}

// gateways returns those that --socket names, or else the file's. With none, one that is absent stands in.
func (e *evidenceFlags) gateways(cmd *cobra.Command, server *node.APIServer, file *encryptionfile.File) []node.Plugin {
	var plugins []node.Plugin
	for _, socket := range e.sockets {
		plugins = append(plugins, node.Plugin{Socket: encryptionfile.SocketOf(socket)})
	}
	if len(plugins) == 0 {
		plugins = slices.DeleteFunc(server.Plugins(cmd.Context(), file), func(p node.Plugin) bool {
			return errors.Is(p.Err, admin.ErrNoGateway)
		})
	}
	if len(plugins) == 0 {
		return []node.Plugin{{Socket: os.DevNull}}
	}
	return plugins
}

// ownServer returns clients that reach this node's API server, whose address may be unknown, and no other.
func (e *evidenceFlags) ownServer(
	cmd *cobra.Command, target *url.URL, address string,
) (*rest.RESTClient, *cluster.Client, error) {
	own, _ := url.Parse(address) // It was made from an IP address and a port.
	if node.IsLocal(cmd.Context(), target.Hostname()) && (address == "" || own.Port() == cmp.Or(target.Port(), "443")) {
		return e.connect(e.Target)
	}
	if address == "" || e.Server != "" {
		return nil, nil, fmt.Errorf("%s is not this node's API server; give --server with its own address", target.Host)
	}
	api, agents, err := e.connect(e.Via(address))
	if err == nil {
		_, err = api.Get().AbsPath("/version").DoRaw(cmd.Context())
	}
	if err != nil {
		return nil, nil, fmt.Errorf("the kubeconfig does not open this node's API server: %w", err)
	}
	return api, agents, nil
}
