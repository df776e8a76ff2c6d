// Package startup tells whether kube-apiserver would refuse an EncryptionConfiguration, by
// running k8s.io/apiserver's own code. It stands apart because that code is large.
package startup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/apiserver"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// Refusal is one reason why the API server would not start. It holds no key.
type Refusal struct {
	// Field is a path such as resources[0].providers[1].kms.name.
	Field, Reason string
}

func (r Refusal) String() string { return r.Field + ": " + r.Reason }

// Refusals judges a file's text, and dials none of its sockets. reload is the server's
// --encryption-provider-config-automatic-reload. Feature gates are left to the caller.
func Refusals(text []byte, reload bool) ([]Refusal, error) {
	written, err := encryptionfile.Parse(text, "the file")
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(apiserver.AddToScheme(scheme), apiv1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	decoded := &apiserver.EncryptionConfiguration{}
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDecoder()
	object, _, err := decoder.Decode(text, nil, nil)
	if err == nil {
		err = scheme.Convert(object, decoded, nil)
	}
	if err != nil {
		return []Refusal{undecodable(err, written)}, nil
	}
	var refusals []Refusal
	for _, fault := range validation.ValidateEncryptionConfiguration(decoded, reload) {
		// The fault's own text quotes the value, which may be a provider with its keys.
		refusals = append(refusals, Refusal{fault.Field, fault.Detail})
	}
	if len(refusals) > 0 {
		return refusals, nil
	}
	return loadResources(written)
}

// undecodable explains an error of the decoder, which may quote the whole file.
func undecodable(err error, written *apiv1.EncryptionConfiguration) Refusal {
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return Refusal{wrong.Field, "the value must be of type " + wrong.Type.String() + "; put text in quotes"}
	}
	if runtime.IsStrictDecodingError(err) {
		// Parse has passed, so this names only known fields, in the wrong case.
		return Refusal{"the file", err.Error()}
	}
	return Refusal{"the file", fmt.Sprintf("it cannot be decoded as kind %q of apiVersion %q; "+
		"it must be an EncryptionConfiguration of %s, and JSON if it starts with {",
		written.Kind, written.APIVersion, apiv1.SchemeGroupVersion)}
}

// loadResources runs the loader for what it finds after validation, such as a masked entry.
// The loader dials each kms provider, so identity stands in for all providers.
func loadResources(c *apiv1.EncryptionConfiguration) ([]Refusal, error) {
	for i := range c.Resources {
		c.Resources[i].Providers = []apiv1.ProviderConfiguration{{Identity: &apiv1.IdentityConfiguration{}}}
	}
	// The loader takes only a path, and a pipe needs no writable directory.
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	go func() {
		_ = json.NewEncoder(writer).Encode(c) // It fails only if the loader has stopped reading.
		_ = writer.Close()
	}()
	path := fmt.Sprintf("/dev/fd/%d", reader.Fd())
	_, err = encryptionconfig.LoadEncryptionConfig(context.Background(), path, false, "")
	if _, unread := errors.AsType[*fs.PathError](err); unread || err == nil {
		return nil, err
	}
	return []Refusal{{"resources", err.Error()}}, nil
}
