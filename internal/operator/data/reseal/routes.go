package reseal

import (
	"errors"
	"fmt"
	"slices"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// ErrNoKeyring marks a provider for which the files name no one keyring.
var ErrNoKeyring = errors.New("no keyring of the new config is known to serve it")

// routes tells which keyring the API server would ask for a provider's values.
type routes struct {
	listens []string
	// file is nil if there is one keyring, and nothing speaks of a second.
	file *apiv1.EncryptionConfiguration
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
	if len(listens) != 1 || len(slices.Compact(encryptionfile.Sockets(c))) > 1 {
		r.file = c
	}
	return r, nil
}

// keyring returns an index into listens.
func (r routes) keyring(f Form) (int, error) {
	if r.file == nil {
		return 0, nil
	}
	var problem string
	switch sockets := unlock.Sockets(r.file, f.API, f.Name); {
	case len(sockets) == 0:
		problem = "--encryption-config does not list it; add it there"
	case len(sockets) > 1:
		problem = "--encryption-config gives it several endpoints; give it one"
	case !slices.Contains(r.listens, sockets[0]):
		problem = fmt.Sprintf("add a keyring that listens on %s", sockets[0])
	default:
		return slices.Index(r.listens, sockets[0]), nil
	}
	return 0, fmt.Errorf("%s provider %q: %w: %s", f.API, f.Name, ErrNoKeyring, problem)
}
