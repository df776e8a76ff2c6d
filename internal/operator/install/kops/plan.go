package kops

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/policy"
)

// newPlan is plan.New with the old plugin's keys, and every socket in reach of kube-apiserver.
func newPlan(o plan.Options, old *plugin) (*plan.Plan, error) {
	file, err := old.chooseConfig(o)
	if err != nil {
		return nil, err
	}
	return plan.New(o, plan.Layout{
		Socket:   old.dir.String() + "/kmsplugin/socket.sock",
		Config:   file,
		Endpoint: old.moveEndpoint,
	})
}

// chooseConfig returns nil where the options alone decide.
func (old *plugin) chooseConfig(o plan.Options) (*config.File, error) {
	keyGiven := o.Key != "" || len(o.EncryptionContext) > 0
	if o.ConfigFile == "" {
		if old.config != nil && keyGiven && !hasKey(old.config, o.Key, o.EncryptionContext) {
			return nil, errors.New("--key or --encryption-context differs from the plugin's in the spec; " +
				"leave both out to keep those, or change keys with --config")
		}
		return old.config, nil
	}
	if keyGiven {
		return nil, errors.New("--config excludes --key and --encryption-context; set them in the file")
	}
	file, err := plan.ReadConfig(o.ConfigFile)
	if err != nil {
		return nil, err
	}
	for i, k := range file.Keyrings {
		if to := old.dir.reachable(k.Listen); to != k.Listen {
			old.Notef("The keyring at %q listens at %q instead, which kube-apiserver mounts.", k.Listen, to)
			file.Keyrings[i].Listen = to
		}
	}
	return file, nil
}

// giveWayTo is plan.Follow, where the nodes that are not yet replaced may run aws-encryption-provider.
func (old *plugin) giveWayTo(p *plan.Plan) ([]plan.File, error) {
	files, err := p.Follow(old.config)
	if p.ClusterFile == "" && old.inUse {
		return nil, errors.New("this cluster has a KMS plugin already; give its spec as --cluster, " +
			"so that no key of that plugin is lost")
	}
	if err != nil || old.config == nil || old.ours {
		return files, err
	}
	for i, socket := range p.Sockets() {
		taken := slices.ContainsFunc(old.config.Keyrings, func(k config.Keyring) bool { return k.Listen == socket })
		if taken && p.Config.Keyrings[i].Format != policy.Direct {
			return nil, fmt.Errorf("during the roll, %s could not read what the keyring at %q writes; "+
				"give it format: direct, and change that once every node runs the gateway", aepName, socket)
		}
	}
	return files, nil
}

// hasKey reports whether a backend has this AWS key and, if one is given, this encryption context.
func hasKey(file *config.File, key string, context map[string]string) bool {
	return slices.ContainsFunc(file.Backends(), func(b config.Backend) bool {
		return b.AWS != nil && b.AWS.Key == key && (len(context) == 0 || maps.Equal(b.AWS.EncryptionContext, context))
	})
}

// moveEndpoint returns a reachable endpoint for a provider. Stored data holds
// a provider's name, never its endpoint.
func (old *plugin) moveEndpoint(provider, endpoint string) string {
	old.inUse = true
	to := old.dir.reachable(endpoint)
	if to != endpoint {
		old.Notef("The provider %q moves from %q to %q: "+
			"kube-apiserver cannot see the old socket, or its directory holds keys. "+
			"Its name and API version stay, so its data stays readable. "+
			"Roll out the spec and the EncryptionConfiguration together.", provider, endpoint, to)
	}
	return to
}
