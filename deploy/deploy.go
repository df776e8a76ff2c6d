// Package deploy holds the files that users install as they are: the Helm
// chart, the dashboard, the alerts and the config's schema.
package deploy

import _ "embed"

//go:embed config.schema.json
var configSchema string

// ConfigSchema returns the JSON Schema of the gateway's config file.
func ConfigSchema() string { return configSchema }
