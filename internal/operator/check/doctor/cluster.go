package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/kops"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile/startup"
)

const reloadFlag = "--encryption-provider-config-automatic-reload"

// cluster is what the given files say. Any part may be missing.
type cluster struct {
	report
	gateway    *gateway.Config
	needs      []config.Need
	encryption *apiv1.EncryptionConfiguration
	refusals   []startup.Refusal
	readFirst  bool
	server     *container
	// plugin runs the gateway; without one the gateway runs on the host.
	plugin *container
	// kopsPlugins are the containers of the kOps spec's pods.
	kops        kops.Inspection
	kopsPlugins []*container
	// minor is the API server's version, or 0; v1Gate is its KMSv1 feature gate, if set.
	minor  kubeversion.Minor
	v1Gate string
}

func readCluster(o Options) (c *cluster, err error) {
	c = &cluster{readFirst: o.ReadFirst}
	var file *encryptionfile.File
	if o.EncryptionConfig != "" {
		file, err = encryptionfile.Read(o.EncryptionConfig)
		if err != nil {
			return nil, fmt.Errorf("--encryption-config: %w", err)
		}
	}
	if o.Cluster != "" {
		spec, err := kops.Inspect(o.Cluster, file)
		if err != nil {
			return nil, err
		}
		c.kops, c.report, file = *spec, spec.Findings, spec.Encryption
		c.minor, c.v1Gate = kubeversion.Minor(spec.Minor), spec.KMSv1
		for _, pod := range spec.Pods {
			for _, one := range pod.Spec.Containers {
				c.kopsPlugins = append(c.kopsPlugins, &container{one, &pod.Spec})
			}
		}
	}
	if o.APIServerManifest != "" {
		pods, err := readPods(o.APIServerManifest)
		if err := cmp.Or(err, c.findServer(pods)); err != nil {
			return nil, fmt.Errorf("--apiserver-manifest: %w", err)
		}
	}
	if file != nil {
		c.encryption = file.EncryptionConfiguration
		c.refusals, err = startup.Refusals(file.Text, c.serverReloads())
		if err != nil {
			return nil, fmt.Errorf("--encryption-config: %w", err)
		}
	}
	if o.GatewayManifest != "" {
		pods, err := readPods(o.GatewayManifest)
		if err == nil && len(plugins(pods)) == 0 {
			err = errors.New("no container is named kms-gateway or runs it; give the gateway's pod")
		}
		if err != nil {
			return nil, fmt.Errorf("--gateway-manifest: %w", err)
		}
		if c.plugin == nil { // A sidecar is known already, and in the API server's own pod.
			c.plugin = plugins(pods)[0]
		}
	}
	return c, nil
}

func (c *cluster) findServer(pods []*corev1.PodSpec) error {
	servers := running(pods, "kube-apiserver")
	if len(servers) == 0 {
		return errors.New("no container is named kube-apiserver or runs it; " +
			"give the API server's pod, such as /etc/kubernetes/manifests/kube-apiserver.yaml")
	}
	c.server = servers[0]
	if sidecars := plugins([]*corev1.PodSpec{c.server.pod}); len(sidecars) > 0 {
		c.plugin = sidecars[0]
	}
	_, tag := c.server.imageAndTag()
	if minor := kubeversion.Parse(tag); minor != kubeversion.Unknown {
		c.minor = minor
	}
	for gate := range strings.SplitSeq(strings.Join(c.server.flag("feature-gates"), ","), ",") {
		if name, value, _ := strings.Cut(gate, "="); strings.TrimSpace(name) == "KMSv1" {
			c.v1Gate = strings.TrimSpace(value)
		}
	}
	return nil
}

// serverReloads reports whether the API server is known to watch its EncryptionConfiguration.
func (c *cluster) serverReloads() (on bool) {
	if c.server == nil {
		return false
	}
	for _, word := range c.server.words() {
		flag, value, hasValue := strings.Cut(word, "=")
		if flag == reloadFlag {
			given, _ := strconv.ParseBool(value)
			on = given || !hasValue
		}
	}
	return on
}

func (c *cluster) check() report {
	if c.encryption != nil {
		c.checkEncryption()
		c.checkSockets()
	} else if c.server != nil || len(c.kopsPlugins) > 0 {
		c.warn("encryption-config", "", "the providers and their sockets were not checked",
			"give --encryption-config too")
	}
	if c.server != nil {
		c.checkServer()
		c.checkServerFlags()
		c.checkServerProbes()
	}
	if c.gateway != nil {
		c.checkDirectories()
	}
	// A hosted control plane's pod uses the DNS and the tokens of another cluster.
	if !c.hosted() {
		for _, need := range c.needs {
			c.warn("cold-start", need.Backend, need.Detail, need.Cure)
		}
	}
	c.checkKopsFiles()
	for _, plugin := range append(c.kopsPlugins, c.plugin) {
		if plugin != nil {
			c.checkPluginProbes(plugin)
		}
	}
	return c.report
}

// hosted reports whether the gateway is a sidecar with a network of its own.
func (c *cluster) hosted() bool { return c.isSidecar(c.plugin) && !c.plugin.pod.HostNetwork }

func (c *cluster) checkServer() {
	const flag = "encryption-provider-config"
	if file := c.server.last(flag, ""); file == "" {
		c.fail("encryption-flag", "", "kube-apiserver is given no EncryptionConfiguration",
			"add --"+flag+", and mount that file")
	} else if _, ok := c.server.locate(file); !ok {
		c.fail("encryption-flag", "", "no volume of kube-apiserver holds "+file, "mount its directory")
	} else {
		c.ok("encryption-flag", "", "kube-apiserver reads "+file)
	}
	if c.gateway == nil || !c.server.pod.HostNetwork && !c.isSidecar(c.plugin) {
		return
	}
	_, port, _ := net.SplitHostPort(c.gateway.HealthAddress)
	taken := append(c.server.flag("insecure-port"), c.server.last("secure-port", "6443"))
	if port != "0" && slices.Contains(taken, port) {
		c.fail("port", c.gateway.HealthAddress, "kube-apiserver listens on this port",
			"choose another with healthAddress or --health-port")
	}
}

// checkServerFlags looks for flags that this version does not know.
func (c *cluster) checkServerFlags() {
	exits := "kube-apiserver " + c.minor.String() + " would not start: it has no "
	if c.v1Gate != "" && !c.minor.Has(kubeversion.KMSv1Gate) {
		c.fail("api-version", "", exits+"KMSv1 feature gate", "remove the gate; KMS v1 is on without it")
	}
	isReload := func(word string) bool { return word == reloadFlag || strings.HasPrefix(word, reloadFlag+"=") }
	if slices.ContainsFunc(c.server.words(), isReload) && !c.minor.Has(kubeversion.AutomaticReload) {
		c.fail("encryption-flag", "", exits+reloadFlag, "remove the flag")
	}
}
