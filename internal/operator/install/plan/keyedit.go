package plan

import (
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/stages"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// Follow refuses a config that cannot be rolled out after present, the one in an operator's spec, which may be nil.
// If keys change, it notes how, and returns the config as the nodes will have it.
func (p *Plan) Follow(present *config.File) ([]File, error) {
	if present == nil {
		return nil, nil
	}
	var unused []string
	for _, socket := range Sockets(present) {
		if len(p.Steps) > 0 && !slices.Contains(encryptionfile.Sockets(p.final), socket) {
			unused = append(unused, socket)
		}
	}
	moves, err := stages.Check(present, p.Config, unused)
	if err != nil {
		return nil, fmt.Errorf("this config cannot follow the one in --cluster: %w", err)
	}
	if len(moves) == 0 {
		return nil, nil
	}
	for _, m := range moves {
		p.Notef("The key of the backend %q goes from %s to %s.", m.Backend, m.From, m.To)
	}
	file := p.ConfigFile
	file.Purpose = `the config as the nodes will have it, for "cluster wait --config" before the next edit`
	return []File{file}, nil
}
