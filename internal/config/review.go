package config

import (
	"slices"
	"strconv"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/local"
)

// Review is Check without what only the node can tell: it reads no key file and looks up no
// group. It returns the warnings that the daemon would log.
func (f *File) Review() (warnings []string, err error) {
	portable := *f
	portable.Keyrings = slices.Clone(f.Keyrings)
	for i, k := range portable.Keyrings {
		if _, err := strconv.ParseFloat(k.SocketGroup, 64); err != nil {
			portable.Keyrings[i].SocketGroup = ""
		}
	}
	l, err := portable.open(nil, Provider.withoutFiles)
	if err != nil {
		return nil, err
	}
	defer l.CloseExcept(nil)
	for i, k := range l.Keyrings {
		for _, warning := range IneffectiveSettings(k) {
			warnings = append(warnings, "keyring "+f.Keyrings[i].Listen+": "+warning)
		}
		for _, b := range k.Backends {
			if warning := b.Backend.Info().Warning; warning != "" {
				warnings = append(warnings, "backend "+b.Name+": "+warning)
			}
		}
	}
	return warnings, nil
}

// withoutFiles replaces the one type of backend that reads a file as it is made.
func (p Provider) withoutFiles(c choice) choice {
	if p.Local == nil || p.Local.KeyFile == "" {
		return p.orAbsent(c)
	}
	info := backends.Info{Type: c.key, Key: p.Local.KeyFile, Warning: local.Warning}
	c.open = func() (backends.Backend, error) { return &absent{info: info}, nil }
	return c
}
