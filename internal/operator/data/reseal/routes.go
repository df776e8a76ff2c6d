package reseal

import (
	"errors"
	"fmt"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// ErrNoKeyring marks a provider for which the files name no one keyring.
var ErrNoKeyring = errors.New("no keyring of the new config is known to serve it")

// provider is what a stored value says of who wrote it.
type provider struct {
	api  stored.Provider
	name string
}

// routes tells which keyring the API server would ask for a provider's values.
type routes struct {
	listens []string
	// sockets is nil if there is one keyring, and nothing speaks of a second.
	sockets map[provider][]string
}

func readRoutes(encryptionConfig string, listens []string) (routes, error) {
	r := routes{listens: listens}
	if encryptionConfig == "" && len(listens) > 1 {
		return r, errors.New("the new config has several keyrings; " +
			"give --encryption-config, which says which provider uses which")
	} else if encryptionConfig == "" {
		return r, nil
	}
	file, err := encryptionfile.Read(encryptionConfig)
	if err != nil {
		return r, err
	}
	c := file.EncryptionConfiguration
	if len(listens) == 1 && len(slices.Compact(encryptionfile.Sockets(c))) <= 1 {
		return r, nil
	}
	r.sockets = map[provider][]string{}
	for _, kms := range encryptionfile.KMSProviders(c) {
		p := provider{stored.KMSv1, kms.Name}
		if kms.APIVersion == "v2" {
			p.api = stored.KMSv2
		}
		r.sockets[p] = slices.Compact(append(r.sockets[p], encryptionfile.Socket(kms)))
	}
	return r, nil
}

// keyring returns an index into listens.
func (r routes) keyring(p provider) (int, error) {
	if r.sockets == nil {
		return 0, nil
	}
	var problem string
	switch sockets := r.sockets[p]; {
	case len(sockets) == 0:
		problem = "--encryption-config does not list it; add it there"
	case len(sockets) > 1:
		problem = "--encryption-config gives it several endpoints; give it one"
	case !slices.Contains(r.listens, sockets[0]):
		problem = fmt.Sprintf("add a keyring that listens on %s", sockets[0])
	default:
		return slices.Index(r.listens, sockets[0]), nil
	}
	return 0, fmt.Errorf("%s provider %q: %w: %s", p.api, p.name, ErrNoKeyring, problem)
}
