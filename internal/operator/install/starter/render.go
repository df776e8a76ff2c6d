package starter

import (
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/text"
	"github.com/kmsgateway/kms-gateway/policy"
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

type keyring struct {
	listen   string
	format   policy.Format
	backends []*yaml.Node
}

// keyrings gives each socket the backends in entries. The old plugin's key alone keeps that plugin's format.
func keyrings(o Options, entries []*yaml.Node) (rings []keyring, err error) {
	for _, old := range o.AEP {
		first, err := backendNode(Kind{Type: "aws", Setting: "key"}, "aws", wordsOf(old.AWS))
		if err != nil {
			return nil, err
		}
		ring := keyring{old.Listen, policy.Direct, []*yaml.Node{first}}
		for _, entry := range entries {
			ring.format = policy.Envelope
			ring.backends = append(ring.backends, mapping(entry.Content))
		}
		rings = append(rings, ring)
	}
	if len(rings) > 0 {
		return rings, nil
	}
	listen := o.Listen
	if listen != "" && !strings.HasPrefix(listen, "@") && !strings.HasPrefix(listen, "unix://") {
		listen, err = filepath.Abs(listen)
	}
	return []keyring{{listen, policy.Envelope, entries}}, err
}

func (k keyring) node() *yaml.Node {
	var envelope []*yaml.Node
	if k.format == policy.Envelope {
		envelope = slices.Concat(
			commented("minBackends", plain("1"),
				"How many slots a KEK must have before anything is written under it."),
			commented("rotationPeriod", plain(text.FormatDuration(config.UsualRotationPeriod)),
				"Each period has a new KEK and key_id, and the rewrapper moves the data under it."),
			commented("outageLease", plain("24h"), "How long a cached key serves after a backend last opened it."))
	}
	return mapping(
		commented("listen", quoted(k.listen),
			"Whoever can connect can decrypt, so only the gateway's user may. If kube-apiserver",
			`runs as another user on the host, set socketGroup, and socketMode: "0660".`),
		commented("format", plain(string(k.format)),
			"envelope: any one backend opens the data, and cached keys outlast an outage.",
			"direct: aws-encryption-provider's bytes, through one AWS key. Both are read."),
		envelope,
		commented("backends", list(k.backends...),
			"In order of preference. A name is a label for logs and metrics.",
			"On a running cluster, add a key with decryptOnly: true on every node first.",
			"When a backend denies access, onAccessDenied says whether to exit, wait or",
			"failover: by default exit for the first, and failover for the rest."),
	)
}

func render(o Options, rings []keyring) ([]byte, error) {
	dirs, err := directories(o)
	if err != nil {
		return nil, err
	}
	all := list()
	for _, ring := range rings {
		all.Content = append(all.Content, ring.node())
	}
	return config.Format(mapping(
		commented("version", plain("1"),
			"yaml-language-server: $schema=./"+schemaName,
			"The config of kms-gateway. It holds no secret. Give every node the same one.",
			"Check a change with: kms-gatewayctl validate FILE, and on a node with doctor --config FILE"),
		commented("reloadOnChange", plain("true"), "Takes an edit of this file by itself, unless that strands data."),
		commented("healthAddress", quoted(o.HealthAddress), "Serves /livez (for liveness), /healthz and /metrics."),
		dirs,
		commented("keyrings", all, "One for each socket that the EncryptionConfiguration names."),
	))
}

// backendLines returns the line on which each backend of a rendered config starts.
func backendLines(rendered []byte) (lines []int) {
	var file struct {
		Keyrings []struct{ Backends []yaml.Node }
	}
	if yaml.Unmarshal(rendered, &file) == nil && len(file.Keyrings) > 0 {
		for _, entry := range file.Keyrings[0].Backends {
			lines = append(lines, entry.Line)
		}
	}
	return lines
}

const denialCosts = `What to do when this key's service denies access. Choose knowingly:
exit, wait: revoking the key locks the data, but one mistake in IAM or a policy
  stops reads and writes although another backend is healthy.
failover: the others serve on, so revoking this key alone locks nothing.`

// spellOutDenial writes the default onAccessDenied into the entry of each backend that
// can be denied, where there are several backends. parsed is what the entries say.
func spellOutDenial(entries []*yaml.Node, parsed []config.Backend) {
	if len(entries) < 2 {
		return
	}
	const key = "onAccessDenied"
	first := true
	for i, b := range parsed {
		if b.DecryptOnly || b.Escrow != nil {
			continue
		}
		switch {
		case b.OnAccessDenied != "":
		case first:
			entries[i].Content = append(entries[i].Content, commented(key, plain("exit"), denialCosts)...)
		default:
			entries[i].Content = append(entries[i].Content, commented(key, plain("failover"))...)
		}
		first = false
	}
}
