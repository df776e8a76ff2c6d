package targets

import (
	"errors"
	"fmt"
	"path"
	"slices"

	"go.yaml.in/yaml/v3"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	k8syaml "sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// The kinds of document that Talos has from 1.14, and the gateway's config below /etc.
const (
	talosFile       = "EtcFileConfig"
	talosPod        = "KubeStaticPodConfig"
	talosEncryption = "KubeEtcdEncryptionConfig"
	talosConfigName = "kms-gateway/config.yaml"
)

// machine is a Talos node's config, less what is generated anew.
type machine struct {
	kept []*yaml.Node
	// gateway is nil before the install.
	gateway *config.File
	// encryption is the EncryptionConfiguration that Talos makes of it.
	encryption []byte
}

// talosDocument has what is read of each kind. The main document has no kind.
type talosDocument struct {
	Kind, Name, Contents string
	Machine              struct{ Type string }
	Config               yaml.Node
}

func readMachine(name string) (*machine, error) {
	if name == "" {
		return nil, errors.New("it is required")
	}
	data, err := plan.ReadManifest(name)
	if err != nil {
		return nil, err
	}
	documents, err := plan.SplitDocuments(data)
	if err != nil {
		return nil, err
	}
	m := &machine{}
	var explicit []any // The API server's own parser judges these.
	var implied []apiv1.ProviderConfiguration
	for _, document := range documents {
		var d talosDocument
		if document.Decode(&d) != nil { // The parser's message may quote a key.
			return nil, fmt.Errorf("the document at line %d is not one of Talos", document.Line)
		}
		switch {
		case d.Kind == talosFile && d.Name == talosConfigName:
			m.gateway, err = config.Parse([]byte(d.Contents), path.Dir(plan.ConfigPath))
		case d.Kind == talosPod && d.Name == plan.Name:
		case d.Kind == talosEncryption:
			var c struct{ Resources []any }
			if d.Config.Decode(&c) != nil || len(c.Resources) == 0 || explicit != nil {
				return nil, errors.New("it must have at most one " + talosEncryption + ", with resources")
			}
			explicit = c.Resources
		case d.Machine.Type == "controlplane" || d.Machine.Type == "init":
			if implied != nil {
				return nil, errors.New("it holds several machines")
			}
			implied = takeProviders(document.Content[0])
			fallthrough
		default:
			m.kept = append(m.kept, document)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", talosConfigName, err)
		}
	}
	return m, m.setEncryption(explicit, implied)
}

// takeProviders removes the keys of the main document, and returns the providers that Talos makes of them.
func takeProviders(main *yaml.Node) (providers []apiv1.ProviderConfiguration) {
	cluster := &yaml.Node{}
	if i := plan.Index(main, "cluster"); i >= 0 {
		cluster = main.Content[i]
	}
	take := func(key string) (secret string) {
		if i := plan.Index(cluster, key); i >= 0 {
			if cluster.Content[i].Tag != "!!null" {
				secret = cluster.Content[i].Value
			}
			cluster.Content = slices.Delete(cluster.Content, i-1, i+1)
		}
		return secret
	}
	if secret := take("secretboxEncryptionSecret"); secret != "" {
		box := &apiv1.SecretboxConfiguration{Keys: []apiv1.Key{{Name: "key2", Secret: secret}}}
		providers = append(providers, apiv1.ProviderConfiguration{Secretbox: box})
	}
	if secret := take("aescbcEncryptionSecret"); secret != "" {
		aes := &apiv1.AESConfiguration{Keys: []apiv1.Key{{Name: "key1", Secret: secret}}}
		providers = append(providers, apiv1.ProviderConfiguration{AESCBC: aes})
	}
	return append(providers, apiv1.ProviderConfiguration{Identity: &apiv1.IdentityConfiguration{}})
}

func (m *machine) setEncryption(resources []any, implied []apiv1.ProviderConfiguration) (err error) {
	switch {
	case implied == nil:
		return errors.New("it has no machine of the type controlplane")
	case resources == nil:
		resources = []any{apiv1.ResourceConfiguration{Resources: []string{"secrets"}, Providers: implied}}
	case len(implied) > 1:
		return errors.New("it has an encryption secret beside " + talosEncryption + ", which Talos refuses")
	}
	m.encryption, err = k8syaml.Marshal(map[string]any{
		"apiVersion": apiv1.SchemeGroupVersion.String(), "kind": "EncryptionConfiguration", "resources": resources,
	})
	if err != nil {
		return err
	}
	parsed, err := encryptionfile.Parse(m.encryption, talosEncryption)
	if err == nil && m.gateway == nil && len(encryptionfile.Sockets(parsed)) > 0 {
		return fmt.Errorf("it uses a KMS plugin whose keys it does not show, so this copy needs that plugin's pod "+
			"removed, and its keys as a gateway config in an %s named %s", talosFile, talosConfigName)
	}
	return err
}
