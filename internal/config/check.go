package config

import (
	"errors"
	"slices"
	"strconv"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Check makes the daemon's checks for a tool that only writes files. A type of
// backend that this build leaves out passes if its settings do, since the
// daemon may be another build.
func (f *File) Check() error {
	l, err := f.open(nil, orAbsent)
	if err == nil {
		l.CloseExcept()
	}
	return err
}

func orAbsent(c choice) opener {
	return func() (backends.Backend, error) {
		b, err := c.open()
		if errors.Is(err, errors.ErrUnsupported) {
			return &absent{info: backends.Info{Type: c.key}}, nil
		}
		return b, err
	}
}

// absent holds a backend's place while the rest is checked, and is never called.
type absent struct {
	backends.Backend
	info backends.Info
}

func (a *absent) Info() backends.Info   { return a.info }
func (*absent) Holds(backends.Key) bool { return false }
func (*absent) Close() error            { return nil }

// Part is what a config makes of a backend, defaults included.
type Part struct {
	Listen         string          `json:"listen"`
	Name           string          `json:"name"`
	Role           string          `json:"role"`
	OnAccessDenied policy.OnDenied `json:"onAccessDenied,omitempty"`
}

// Review is Check without what only the node can tell: it reads no key file and looks up no
// group. It returns the warnings that the daemon would log, and each backend's part.
func (f *File) Review() (warnings []string, parts []Part, err error) {
	portable := *f
	portable.Keyrings = slices.Clone(f.Keyrings)
	for i, k := range portable.Keyrings {
		if _, err := strconv.ParseFloat(k.SocketGroup, 64); err != nil {
			portable.Keyrings[i].SocketGroup = ""
		}
	}
	l, err := portable.open(nil, withoutFiles)
	if err != nil {
		return nil, nil, err
	}
	defer l.CloseExcept()
	for i, k := range l.Keyrings {
		for _, warning := range IneffectiveSettings(k) {
			warnings = append(warnings, "keyring "+f.Keyrings[i].Listen+": "+warning)
		}
		for _, b := range policy.WithPolicies(k.Backends) {
			parts = append(parts, Part{f.Keyrings[i].Listen, b.Name, policy.Role(b.DecryptOnly, b.Retired), b.Policy()})
			if warning := b.Backend.Info().Warning; warning != "" {
				warnings = append(warnings, "backend "+b.Name+": "+warning)
			}
		}
	}
	return warnings, parts, nil
}

func withoutFiles(c choice) opener {
	c.open = c.openUnread
	return orAbsent(c)
}

// IneffectiveSettings says which settings of a keyring have no effect in its format.
func IneffectiveSettings(k gateway.Keyring) []string {
	if k.Format == policy.Direct && k.Generation != 0 {
		return []string{"generation has no effect in the direct format, whose key_id is the AWS key's name"}
	}
	return nil
}
