// Package transport is what the backends that speak HTTP have in common.
package transport

import (
	"bytes"
	"crypto/tls"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"
)

// New speaks HTTP/1.1, under which a call that times out takes its connection
// with it, and so leaves no dead one for the next. config may be nil.
func New(config *tls.Config) *http.Transport {
	return &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSClientConfig:     config,
		TLSHandshakeTimeout: 10 * time.Second,
		MaxIdleConnsPerHost: 16,
		IdleConnTimeout:     90 * time.Second,
	}
}

// Pool gives a backend one set of connections, however often it logs in. Its zero value is ready for use.
type Pool struct {
	mu      sync.Mutex
	current *http.Transport
}

// For returns the transport. It is a new one only if the certificates differ from the last call's.
func (p *Pool) For(config *tls.Config) *http.Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != nil && sameCertificates(p.current.TLSClientConfig, config) {
		return p.current
	}
	p.closeIdle()
	p.current = New(config)
	return p.current
}

// Close closes the connections that are idle.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closeIdle()
}

func (p *Pool) closeIdle() {
	if p.current != nil {
		p.current.CloseIdleConnections()
	}
}

func sameCertificates(a, b *tls.Config) bool {
	sameChain := func(a, b tls.Certificate) bool { return slices.EqualFunc(a.Certificate, b.Certificate, bytes.Equal) }
	return a.RootCAs.Equal(b.RootCAs) && slices.EqualFunc(a.Certificates, b.Certificates, sameChain)
}
