package config

import (
	"slices"
	"strconv"

	"github.com/kmsgateway/kms-gateway/policy"
)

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
	l, err := portable.open(nil, Provider.withoutFiles)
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

func (p Provider) withoutFiles(c choice) choice {
	if c.openUnread != nil {
		c.open = c.openUnread
	}
	return p.orAbsent(c)
}
