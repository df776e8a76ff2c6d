package testbed

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/share"
	"github.com/kmsgateway/kms-gateway/internal/testing/standin"
)

// VaultFault is what a VaultProxy does with a request.
type VaultFault int

// The faults of a VaultProxy.
const (
	VaultPass           VaultFault = iota
	VaultHang                      // until the caller gives up or the fault changes
	VaultFail                      // with 500
	VaultThrottle                  // with 429
	VaultReset                     // with a TCP reset
	VaultMalformed                 // with 200 and broken JSON
	VaultWrongPlaintext            // passes it on, and flips a bit of what is decrypted
	VaultDeny                      // with Vault's own 403
	VaultErrorPage                 // with a proxy's 403, in HTML
)

// VaultProxy stands before a Vault, counts requests and injects faults.
type VaultProxy struct {
	URL string
	// SetKeepAlives says whether a connection may stay open between requests.
	SetKeepAlives func(on bool)

	mu    sync.Mutex
	fault VaultFault
	// share and pathPart narrow down the requests that the fault strikes.
	share    *share.Share
	pathPart string
	latency  time.Duration
	changed  chan struct{}
	paths    map[string]int
}

// Proxy starts a proxy that passes requests on until Set says otherwise.
func (v *Vault) Proxy(t testing.TB) *VaultProxy {
	t.Helper()
	target, err := url.Parse(v.URL)
	Must(t, err)
	transport := &http.Transport{}
	forward := &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:    transport,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	}
	corrupt := *forward
	corrupt.ModifyResponse = flipPlaintext
	p := &VaultProxy{changed: make(chan struct{}), paths: map[string]int{}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fault, latency, changed := p.admit(r.URL.Path)
		if latency > 0 && !pause.For(r.Context(), latency) {
			return
		}
		switch fault {
		case VaultPass:
			Buffered(forward).ServeHTTP(w, r)
		case VaultHang:
			_, _ = io.Copy(io.Discard, r.Body) // Only then does the server notice a caller that leaves.
			select {
			case <-r.Context().Done():
			case <-changed:
			}
			w.WriteHeader(http.StatusGatewayTimeout)
		case VaultFail:
			http.Error(w, `{"errors":["internal error"]}`, http.StatusInternalServerError)
		case VaultThrottle:
			http.Error(w, `{"errors":["rate limit quota exceeded"]}`, http.StatusTooManyRequests)
		case VaultDeny:
			standin.Write(w, http.StatusForbidden, "application/json",
				`{"errors":["1 error occurred:\n\t* permission denied\n\n"]}`)
		case VaultErrorPage:
			standin.Write(w, http.StatusForbidden, "text/html", "<html><h1>403 Forbidden</h1>permission denied</html>")
		case VaultReset:
			standin.Reset(w)
		case VaultMalformed:
			_, _ = io.WriteString(w, `{"data":{"plaintext":<broken`)
		case VaultWrongPlaintext:
			r.Header.Del("Accept-Encoding")
			Buffered(&corrupt).ServeHTTP(w, r)
		}
	}))
	t.Cleanup(func() {
		p.Set(VaultFail)
		server.Close()
		transport.CloseIdleConnections()
	})
	p.URL, p.SetKeepAlives = server.URL, server.Config.SetKeepAlivesEnabled
	return p
}

// admit counts a request, and says what to do with it and after how long.
func (p *VaultProxy) admit(path string) (fault VaultFault, latency time.Duration, changed <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paths[path]++
	if strings.Contains(path, p.pathPart) && p.share.Picks() {
		fault = p.fault
	}
	return fault, p.latency, p.changed
}

func flipPlaintext(response *http.Response) error {
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	var reply VaultReply
	if json.Unmarshal(body, &reply) == nil && len(reply.Data.Plaintext) > 0 {
		plaintext := reply.Data.Plaintext
		right := base64.StdEncoding.AppendEncode(nil, plaintext)
		plaintext[len(plaintext)-1] ^= 1
		body = bytes.Replace(body, right, base64.StdEncoding.AppendEncode(nil, plaintext), 1)
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return err
}

// Set changes the fault, and answers the requests that hang with 504.
func (p *VaultProxy) Set(fault VaultFault) { p.SetPartial(fault, "", nil) }

// SetPartial is Set for a share of the requests whose path holds pathPart, such
// as "/decrypt/". The others pass.
func (p *VaultProxy) SetPartial(fault VaultFault, pathPart string, among *share.Share) {
	p.mu.Lock()
	defer p.mu.Unlock()
	close(p.changed)
	p.fault, p.changed = fault, make(chan struct{})
	p.pathPart, p.share = pathPart, among
}

// SetLatency delays every answer, that of a fault included.
func (p *VaultProxy) SetLatency(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latency = d
}

// Requests counts the requests so far whose path holds part, such as "/decrypt/".
func (p *VaultProxy) Requests(part string) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for path, count := range p.paths {
		if strings.Contains(path, part) {
			n += count
		}
	}
	return n
}
