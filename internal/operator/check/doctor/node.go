package doctor

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
)

// checkHost leaves this machine alone if the gateway is a sidecar with a network of its own.
func (c *cluster) checkHost(ctx context.Context, timeout time.Duration) (r report) {
	if !c.hosted() {
		return checkNode(ctx, *c.gateway, timeout)
	}
	if c.gateway.HealthAddress != "" {
		r.warn("port", c.gateway.HealthAddress, "a sidecar's port and sockets are in its pod, and were not tried",
			"see that no other container of the pod uses them")
	}
	return r
}

// checkNode finds out whether the gateway could take its sockets and its port here.
func checkNode(ctx context.Context, cfg gateway.Config, timeout time.Duration) (r report) {
	otherPlugin := false
	for _, k := range cfg.Keyrings {
		otherPlugin = r.socketFree(ctx, kmsclient.Address(k.Listen), timeout) || otherPlugin
	}
	address := cfg.HealthAddress
	if address == "" {
		return r
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	const move = "choose another port with healthAddress or --health-port, and in the liveness probe"
	switch {
	case err == nil:
		_ = listener.Close()
		r.ok("port", address, "is free")
	case errors.Is(err, fs.ErrPermission):
		r.warn("port", address, "this user may not bind it",
			"run doctor as the gateway's user, or choose a port above 1023")
	case !errors.Is(err, syscall.EADDRINUSE):
		r.fail("port", address, err.Error(), "give an address of this node in healthAddress or --health-port")
	case servesHealth(ctx, cfg, timeout):
		r.ok("port", address, "is held by the running gateway itself")
	case otherPlugin:
		r.warn("port", address, "is taken, perhaps by the plugin that holds the socket",
			"if it is still taken once that plugin has stopped, "+move)
	default:
		r.fail("port", address, "is taken by another process, which would get the gateway's probes", move)
	}
	return r
}

// socketFree reports whether something other than a gateway listens there.
func (r *report) socketFree(ctx context.Context, socket string, timeout time.Duration) (other bool) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if info, err := os.Lstat(socket); err == nil && !isAbstract(socket) && info.Mode().Type() != fs.ModeSocket {
		r.fail("socket", socket, "exists and is not a socket, so the gateway will not start",
			"move it away, or listen elsewhere")
		return false
	}
	switch err := kmsclient.Reach(ctx, socket); {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED):
		r.ok("socket", socket, "is free")
		return false
	case errors.Is(err, syscall.ENOTDIR):
		r.fail("socket", socket, "a part of this path is not a directory", "move that file away, or listen elsewhere")
		return false
	case err != nil:
		r.warn("socket", socket, "cannot be examined: "+cmp.Or(errors.Unwrap(err), err).Error(),
			"run doctor as the gateway's user")
		return false
	}
	status, err := admin.GetStatus(ctx, socket)
	switch {
	case err != nil:
		r.warn("socket", socket, "is in use by another plugin, or by a gateway that does not admit this user",
			"stop that process before the gateway starts")
	case len(status.Faults()) > 0:
		r.warn("socket", socket, strings.Join(status.Faults(), "; "), `see "kms-gatewayctl status"`)
	default:
		r.ok("socket", socket, "is held by a running gateway, with key_id "+status.GetKeyId())
	}
	return err != nil
}

// servesHealth reports whether what answers at the health address is a gateway
// with one of cfg's sockets.
func servesHealth(ctx context.Context, cfg gateway.Config, timeout time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// An empty or unspecified host leads to this machine.
	page := url.URL{Scheme: "http", Host: cfg.HealthAddress, Path: "/readyz", RawQuery: "verbose"}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, page.String(), nil)
	if err != nil {
		return false
	}
	// A bare transport takes no proxy and follows no redirect.
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return false
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(reply.Body, 1<<20))
	return slices.ContainsFunc(cfg.Keyrings, func(k gateway.Keyring) bool {
		return strings.Contains(string(body), "\nkeyring "+kmsclient.Address(k.Listen)+": ")
	})
}

func isAbstract(socket string) bool { return strings.HasPrefix(socket, "@") }
