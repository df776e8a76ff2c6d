// Package encryptionfile reads kube-apiserver's EncryptionConfiguration.
package encryptionfile

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	kmsutil "k8s.io/kms/pkg/util"
	"sigs.k8s.io/yaml"
)

// Read returns the file as written, with no defaults filled in.
func Read(name string) (*apiv1.EncryptionConfiguration, error) {
	data, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	return Parse(data, name)
}

// Parse is Read for a text that errors call name.
func Parse(data []byte, name string) (*apiv1.EncryptionConfiguration, error) {
	c := &apiv1.EncryptionConfiguration{}
	// The parser's message may quote the file, which may hold keys.
	if yaml.UnmarshalStrict(data, c) != nil || !strings.HasPrefix(c.Kind, "EncryptionConfig") || len(c.Resources) == 0 {
		return nil, fmt.Errorf("%s is not an EncryptionConfiguration with resources and only known fields; "+
			"give the file that the API server reads", name)
	}
	for _, r := range c.Resources {
		if len(r.Providers) == 0 || len(r.Resources) == 0 {
			return nil, errors.New("each entry of resources needs resources and providers; " +
				"give the file that the API server reads")
		}
	}
	return c, nil
}

// KMSProviders lists the KMS providers of all resources, in order.
func KMSProviders(c *apiv1.EncryptionConfiguration) (providers []*apiv1.KMSConfiguration) {
	for _, r := range c.Resources {
		for _, p := range r.Providers {
			if p.KMS != nil {
				providers = append(providers, p.KMS)
			}
		}
	}
	return providers
}

// Sockets lists the socket of each KMS provider.
func Sockets(c *apiv1.EncryptionConfiguration) (sockets []string) {
	for _, kms := range KMSProviders(c) {
		sockets = append(sockets, Socket(kms))
	}
	return sockets
}

// Socket reads an endpoint as the API server does, as a URL.
func Socket(kms *apiv1.KMSConfiguration) string {
	if address, err := kmsutil.ParseEndpoint(kms.Endpoint); err == nil {
		return SocketOf(address)
	}
	return kms.Endpoint
}

// SocketOf returns the clean path, or the @name, of a listen setting.
func SocketOf(address string) string {
	if strings.HasPrefix(address, "unix:///@") {
		return strings.TrimPrefix(address, "unix:///")
	}
	address = strings.TrimPrefix(address, "unix://")
	if path.IsAbs(address) {
		return path.Clean(address)
	}
	return address
}

// CoversSecrets reports whether an entry applies to Secrets.
func CoversSecrets(r apiv1.ResourceConfiguration) bool {
	return slices.ContainsFunc(r.Resources, func(name string) bool {
		return name == "secrets" || name == "*." || name == "*.*"
	})
}
