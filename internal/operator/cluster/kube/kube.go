// Package kube finds the cluster that a command is to talk to.
package kube

import (
	"errors"
	"fmt"
	"os"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
)

// adminConfig is where kubeadm leaves a kubeconfig on a control-plane node.
const adminConfig = "/etc/kubernetes/admin.conf"

// Target is the flags that name a cluster. Each is optional.
type Target struct {
	Kubeconfig, Context string
	// Server replaces the kubeconfig's address.
	Server string
}

// Config resolves t as kubectl does, or else by kubeadm's file or the pod's ServiceAccount.
// program names the caller in the audit log.
func (t Target) Config(program string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = t.Kubeconfig, nil
	if os.Getenv(clientcmd.RecommendedConfigPathEnvVar) == "" && !exists(rules.GetDefaultFilename()) {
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
	if t.Server != "" {
		config.Host = t.Server
	}
	config.UserAgent, config.WarningHandler = program+"/"+buildinfo.Version(), rest.NoWarnings{}
	config.QPS, config.Timeout = -1, time.Minute // Callers pace themselves.
	return config, nil
}

// Client returns a client that speaks JSON, with t's credentials. A url leads it to one node's API server.
func (t Target) Client(program, url string) (*rest.RESTClient, error) {
	config, err := t.Config(program)
	if err != nil {
		return nil, err
	}
	if url != "" && url != config.Host {
		// This name is in every API server's certificate, unlike a loopback address.
		config.Host, config.ServerName = url, "kubernetes"
	}
	config.DisableCompression = true
	return rest.UnversionedRESTClientFor(dynamic.ConfigFor(config))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
