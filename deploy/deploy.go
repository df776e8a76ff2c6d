// Package deploy holds the files that users install as they are: the Helm
// chart, the dashboard, the alerts and the config's schema.
package deploy

import "embed"

//go:embed chart/values.yaml chart/templates/_helpers.tpl
//go:embed chart/templates/namespace.yaml chart/templates/agent.yaml chart/templates/rewrapper.yaml
var chart embed.FS

//go:embed config.schema.json
var configSchema string

// Chart returns the part of the Helm chart that "manifests agent" renders.
func Chart() embed.FS { return chart }

// ConfigSchema returns the JSON Schema of the gateway's config file.
func ConfigSchema() string { return configSchema }
