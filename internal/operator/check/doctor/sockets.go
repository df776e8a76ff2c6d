package doctor

import (
	"fmt"
	"path/filepath"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// checkSockets follows each provider's endpoint from the API server to a keyring.
func (c *cluster) checkSockets() {
	served := c.served()
	var unserved []string
	result := verdict.Fail
	for _, kms := range encryptionfile.KMSProviders(c.encryption) {
		socket := encryptionfile.Socket(kms)
		at, ok := c.server.locate(socket)
		if !isUnix(kms) || !c.checkMount(socket, at, ok) {
			continue
		}
		ring, ok := served[at]
		if ok {
			result = verdict.Warn // While one plugin takes over from another, each has its socket.
			c.ok("socket-served", socket, "the plugin listens there")
		} else if len(served) > 0 {
			unserved = append(unserved, socket)
		}
		if c.server != nil {
			c.checkAccess(socket, at, ring)
		}
	}
	for _, socket := range unserved {
		at, _ := c.server.locate(socket)
		cure := "make the endpoint and listen agree, unless another plugin serves it"
		if c.server != nil && c.plugin == nil {
			cure += "; if the gateway's pod mounts it elsewhere, give --gateway-manifest"
		}
		c.add(result, "socket-served", socket, "no keyring listens at "+at.String(), cure)
	}
}

// served maps the plugin's sockets to their keyrings, which are nil if only a kOps spec names them.
func (c *cluster) served() map[place]*gateway.Keyring {
	served := map[place]*gateway.Keyring{}
	for _, socket := range c.kops.Sockets {
		served[onHost(socket)] = nil
	}
	if c.gateway == nil {
		return served
	}
	for _, k := range c.gateway.Keyrings {
		socket := encryptionfile.SocketOf(k.Listen)
		if absolute, err := filepath.Abs(socket); err == nil && !isAbstract(socket) {
			socket = absolute
		}
		at, ok := c.plugin.locate(socket)
		if !ok {
			c.fail("socket-mounted", socket,
				"no volume of the gateway's container holds it, so nothing else can see it",
				"mount "+filepath.Dir(socket)+" in the gateway's pod")
			continue
		}
		served[at] = &k
		// With no manifest to say otherwise, the API server has the same mounts.
		if c.server == nil {
			served[onHost(socket)] = &k
		}
	}
	return served
}

// checkMount reports whether the API server sees past its own container at socket.
func (c *cluster) checkMount(socket string, at place, mounted bool) bool {
	const check = "socket-mounted"
	if c.server == nil {
		return true
	}
	outOfReach := at.pod != nil && (c.plugin == nil || c.plugin.pod != at.pod)
	switch mount, _ := mounts.Deepest(c.server.Container, socket); {
	case isAbstract(socket) && outOfReach:
		c.fail(check, socket, "an abstract socket belongs to one network, and kube-apiserver's pod has its own",
			"set hostNetwork: true, or use a socket file")
		return false
	case !mounted:
		c.fail(check, socket, "no volume of kube-apiserver holds it",
			fmt.Sprintf("mount the directory %s in kube-apiserver", filepath.Dir(socket)))
	case mount.MountPath == socket:
		c.fail(check, socket, "the socket itself is mounted, and goes dead when the plugin restarts",
			fmt.Sprintf("mount the directory %s instead", filepath.Dir(socket)))
	case outOfReach:
		c.fail(check, socket, "the volume "+at.volume+" is no hostPath, and the gateway is not in this pod",
			"make it a hostPath, or run the gateway as a sidecar")
		return false
	default:
		c.ok(check, socket, "kube-apiserver sees "+at.String())
	}
	return mounted
}
