package config

import (
	"fmt"

	"github.com/kmsgateway/kms-gateway/policy"
)

// OpenBackends makes each keyring's backends for use away from the node. So it
// checks nothing about sockets, and goes on past a backend that cannot be made.
// It calls no backend. The caller closes them.
func (f *File) OpenBackends() (rings [][]policy.Member, faults []error) {
	for i, k := range f.Keyrings {
		var ring []policy.Member
		for j, b := range k.Backends {
			made, c, err := b.member()
			if err == nil {
				made.Backend, err = c.open()
			}
			if err != nil {
				faults = append(faults, f.fault(fmt.Sprintf("keyrings.%d.backends.%d", i, j), err))
				continue
			}
			ring = append(ring, made)
		}
		rings = append(rings, ring)
	}
	return rings, faults
}
