package starter

import (
	"bytes"
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/config"
)

func mapping(pairs ...[]*yaml.Node) *yaml.Node {
	return &yaml.Node{Kind: yaml.MappingNode, Content: slices.Concat(pairs...)}
}

func list(items ...*yaml.Node) *yaml.Node { return &yaml.Node{Kind: yaml.SequenceNode, Content: items} }

// plain is for our own words, and quoted for the user's.
func plain(s string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: s} }

func quoted(s string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: s, Style: yaml.DoubleQuotedStyle}
}

func commented(key string, value *yaml.Node, comment ...string) []*yaml.Node {
	name := plain(key)
	name.HeadComment = strings.Join(comment, "\n")
	return []*yaml.Node{name, value}
}

// directories returns the entries stateDir and keyCacheDir, as far as they are wanted.
func directories(o Options) (pairs []*yaml.Node, err error) {
	dir := o.StateDir
	if dir != "" {
		dir, err = filepath.Abs(dir)
		if err != nil {
			return nil, err
		}
	}
	pairs = commented("stateDir", quoted(dir),
		"Remembers which keys are in use, so that a restart reopens them. It holds no secret.")
	if o.KeyCache {
		pairs = append(pairs, commented("keyCacheDir", quoted(config.UsualKeyCacheDir),
			"Holds the keys themselves, for a restart during an outage. It must be a tmpfs.")...)
	}
	return pairs, nil
}

func render(o Options, entries []*yaml.Node) (_ []byte, err error) {
	listen := o.Listen
	if listen != "" && !strings.HasPrefix(listen, "@") && !strings.HasPrefix(listen, "unix://") {
		listen, err = filepath.Abs(listen)
		if err != nil {
			return nil, err
		}
	}
	dirs, err := directories(o)
	if err != nil {
		return nil, err
	}
	keyring := mapping(
		commented("listen", quoted(listen)),
		commented("socketMode", quoted("0600"),
			"Whoever can connect can decrypt. If kube-apiserver runs as another user,", `set socketGroup and "0660".`),
		commented("format", plain("envelope"),
			"envelope: any one backend opens the data, and cached keys outlast an outage.",
			"direct: aws-encryption-provider's bytes, through one AWS key. Both are read."),
		commented("minBackends", plain("1"), "How many backends must wrap a key before anything is written under it."),
		commented("outageLease", plain("24h"), "How long a cached key serves after a backend last opened it."),
		commented("backends", list(entries...),
			"In order of preference. A name is a label for logs and metrics.",
			"On a running cluster, add a key with decryptOnly: true on every node first.",
			"When a backend denies access, onAccessDenied says whether to exit, wait or",
			"failover: by default exit for the first, and failover for the rest."),
	)
	root := mapping(
		commented("version", plain("1"),
			"yaml-language-server: $schema=./"+schemaName,
			"The config of kms-gateway. It holds no secret. Give every node the same one.",
			"Check a change with: kms-gatewayctl validate FILE, and on a node with doctor --config FILE",
			"Apply it with: kms-gatewayctl reload"),
		commented("healthAddress", quoted(o.HealthAddress), "Serves /livez (for liveness), /healthz and /metrics."),
		dirs,
		commented("keyrings", list(keyring), "One for each socket that the EncryptionConfiguration names."),
	)
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err = cmp.Or(encoder.Encode(root), encoder.Close())
	return out.Bytes(), err
}

// backendLines returns the line on which each backend of a rendered config starts.
func backendLines(text []byte) (lines []int) {
	var file struct {
		Keyrings []struct{ Backends []yaml.Node }
	}
	if yaml.Unmarshal(text, &file) == nil && len(file.Keyrings) > 0 {
		for _, entry := range file.Keyrings[0].Backends {
			lines = append(lines, entry.Line)
		}
	}
	return lines
}
