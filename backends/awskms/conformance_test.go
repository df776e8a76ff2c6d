package awskms_test

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/backends/backendtest"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
)

func TestConformance(t *testing.T) {
	for _, form := range []string{"ARN", "alias", "multi-Region"} {
		t.Run(form, func(t *testing.T) {
			backendtest.Run(t, func(t *testing.T) backendtest.Subject { return subject(t, form) })
		})
	}
}

func subject(t *testing.T, form string) backendtest.Subject {
	fake, key := start(t)
	foreign := awskms.Config{Key: fake.CreateKey(fakeaws.KeySpec{}).ARN}
	cfg := awskms.Config{Key: key.ARN}
	switch form {
	case "alias":
		// An alias reads its former targets, which may be any key of its account.
		cfg.Key = fake.SetAlias("alias/k8s", key)
		foreign.Key = fake.CreateKey(fakeaws.KeySpec{Account: "444455556666"}).ARN
	case "multi-Region":
		key = fake.CreateKey(fakeaws.KeySpec{Replicas: []string{"us-west-2"}})
		cfg = awskms.Config{
			Key:               key.ARN,
			ReplicaRegions:    []string{"us-west-2"},
			EncryptionContext: map[string]string{"cluster": "a"},
		}
	}
	fault := func(f fakeaws.Fault) func() func() {
		return func() func() {
			fake.SetFault(fakeaws.KMS, fakeaws.AnyRegion, f)
			return fake.ClearFaults
		}
	}
	deny := func(ops ...fakeaws.Op) func() func() {
		return func() func() {
			fake.Deny(fakeaws.NodeRole, ops...)
			return func() { fake.Allow(fakeaws.NodeRole, ops...) }
		}
	}
	return backendtest.Subject{
		New:        func() (backends.Backend, error) { return awskms.New(cfg) },
		NewForeign: func() (backends.Backend, error) { return awskms.New(foreign) },
		Rotate:     func() { fake.Rotate(key) },
		Impossible: map[backendtest.Fault]string{
			backendtest.ReadOnly: "each state of a KMS key allows both Encrypt and Decrypt, or neither",
		},
		Faults: map[backendtest.Fault]func() func(){
			backendtest.Outage:       fault(fakeaws.ServerError()),
			backendtest.Throttled:    fault(fakeaws.Throttle()),
			backendtest.Hang:         fault(fakeaws.Hang()),
			backendtest.ErrorPage:    fault(fakeaws.ErrorPage()),
			backendtest.Denied:       deny(fakeaws.Encrypt, fakeaws.Decrypt),
			backendtest.WrapDenied:   deny(fakeaws.Encrypt),
			backendtest.UnwrapDenied: deny(fakeaws.Decrypt),
			backendtest.KeyUnusable: func() func() {
				fake.SetKeyState(key, fakeaws.Disabled)
				return func() { fake.SetKeyState(key, fakeaws.Enabled) }
			},
		},
	}
}
