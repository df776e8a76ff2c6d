package audit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// neverEncrypted knows the records that the API server, or kine, keeps without asking any provider.
func neverEncrypted(resource string) bool {
	return stored.IsBookkeeping(resource) || resource == "health"
}

// reach returns the keys that the API server would try, or why it would refuse the value outright.
// With no EncryptionConfiguration, and for another API server's value, that is every key. The API server's own
// transformers cannot say: they dial the sockets, and the gateway that is to listen there need not run yet.
func (e *examiner) reach(resource string, v stored.Value) (*unlock.Keys, error) {
	if e.Keys.Encryption == nil || resource == stored.OtherResource {
		return e.Keys, nil
	}
	providers := encryptionfile.Providers(e.Keys.Encryption, resource)
	switch {
	case v.Provider == stored.Plaintext:
		if len(providers) > 0 && !neverEncrypted(resource) && !slices.ContainsFunc(providers, isIdentity) {
			return nil, fmt.Errorf("it is in the clear, and the EncryptionConfiguration has no identity provider "+
				"for %s; add one as the last", resource)
		}
		return e.Keys, nil
	case len(providers) == 0:
		return nil, fmt.Errorf("it is encrypted, and no entry of the EncryptionConfiguration covers %s; "+
			"add it to the resources of its provider", resource)
	case v.KMS():
		return e.reachKMS(resource, providers, v)
	}
	return e.reachStatic(resource, providers, v)
}

func isIdentity(p apiv1.ProviderConfiguration) bool { return p.Identity != nil }

func (e *examiner) reachStatic(
	resource string, listed []apiv1.ProviderConfiguration, v stored.Value,
) (*unlock.Keys, error) {
	reached := &unlock.Keys{}
	for _, key := range e.Keys.Static {
		_, named := v.Under(key.Name)
		if named && key.Provider == v.Provider && slices.Contains(listed, key.From) {
			reached.Static = append(reached.Static, key)
		}
	}
	if len(reached.Static) == 0 {
		return nil, fmt.Errorf("the EncryptionConfiguration has no %s key %q for %s; put it back",
			v.Provider, v.LikelyKeyName(), resource)
	}
	return reached, nil
}

func (e *examiner) reachKMS(
	resource string, listed []apiv1.ProviderConfiguration, v stored.Value,
) (*unlock.Keys, error) {
	var sockets []string
	for _, p := range listed {
		if p.KMS != nil && p.KMS.Name == v.Name && (p.KMS.APIVersion == "v2") == (v.Provider == stored.KMSv2) {
			sockets = append(sockets, encryptionfile.Socket(p.KMS))
		}
	}
	if len(sockets) == 0 {
		return nil, fmt.Errorf("the EncryptionConfiguration has no kms provider %q with apiVersion %s for %s; "+
			"keep the name and version that wrote it", v.Name, strings.TrimPrefix(string(v.Provider), "kms-"), resource)
	}
	reached := e.Keys.At(sockets)
	if len(e.Keys.Backends) > 0 && len(reached.Backends) == 0 {
		return nil, fmt.Errorf("its provider %q asks %s, where no keyring of the gateway's config listens; "+
			"make endpoint and listen agree", v.Name, strings.Join(sockets, " and "))
	}
	return reached, nil
}

var errShadowed = errors.New("an earlier key with a matching name turns it into garbage, " +
	"which the API server would accept; put the key that wrote it first")

// openStatic returns the key that the API server would read a value with. It stops at the first whose cipher does
// not object, and aescbc lets a wrong key through one time in 256.
func openStatic(ctx context.Context, keys []unlock.StaticKey, etcdKey string, v stored.Value) (string, error) {
	for _, key := range keys {
		object, accepted := key.Try(ctx, etcdKey, v)
		if !accepted {
			continue
		}
		if stored.IsDecrypted(key.Provider, object) {
			return key.Name, nil
		}
		_, err := (&unlock.Keys{Static: keys}).Open(ctx, etcdKey, v)
		if err == nil {
			return "", errShadowed
		}
		break
	}
	return "", fmt.Errorf("the object is damaged, or %s key %q was another when it was written",
		v.Provider, v.LikelyKeyName())
}
