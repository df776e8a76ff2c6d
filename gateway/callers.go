package gateway

import (
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// callers is what an endpoint has been asked. From it the agent tells whether
// the API server uses this gateway, and under which KEK its seed is.
type callers struct {
	mu              sync.Mutex
	statusAt, v1At  time.Time
	seed            keyring.Encrypted
	encryptErr      error
	seeds, failures uint64
}

func (c *callers) noteStatus() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.statusAt = time.Now()
}

func (c *callers) noteEncrypt(of *call, out keyring.Encrypted, err error) {
	if err != nil && backends.AsError(err).Kind == backends.BadRequest {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.encryptErr = err
	switch {
	case err != nil:
		c.failures++
	case of.method.v1():
		c.v1At = of.started
	default:
		c.seed = keyring.Encrypted{KeyID: out.KeyID, Annotations: out.Annotations, AliasOf: out.AliasOf}
		c.seeds++
	}
}

func (c *callers) describe() *adminpb.Callers {
	c.mu.Lock()
	defer c.mu.Unlock()
	return &adminpb.Callers{
		StatusTime: adminpb.Time(c.statusAt), V1Time: adminpb.Time(c.v1At),
		SeedHeader: c.seed.Annotations[envelope.Annotation], SeedKeyId: c.seed.KeyID, Seeds: c.seeds,
		SeedKey:      c.seed.AliasOf,
		EncryptError: errorText(c.encryptErr), EncryptFailures: c.failures,
	}
}
