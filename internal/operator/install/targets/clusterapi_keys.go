package targets

import (
	"fmt"
	"path"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// followControlPlane is plan.Follow for the config among a KubeadmControlPlane's files.
func followControlPlane(own []fields, p *plan.Plan) ([]plan.File, error) {
	var present *config.File
	for _, entry := range own {
		if entryPath(entry) != p.ConfigPath {
			continue
		}
		var err error
		present, err = config.Parse(inlineContent(entry), path.Dir(p.ConfigPath))
		if err != nil {
			return nil, fmt.Errorf("--cluster does not show the present keys in %q: %w; "+
				"in this copy, give that entry the file's text as its content", p.ConfigPath, err)
		}
	}
	if present == nil && slices.ContainsFunc(own, func(entry fields) bool { return entryPath(entry) == podPath }) {
		return nil, fmt.Errorf("--cluster has the gateway's pod, but does not show its keys; "+
			"in this copy, add the machines' %q to files", p.ConfigPath)
	}
	return p.Follow(present)
}
