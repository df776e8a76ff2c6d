package testbed

import (
	"net"
	"testing"
)

// FreeAddress returns an unused host:port on loopback. The port is left in
// TIME_WAIT: the kernel hands it to no one else, yet a server may bind it.
func FreeAddress(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	defer listener.Close()
	client, err := net.Dial("tcp", listener.Addr().String())
	Must(t, err)
	defer client.Close()
	server, err := listener.Accept()
	Must(t, err)
	Must(t, server.Close())
	return listener.Addr().String()
}

// Accepts checks that something listens at an address.
func Accepts(network, address string) error {
	conn, err := net.Dial(network, address)
	if err != nil {
		return err
	}
	return conn.Close()
}
