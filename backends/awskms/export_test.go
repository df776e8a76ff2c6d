package awskms

import (
	"net/http"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
)

// NewIn is New with another clock, and a say in the transport of every client.
func NewIn(now func() time.Time, adjustTransport func(*http.Transport), cfg Config) (backends.Backend, error) {
	return newIn(now, adjustTransport, cfg)
}
