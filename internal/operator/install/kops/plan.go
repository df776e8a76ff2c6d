package kops

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// newPlan is plan.New with the old plugin's keys, and every socket in reach of kube-apiserver.
func newPlan(o plan.Options, old *plugin) (*plan.Plan, error) {
	file, err := old.chooseConfig(o)
	if err != nil {
		return nil, err
	}
	return plan.New(o, plan.Layout{
		Socket:     old.dir.String() + "/kmsplugin/socket.sock",
		ConfigPath: configPath,
		Config:     file,
		Endpoint:   old.moveEndpoint,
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
	name, err := filepath.Abs(o.ConfigFile)
	if err != nil {
		return nil, err
	}
	file, err := config.ReadFile(name)
	if err != nil {
		return nil, err
	}
	for i := range file.Keyrings {
		if k := &file.Keyrings[i]; old.dir.reachable(k.Listen) != k.Listen {
			old.notes = append(old.notes, fmt.Sprintf(
				"The keyring at %q listens at %q instead, which kube-apiserver mounts.",
				k.Listen, old.dir.reachable(k.Listen)))
			k.Listen = old.dir.reachable(k.Listen)
		}
	}
	if old.config == nil || old.ours {
		return file, nil
	}
	for _, was := range old.config.Keyrings {
		want := was.Backends[0].AWS
		if !slices.ContainsFunc(file.Keyrings, func(k config.Keyring) bool { return readsDataOf(k, was) }) {
			return nil, fmt.Errorf("--config would strand the data of %s; "+
				"the keyring at %q needs a backend with the key %q and the same region and encryption context",
				aepName, was.Listen, want.Key)
		}
	}
	return file, nil
}

// hasKey reports whether a backend has this AWS key and, if one is given, this encryption context.
func hasKey(file *config.File, key string, context map[string]string) bool {
	matches := func(b config.Backend) bool {
		return b.AWS != nil && b.AWS.Key == key && (len(context) == 0 || maps.Equal(b.AWS.EncryptionContext, context))
	}
	return slices.ContainsFunc(file.Keyrings, func(k config.Keyring) bool {
		return slices.ContainsFunc(k.Backends, matches)
	})
}

// readsDataOf reports whether k takes over the socket of the old plugin's keyring, and opens what that wrote.
func readsDataOf(k, old config.Keyring) bool {
	want := old.Backends[0].AWS
	opens := func(b config.Backend) bool {
		return b.AWS != nil && b.AWS.Key == want.Key &&
			maps.Equal(b.AWS.EncryptionContext, want.EncryptionContext) &&
			(strings.HasPrefix(want.Key, "arn:") || b.AWS.Region == want.Region) &&
			(b.Legacy == nil || *b.Legacy)
	}
	return strings.TrimPrefix(k.Listen, "unix://") == old.Listen && slices.ContainsFunc(k.Backends, opens)
}

// moveEndpoint returns a reachable endpoint for a provider. Stored data holds
// a provider's name, never its endpoint.
func (old *plugin) moveEndpoint(provider, endpoint string) string {
	to := old.dir.reachable(endpoint)
	if to != endpoint {
		old.notes = append(old.notes, fmt.Sprintf("The provider %q moves from %q to %q: "+
			"kube-apiserver cannot see the old socket, or its directory holds keys. "+
			"Its name and API version stay, so its data stays readable. "+
			"Roll out the spec and the EncryptionConfiguration together.",
			provider, endpoint, to))
	}
	return to
}

// aboutSteps recognises the plan's notes on rolling out EncryptionConfigurations.
func aboutSteps(note string) bool {
	return strings.Contains(note, "--encryption-config") || strings.Contains(note, "step 1")
}
