// Package kube finds the cluster that a command is to talk to.
package kube

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

// adminConfig is where kubeadm leaves a kubeconfig on a control-plane node.
const adminConfig = "/etc/kubernetes/admin.conf"

// Target is the flags that name a cluster. Each is optional.
type Target struct {
	Kubeconfig, Context string
	// Server replaces the kubeconfig's address.
	Server string

	nodeServer string
}

// Via leads t, with its credentials, to one node's API server. An empty url leads it nowhere else.
func (t Target) Via(url string) Target {
	t.nodeServer = url
	return t
}

// Config resolves t as kubectl does, or else by kubeadm's file or the pod's ServiceAccount.
// program names the caller in the audit log.
func (t Target) Config(program string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = t.Kubeconfig, nil
	_, noDefault := os.Stat(rules.GetDefaultFilename())
	if os.Getenv(clientcmd.RecommendedConfigPathEnvVar) == "" && noDefault != nil {
		rules.Precedence = []string{adminConfig}
	}
	overrides := &clientcmd.ConfigOverrides{CurrentContext: t.Context}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured; give --kubeconfig FILE. " +
			`For a pod that has no KUBERNETES_SERVICE_HOST, give "manifests" --server URL`)
	}
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	config.Host = cmp.Or(t.Server, config.Host)
	if t.nodeServer != "" && t.nodeServer != config.Host {
		// This name is in every API server's certificate, unlike a loopback address.
		config.Host, config.ServerName = t.nodeServer, "kubernetes"
	}
	config.UserAgent, config.WarningHandler = program+"/"+buildinfo.Version(), rest.NoWarnings{}
	config.QPS, config.Timeout = -1, time.Minute // Callers pace themselves.
	return config, nil
}

// Client returns a client that speaks JSON.
func (t Target) Client(program string) (*rest.RESTClient, error) {
	config, err := t.Config(program)
	if err != nil {
		return nil, err
	}
	config.DisableCompression = true
	return rest.UnversionedRESTClientFor(dynamic.ConfigFor(config))
}

// Reports returns a client of the agents' reports in a namespace.
func (t Target) Reports(program, namespace string) (*cluster.Client, error) {
	config, err := t.Config(program)
	if err != nil {
		return nil, err
	}
	return cluster.NewClient(config, namespace)
}
