package doctor

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

const (
	liveness  = "liveness"
	kills     = ", so the kubelet would restart it again and again"
	mendProbe = `write the probe as "kms-gatewayctl manifests" does`
)

// killers yields the probes whose failure restarts a container, each with its field's name.
func (c *container) killers(yield func(string, *corev1.Probe) bool) {
	if c.LivenessProbe != nil && !yield("livenessProbe", c.LivenessProbe) {
		return
	}
	if c.StartupProbe != nil {
		yield("startupProbe", c.StartupProbe)
	}
}

// pageOf reads a probe's path as the kubelet does.
func pageOf(get *corev1.HTTPGetAction) (page string, query url.Values) {
	u, err := url.Parse(get.Path)
	if err != nil {
		u = &url.URL{Path: get.Path}
	}
	return "/" + strings.TrimPrefix(u.Path, "/"), u.Query()
}

// checkServerProbes looks for a probe that kills the API server when the KMS is down.
func (c *cluster) checkServerProbes() {
	for name, probe := range c.server.killers {
		if probe.HTTPGet == nil {
			continue
		}
		page, query := pageOf(probe.HTTPGet)
		page, excluded := path.Clean(page), query["exclude"]
		excludes := slices.ContainsFunc(excluded, func(n string) bool { return strings.HasPrefix(n, "kms-provider") })
		asksKMS := slices.ContainsFunc(c.kmsChecks(), func(n string) bool { return !slices.Contains(excluded, n) })
		switch detail := fmt.Sprintf("%s asks %q", name, probe.HTTPGet.Path); {
		case (page == "/healthz" || page == "/readyz") && !excludes:
			c.fail(liveness, c.server.Name, detail+", so a KMS outage makes the kubelet restart the API server, "+
				"which then cannot read Secrets", "probe /livez")
		case (page == "/livez" || page == "/healthz") && asksKMS && !c.minor.Has(kubeversion.LivezWithoutKMS):
			c.warn(liveness, c.server.Name,
				fmt.Sprintf("%s, which checks the KMS before Kubernetes %s, so a KMS outage restarts the API server",
					detail, kubeversion.LivezWithoutKMS),
				"probe /livez?exclude="+strings.Join(c.kmsChecks(), "&exclude="))
		default:
			c.ok(liveness, c.server.Name, detail)
		}
	}
}

// kmsChecks names the API server's health checks of its KMS providers.
func (c *cluster) kmsChecks() (names []string) {
	if c.encryption == nil {
		return []string{"kms-provider-0", "kms-providers"}
	}
	providers := encryptionfile.KMSProviders(c.encryption)
	isV1 := func(kms *apiv1.KMSConfiguration) bool { return kms.APIVersion != "v2" }
	if c.serverReloads() || !slices.ContainsFunc(providers, isV1) {
		return []string{"kms-providers"}
	}
	for i := range providers {
		names = append(names, fmt.Sprint("kms-provider-", i))
	}
	return names
}

// checkPluginProbes looks for a probe that the plugin never passes, or fails when the KMS is down.
func (c *cluster) checkPluginProbes(who *container) {
	given := cmp.Or(c.gateway, &gateway.Config{})
	livez := who.last("livez-path", cmp.Or(given.LivezPath, "/livez"))
	healthz := who.last("healthz-path", cmp.Or(given.HealthzPath, "/healthz"))
	address, known := c.healthAddress(who)
	for name, probe := range who.killers {
		get, page := probe.HTTPGet, livez
		switch {
		case get != nil:
			page, _ = pageOf(get)
			name += " asks " + strconv.Quote(get.Path)
		case probe.TCPSocket != nil:
			get = &corev1.HTTPGetAction{Host: probe.TCPSocket.Host, Port: probe.TCPSocket.Port}
			name += " connects"
		case probe.GRPC == nil:
			continue
		}
		switch {
		case get == nil || get.Scheme == corev1.URISchemeHTTPS:
			c.fail(liveness, who.Name, name+", and the plugin's port speaks only plain HTTP"+kills, mendProbe)
		case page == healthz || page == "/readyz":
			c.fail(liveness, who.Name, name+", so a KMS outage makes the kubelet restart the plugin, "+
				"which loses its cached keys", "probe "+livez)
		case page != livez && page != "/metrics":
			c.fail(liveness, who.Name, name+", which the plugin answers with 404"+kills, "probe "+livez)
		case !known:
			c.warn(liveness, who.Name, name+", at an address that was not checked", "give the gateway's --config too")
		case who.misses(get, address) != "":
			c.fail(liveness, who.Name, fmt.Sprintf("%s at %s, and the health address is %q%s",
				name, who.misses(get, address), address, kills), mendProbe)
		default:
			c.ok(liveness, who.Name, name)
		}
	}
}

// healthAddress is where the plugin in a container listens. Its own flag outranks its config.
func (c *cluster) healthAddress(who *container) (address string, known bool) {
	switch {
	case c.gateway != nil:
		address = c.gateway.HealthAddress
	case c.kops.HealthAddress != nil:
		address = *c.kops.HealthAddress
	case who.last("config", "") == "":
		address = ":8080"
	case len(who.flag("health-port")) == 0:
		return "", false
	}
	address = who.last("health-port", address)
	if address != "" && !strings.Contains(address, ":") {
		address = ":" + address
	}
	return address, true
}

// misses says where the kubelet sends a probe, unless that is the address at which the container listens.
func (c *container) misses(get *corev1.HTTPGetAction, address string) string {
	asked := get.Port.String()
	if i := slices.IndexFunc(c.Ports, func(p corev1.ContainerPort) bool { return p.Name == asked }); i >= 0 {
		asked = fmt.Sprint(c.Ports[i].ContainerPort)
	}
	host, port, _ := net.SplitHostPort(address)
	ip := func(host string) net.IP { return net.ParseIP(strings.Replace(host, "localhost", "127.0.0.1", 1)) }
	switch {
	case asked != port:
		return "port " + asked
	case ip(get.Host).IsLoopback() && !c.pod.HostNetwork:
		return "the node's loopback, which this pod does not share"
	case get.Host == "" && ip(host).IsLoopback():
		return "the pod's own IP, since it names no host"
	case get.Host == "", host == "", host == get.Host, ip(host).IsUnspecified(),
		ip(host) != nil && ip(host).Equal(ip(get.Host)):
		return ""
	}
	return get.Host
}
