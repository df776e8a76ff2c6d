package doctor

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path"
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
	// kopsPlugins, kopsSockets and kopsFiles are those of a kOps spec.
	kopsPlugins []*container
	kopsSockets []string
	kopsFiles   []config.NamedFile
	// minor is the API server's version, or 0; v1Gate is its KMSv1 feature gate, if set.
	minor  kubeversion.Minor
	v1Gate string
}

func readCluster(o Options) (c *cluster, err error) {
	c = &cluster{readFirst: o.ReadFirst}
	var encryptionText []byte
	if o.Cluster != "" {
		spec, err := kops.Inspect(o.Cluster, o.EncryptionConfig)
		if err != nil {
			return nil, err
		}
		c.report = spec.Findings
		c.encryption, encryptionText = spec.Encryption, spec.EncryptionText
		c.kopsSockets = spec.Sockets
		c.kopsFiles = spec.Files
		c.minor = kubeversion.Minor(spec.Minor)
		c.v1Gate = spec.KMSv1
		for _, pod := range spec.Pods {
			for _, one := range pod.Spec.Containers {
				c.kopsPlugins = append(c.kopsPlugins, &container{one, &pod.Spec})
			}
		}
	} else if o.EncryptionConfig != "" {
		encryptionText, err = os.ReadFile(o.EncryptionConfig)
		if err == nil {
			c.encryption, err = encryptionfile.Parse(encryptionText, o.EncryptionConfig)
		}
		if err != nil {
			return nil, fmt.Errorf("--encryption-config: %w", err)
		}
	}
	if o.APIServerManifest != "" {
		if err := c.readServer(o.APIServerManifest); err != nil {
			return nil, fmt.Errorf("--apiserver-manifest: %w", err)
		}
	}
	if c.encryption != nil {
		c.refusals, err = startup.Refusals(encryptionText, c.serverReloads())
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

func (c *cluster) readServer(name string) error {
	pods, err := readPods(name)
	if err != nil {
		return err
	}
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
		if flag == "--encryption-provider-config-automatic-reload" {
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
	}
	if c.gateway != nil {
		c.checkDirectories()
		c.checkNeeds()
	}
	c.checkKopsFiles()
	for _, plugin := range append(c.kopsPlugins, c.plugin) {
		if plugin != nil {
			c.checkLiveness(plugin, healthzPath(c.gateway),
				"a KMS outage makes the kubelet restart the plugin, which loses its cached keys")
		}
	}
	return c.report
}

func (c *cluster) checkServer() {
	const flag = "encryption-provider-config"
	if files := c.server.flag(flag); len(files) == 0 {
		c.fail("encryption-flag", "", "kube-apiserver is given no EncryptionConfiguration",
			"add --"+flag+", and mount that file")
	} else if _, ok := c.server.locate(files[len(files)-1]); !ok {
		c.fail("encryption-flag", "", "no volume of kube-apiserver holds "+files[len(files)-1], "mount its directory")
	} else {
		c.ok("encryption-flag", "", "kube-apiserver reads "+files[len(files)-1])
	}
	c.checkLiveness(c.server, "/healthz",
		"a KMS outage makes the kubelet restart the API server, which then cannot read Secrets")
	if c.gateway == nil || !c.server.pod.HostNetwork && (c.plugin == nil || c.plugin.pod != c.server.pod) {
		return
	}
	_, port, _ := net.SplitHostPort(c.gateway.HealthAddress)
	secure := append([]string{"6443"}, c.server.flag("secure-port")...)
	taken := append(c.server.flag("insecure-port"), secure[len(secure)-1])
	if port != "0" && slices.Contains(taken, port) {
		c.fail("port", c.gateway.HealthAddress, "kube-apiserver listens on this port",
			"choose another with healthAddress or --health-port")
	}
}

// checkLiveness looks for a probe that kills its container when the KMS is down.
func (c *cluster) checkLiveness(who *container, healthz, harm string) {
	for i, probe := range []*corev1.Probe{who.LivenessProbe, who.StartupProbe} {
		if probe == nil || probe.HTTPGet == nil {
			continue
		}
		page, err := url.Parse(probe.HTTPGet.Path)
		if err != nil {
			continue
		}
		detail := []string{"livenessProbe", "startupProbe"}[i] + " asks " + strconv.Quote(probe.HTTPGet.Path)
		excluded := who == c.server && slices.ContainsFunc(page.Query()["exclude"], func(name string) bool {
			return strings.HasPrefix(name, "kms-provider")
		})
		asked := path.Join("/", page.Path)
		asksLiveness := asked == "/livez" || asked == healthz && excluded
		switch {
		case who == c.server && asksLiveness && !c.minor.Has(kubeversion.LivezWithoutKMS):
			c.checkOldLivez(detail, page.Query()["exclude"])
		case (asked == healthz || asked == "/readyz") && !excluded:
			c.fail("liveness", who.Name, detail+", so "+harm, "probe /livez")
		default:
			c.ok("liveness", who.Name, detail)
		}
	}
}
