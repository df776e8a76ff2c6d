package gcpkms_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/backendtest"
	"github.com/kmsgateway/kms-gateway/backends/gcpkms"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakegcp"
)

func TestConformance(t *testing.T) {
	backendtest.Run(t, func(t *testing.T) backendtest.Subject {
		fake, cfg := start(t)
		foreign := gcpkms.Config{Key: fake.CreateKey(), Endpoint: fake.URL()}
		induce := func(fault fakegcp.Fault) func() func() {
			return func() func() { return fake.SetFault(fakegcp.KMS, fault) }
		}
		return backendtest.Subject{
			New:        func() (backends.Backend, error) { return gcpkms.New(cfg) },
			NewForeign: func() (backends.Backend, error) { return gcpkms.New(foreign) },
			Rotate:     func() { fake.Rotate(cfg.Key) },
			Faults: map[backendtest.Fault]func() func(){
				backendtest.Outage:       induce(fakegcp.Unavailable()),
				backendtest.Throttled:    induce(fakegcp.Throttle()),
				backendtest.ErrorPage:    induce(fakegcp.ErrorPage()),
				backendtest.Hang:         induce(fakegcp.Hang()),
				backendtest.Denied:       func() func() { return fake.Deny(fakegcp.NodeAccount) },
				backendtest.WrapDenied:   func() func() { return fake.DenyAll("useToEncrypt") },
				backendtest.UnwrapDenied: func() func() { return fake.DenyAll("useToDecrypt") },
				backendtest.KeyUnusable: func() func() {
					fake.SetState(cfg.Key, 1, fakegcp.Disabled)
					return func() { fake.SetState(cfg.Key, 1, fakegcp.Enabled) }
				},
			},
			Impossible: map[backendtest.Fault]string{
				backendtest.ReadOnly: "a key version both encrypts and decrypts, or does neither",
			},
		}
	})
}
