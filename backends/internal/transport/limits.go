package transport

import (
	"net/http"
	"net/url"
	"strings"
	"time"
)

const (
	// MaxCall bounds a call whose context has no deadline.
	MaxCall  = time.Minute
	maxReply = 1 << 20
)

// Bounded limits the size of replies, which the SDKs read whole.
type Bounded struct{ Through *http.Transport }

// RoundTrip implements [http.RoundTripper].
func (b Bounded) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := b.Through.RoundTrip(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxReply)
	}
	return response, err
}

// NoRedirect is an [http.Client]'s CheckRedirect that follows none.
func NoRedirect(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// IsWord reports whether s can stand in a header as it is.
func IsWord(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' })
}

// Scheme returns "http" or "https", or "" unless endpoint is such a URL with a host and no user name or query.
func Scheme(endpoint string) string {
	u, err := url.Parse(endpoint)
	if err != nil || u.Hostname() == "" || u.User != nil || strings.ContainsAny(endpoint, "?#") ||
		(u.Scheme != "https" && u.Scheme != "http") {
		return ""
	}
	return u.Scheme
}
