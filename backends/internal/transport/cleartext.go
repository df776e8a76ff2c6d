package transport

import (
	"net"
	"net/url"
	"strings"
)

// CleartextWarning is about the first of the endpoints that lacks TLS and is not on this machine, or is "".
func CleartextWarning(endpoints ...string) string {
	for _, endpoint := range endpoints {
		u, err := url.Parse(endpoint)
		if err != nil || u.Scheme != "http" {
			continue
		}
		ip := net.ParseIP(u.Hostname())
		if !ip.IsLoopback() && !ip.IsUnspecified() && !strings.EqualFold(u.Hostname(), "localhost") {
			return "http://" + u.Host + " has no TLS, so keys or credentials cross the network in the clear"
		}
	}
	return ""
}
